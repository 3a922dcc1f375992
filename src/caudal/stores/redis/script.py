"""Calling apply.lua: any number of batches in, as many results out.

KEYS   for each batch, the key of each check, charge, lease and write
ARGV   the time, or nothing for the server's own; then for each batch its steps as msgpack, followed by
       the value of each check, lease and write, since Redis's msgpack cannot read binary
reply  64-bit integers: the time, then for each batch its verdict, each charge's room and state, and each
       lease's room. If any batch was not applied, a list: those integers, then for each such batch the
       records that its checks found or the text of its error
"""

from __future__ import annotations

import struct
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import sha1
from importlib.resources import files
from string import Template
from typing import Any

from msgspec import msgpack

from caudal.engine import meters, steps
from caudal.engine.caches import remember
from caudal.engine.meters import Correction, FixedWindow, Meter, Operation, Replacement, State, TokenBucket
from caudal.engine.steps import Batch, LeaseAction, Outcome
from caudal.errors import StoreFault, StoreUnavailable
from caudal.policy import units
from caudal.stores import ClockNs
from caudal.stores.redis.keyspace import COUNTER, NUMBER, RECORD, SLOTS, STATE, Keyspace

Command = tuple[bytes | str | int, ...]
Result = Outcome | Exception

# Redis does nothing else while a script runs.
BATCHES_PER_CALL = 64
_ENCODINGS_KEPT = 16_384

_FIXED, _SLIDING, _BUCKET, _REPLACEMENT = range(4)
_ALLOWED, _REFUSED, _NOT_APPLIED = range(3)
_NO_STATE = -1  # in each of a state's places


def _in_lua(packed: bytes) -> str:
    return "'" + "".join(f"\\{byte}" for byte in packed) + "'"


_CONSTANTS = {
    "STATE": "'<i8i8i8i8i8'",
    "NO_STATE": _in_lua(STATE.pack(*[_NO_STATE] * 5)),
    "ALLOWED": _in_lua(NUMBER.pack(_ALLOWED)),
    "REFUSED": _in_lua(NUMBER.pack(_REFUSED)),
    "NOT_APPLIED": _in_lua(NUMBER.pack(_NOT_APPLIED)),
    "FIXED": _FIXED,
    "SLIDING": _SLIDING,
    "BUCKET": _BUCKET,
    "REPLACEMENT": _REPLACEMENT,
    **{action.name: action.value for action in LeaseAction},
    "DAY_US": units.DAY_US,
    "MAX_AMOUNT": units.MAX_AMOUNT,
    "MAX_USED": meters.MAX_USED,
    "PENALTY_GRACE_US": meters.PENALTY_GRACE_US,
    "LEASE_US": steps.LEASE_US,
    "LINGER_US": steps.LINGER_US,
    "NEVER_US": steps.NEVER_US,
}
SOURCES: dict[object, str] = {}  # by SHA


def _register(flags: str) -> bytes:
    body = Template(files(__package__).joinpath("apply.lua").read_text()).substitute(_CONSTANTS)
    source = f"#!lua flags={flags}\n{body}"
    sha = sha1(source.encode(), usedforsecurity=False).hexdigest().encode()
    SOURCES[sha] = source
    return sha


# Redis turns a script with flags away before it starts, never half-way, if it cannot take writes.
_STRICT, _EVEN_IF_FULL = _register(""), _register("allow-oom")
PROBE: Command = (b"EVALSHA", _EVEN_IF_FULL, 0, b"")


class Script:
    def __init__(self, keyspace: Keyspace, clock_ns: ClockNs | None) -> None:
        self._keyspace = keyspace
        self._clock_ns = clock_ns
        # By identity: the planner sends the same batch again for the same caller. Holding it keeps its id.
        self._encodings: OrderedDict[int, tuple[list[bytes], list[bytes], Batch]] = OrderedDict()

    def command(self, batches: Sequence[Batch], even_if_full: bool) -> Command:
        keys: list[bytes] = []
        values = [b"%d" % (self._clock_ns() // 1000) if self._clock_ns else b""]
        for batch in batches:
            encoding = self._encodings.get(id(batch)) or self._encode(batch)
            keys += encoding[0]
            values += encoding[1]
        return (b"EVALSHA", _EVEN_IF_FULL if even_if_full else _STRICT, len(keys), *keys, *values)

    def _encode(self, batch: Batch) -> tuple[list[bytes], list[bytes], Batch]:
        name = self._keyspace.name
        keys, values, checks, charges, leases, writes = [], [b""], [], [], [], []
        for key, value, until_us in batch.checks:
            keys.append(name(RECORD, key))
            values.append(value or b"")
            checks.append((value is not None, until_us))
        for key, operation, amount in batch.charges:
            keys.append(name(COUNTER, key))
            charges.append({**_fields(operation), "amount": amount, "shadow": operation.shadow})
        for lease in batch.leases:
            keys.append(name(SLOTS, lease.key))
            values.append(lease.holder)
            leases.append((lease.action, lease.ceiling, lease.until_us, lease.shadow))
        for write in batch.writes:
            keys.append(name(RECORD, write.key))
            values.append(write.value or b"")
            writes.append((write.value is not None, write.expires_us))
        values[0] = msgpack.encode((batch.dry_run, checks, charges, leases, writes))
        if batch.degradable and batch.checks and not batch.leases:
            remember(self._encodings, id(batch), (keys, values, batch), _ENCODINGS_KEPT)
        return keys, values, batch


def results(reply: Any, batches: Sequence[Batch]) -> list[Result]:
    """One for each batch of the call."""
    if isinstance(reply, Exception):
        return [reply] * len(batches)
    packed, *extras = reply if type(reply) is list else (reply,)
    numbers: Any = struct.unpack(f"<{len(packed) // NUMBER.size}q", packed)
    now_us, at = numbers[0], 1
    answers: list[Result] = []
    for batch in batches:
        verdict, at = numbers[at], at + 1
        if verdict == _NOT_APPLIED:
            answers.append(_not_applied(now_us, extras.pop(0)))
            continue
        rooms: list[int] = []
        states: list[State | None] = []
        for _ in batch.charges:
            rooms.append(numbers[at])
            states.append(None if numbers[at + 1] == _NO_STATE else numbers[at + 1 : at + 6])
            at += 6
        for _ in batch.leases:
            rooms.append(numbers[at])
            at += 1
        answers.append(Outcome(now_us, verdict == _ALLOWED, rooms, states))
    return answers


def _not_applied(now_us: int, why: list[bytes | None] | bytes) -> Result:
    if isinstance(why, list):
        return Outcome(now_us, False, [], [], why)
    error = why.decode(errors="replace")
    if "non local key" in error:  # while a slot moves, a key that the script has just emptied counts as moved
        return StoreUnavailable("A slot of the Redis Cluster is moving.")
    return StoreFault(f"Caudal's script failed in Redis: {error}. Does another program write to its keys?")


def _fields(operation: Operation) -> dict[str, object]:
    if isinstance(operation, Replacement):
        return {"kind": _REPLACEMENT, "state": operation.state}
    if isinstance(operation, Correction):
        return {**_fields(operation.meter), "charged": operation.charged}
    assert isinstance(operation, Meter)
    period = operation.period
    fields = {"ceiling": operation.ceiling, "length": period.length_us}
    if isinstance(operation, TokenBucket):
        return {**fields, "kind": _BUCKET, "refill": operation.refill}
    fields |= {"offset": period.offset_us, "months": period.months}
    if isinstance(operation, FixedWindow):
        return {**fields, "kind": _FIXED, "penalize": operation.penalize}
    return {**fields, "kind": _SLIDING}
