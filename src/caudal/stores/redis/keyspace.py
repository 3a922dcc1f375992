"""What Caudal's keys are called in Redis, and what they hold. Changing any of this needs a new FORMAT.

    caudal:shop:{9f2c}c:<key>   a counter: its state, as five 64-bit integers
    caudal:shop:{9f2c}s:<key>   a sorted set of slot holders, scored by deadline
    caudal:shop:{9f2c}r:<key>   a record: its expiry as one such integer, then its value

The hash tag is a checksum of the subject's first dimension. It comes first, so braces in a value mean nothing.
"""

from __future__ import annotations

import re
import struct
from binascii import crc_hqx

from caudal.engine.keys import SEPARATOR

FORMAT = b"1"
FORMAT_KEY = b"\x00format"

COUNTER, SLOTS, RECORD = b"c", b"s", b"r"
STATE = struct.Struct("<5q")
NUMBER = struct.Struct("<q")


def tag_of(key: bytes) -> int:
    """Keys with the same tag share a Cluster slot."""
    return crc_hqx(key.partition(SEPARATOR)[2].partition(SEPARATOR)[0], 0)


class Keyspace:
    def __init__(self, namespace: str) -> None:
        self._start = b"caudal:%b:" % namespace.encode()
        self._head_length = len(self.name(COUNTER, b""))

    def name(self, kind: bytes, key: bytes) -> bytes:
        return b"%b{%04x}%b:%b" % (self._start, tag_of(key), kind, key)

    def key(self, name: bytes) -> bytes:
        return name[self._head_length :]

    def pattern(self, kind: bytes, prefix: bytes) -> bytes:
        return b"%b{????}%b:%b*" % (self._start, kind, re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix))
