"""Calling apply.lua: any number of batches in, as many results out.

KEYS   for each batch, the key of each check, charge, lease and write
ARGV   the time, or nothing for the server's own; then for each batch its steps as msgpack, followed by
       the value of each check, lease and write, since Redis's msgpack cannot read binary
reply  msgpack of the time and an answer for each batch; then, for each answer that is nil, the records
       that its checks found or the error that it met
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any

from msgspec import msgpack

from caudal.engine import meters, steps
from caudal.engine.meters import Correction, FixedWindow, Meter, Operation, Replacement, State, TokenBucket
from caudal.engine.planner import remember
from caudal.engine.steps import Batch, LeaseAction, Outcome
from caudal.errors import StoreFault
from caudal.policy import units
from caudal.stores import ClockNs
from caudal.stores.redis.keyspace import COUNTER, RECORD, SLOTS, Keyspace

Command = tuple[bytes | str | int, ...]
Result = Outcome | Exception

# Redis does nothing else while a script runs.
BATCHES_PER_CALL = 64
_ENCODINGS_KEPT = 16_384

_FIXED, _SLIDING, _BUCKET, _REPLACEMENT = range(4)
_CONSTANTS = {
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
    constants = "".join(f"local {name} = {value}; " for name, value in _CONSTANTS.items())
    source = f"#!lua flags={flags}\n{constants}{files(__package__).joinpath('apply.lua').read_text()}"
    sha = sha1(source.encode(), usedforsecurity=False).hexdigest().encode()
    SOURCES[sha] = source
    return sha


# Redis turns a script with flags away before it starts, never half-way, if it cannot take writes.
_STRICT, _EVEN_IF_FULL = _register(""), _register("allow-oom")
PROBE: Command = (b"EVALSHA", _EVEN_IF_FULL, 0, b"")

_decode = msgpack.Decoder(tuple[int, list[tuple[bool, list[int], list[State | None]] | None]]).decode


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
            checks.append({"has_value": value is not None, "ends": until_us})
        for key, operation, amount in batch.charges:
            keys.append(name(COUNTER, key))
            charges.append({**_fields(operation), "amount": amount, "shadow": operation.shadow})
        for lease in batch.leases:
            keys.append(name(SLOTS, lease.key))
            values.append(lease.holder)
            leases.append(
                {"action": lease.action, "ceiling": lease.ceiling, "ends": lease.until_us, "shadow": lease.shadow}
            )
        for write in batch.writes:
            keys.append(name(RECORD, write.key))
            values.append(write.value or b"")
            writes.append({"has_value": write.value is not None, "ends": write.expires_us})
        values[0] = msgpack.encode(
            {"checks": checks, "charges": charges, "leases": leases, "writes": writes, "dry_run": batch.dry_run}
        )
        if batch.degradable and batch.checks and not batch.leases:
            remember(self._encodings, id(batch), (keys, values, batch), _ENCODINGS_KEPT)
        return keys, values, batch


def results(reply: Any, count: int) -> list[Result]:
    """One for each of the `count` batches in a call."""
    if isinstance(reply, Exception):
        return [reply] * count
    extras = iter(reply)
    now_us, answers = _decode(next(extras))
    return [Outcome(now_us, *answer) if answer else _not_applied(now_us, next(extras)) for answer in answers]


def _not_applied(now_us: int, why: list[bytes | None] | Exception) -> Result:
    if isinstance(why, Exception):
        return StoreFault(f"Caudal's script failed in Redis: {why}. Does another program write to its keys?")
    return Outcome(now_us, False, [], [], why)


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
