"""How the two files are laid out. Changing any of this needs a new FORMAT, and a migration.

The engine's keys start with a letter, a digit or 0xFF. The store's own start with a tag below those.
"""

from __future__ import annotations

import struct

from msgspec import msgpack

from caudal.engine.meters import State

FORMAT = b"1"

FORMAT_KEY = b"\x00format"
BOOT_KEY = b"\x00boot"
SWEEP_KEY = b"\x00sweep"
# Before a counter's key. In the counter file: it needs a checkpoint. In the record file: the checkpoint.
CHECKPOINT = b"\x01"
LEASE_COUNT = b"\x02"
LEASE_HOLDER = b"\x03"
LEASE_DEADLINE = b"\x04"
FIRST_ENGINE_KEY = b"\x05"

encode_state = msgpack.Encoder().encode
decode_state = msgpack.Decoder(State).decode

# Big-endian, so that keys sort by time.
NUMBER = struct.Struct(">q")


def encode_record(value: bytes, expires_us: int) -> bytes:
    return NUMBER.pack(expires_us) + value


def record_expiry_us(stored: bytes) -> int:
    return int.from_bytes(stored[: NUMBER.size])


def live_record(stored: bytes, now_us: int) -> bytes | None:
    return stored[NUMBER.size :] if now_us < record_expiry_us(stored) else None


def counter_expiry_us(stored: bytes) -> int:
    state = decode_state(stored)
    return state[0] + state[1]
