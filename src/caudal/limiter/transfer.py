"""Moving what is worth keeping from one store to another, through a file.

The file is JSON lines: a heading with the format's version, an entry for each record and long quota, and an
ending with the checksum of all that came before it. Neither direction holds more than a few lines in memory.
"""

from __future__ import annotations

from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from itertools import islice
from tempfile import TemporaryFile
from typing import IO, Annotated

from msgspec import DecodeError, Meta, Struct, json, to_builtins

from caudal.engine.ceilings import key_prefix, meter_for
from caudal.engine.jobs import JOB_PREFIX, JobRecord, decode_job
from caudal.engine.keys import SEPARATOR
from caudal.engine.meters import Meter, Replacement
from caudal.engine.steps import NEVER_US, Batch, LeaseAction, Write
from caudal.engine.terms import Terms
from caudal.errors import CaudalError
from caudal.limiter.jobs import IDEMPOTENCY_PREFIX
from caudal.limiter.limiter import Limiter
from caudal.limiter.programs import Program, read, run
from caudal.limiter.records import AUDIT_PREFIX, Change, note_import
from caudal.policy import Policy
from caudal.policy.model import RateLimit
from caudal.policy.units import MAX_AMOUNT

VERSION = 1

_LONGEST_LINE = 1 << 20
_AT_ONCE = 128
# In the order of the file: a job is in place before the idempotency key that points to it.
_PREFIXES = {
    "terms": SEPARATOR,
    "jobs": JOB_PREFIX + SEPARATOR,
    "idempotency_keys": IDEMPOTENCY_PREFIX,
    "changes": AUDIT_PREFIX + SEPARATOR,
}
_SHAPES = {"terms": Terms, "jobs": JobRecord, "changes": Change}
_QUOTAS = "quotas"

_Key = Annotated[bytes, Meta(min_length=1, max_length=480)]
_Number = Annotated[int, Meta(ge=0, le=NEVER_US)]


class BadExport(CaudalError):
    """The file is not a whole export that this version can read."""


class Summary(Struct):
    """How many entries were moved, by kind, and how many an import passed over."""

    moved: dict[str, int]
    unchanged: int = 0  # the store has them already, or they have expired
    kept: int = 0  # the store has other values, which stand
    unknown: int = 0  # usage of a quota that the policy does not have


class _Heading(Struct, tag="caudal-export"):
    version: int


class _Record(Struct, tag="record"):
    key: _Key
    value: bytes
    expires_us: _Number

    @property
    def kind(self) -> str | None:
        return next((kind for kind, prefix in _PREFIXES.items() if self.key.startswith(prefix)), None)


class _Quota(Struct, tag="quota"):
    key: _Key
    state: tuple[_Number, _Number, _Number, _Number, _Number]


class _Ending(Struct, tag="end"):
    sha256: str


_Line = _Heading | _Record | _Quota | _Ending
_decode_line = json.Decoder(_Line).decode


def export_to(limiter: Limiter, file: IO[bytes]) -> Summary:
    """Traffic can go on meanwhile: each entry is as it stood when the scan reached it."""
    summary, checksum = _nothing_moved(), sha256()

    def write(entry: _Line) -> None:
        line = json.encode(entry)
        checksum.update(line)
        file.write(line + b"\n")

    write(_Heading(VERSION))
    for kind, prefix in _PREFIXES.items():
        for record in limiter.store.scan_records(prefix):
            write(_Record(record.key, record.value or b"", record.expires_us))
            summary.moved[kind] += 1
    for prefix in _long_quotas(limiter.policy):
        for key, state in limiter.store.scan_counters(prefix + SEPARATOR):
            write(_Quota(key, state))
            summary.moved[_QUOTAS] += 1
    write(_Ending(checksum.hexdigest()))
    file.flush()
    return summary


def import_from(limiter: Limiter, file: IO[bytes], source: str, *, overwrite: bool = False) -> Summary:
    """Add what the store lacks. Of two usages the higher stands; with `overwrite`, the file's terms and usage do.

    The whole file is checked before anything is changed.
    """
    summary, meters = _nothing_moved(), _long_quotas(limiter.policy)
    with TemporaryFile() as checked:
        checked.writelines(_checked_entries(file, source))
        checked.seek(0)
        while chunk := list(map(_decode_line, islice(checked, _AT_ONCE))):
            if records := {entry.key: entry for entry in chunk if isinstance(entry, _Record)}:
                run(limiter.store, _restore_records(list(records.values()), overwrite, summary))
            if quotas := [entry for entry in chunk if isinstance(entry, _Quota)]:
                run(limiter.store, _restore_quotas(quotas, meters, overwrite, summary))
    if any(summary.moved.values()):
        run(limiter.store, note_import(to_builtins(summary.moved)))
    return summary


def _checked_entries(file: IO[bytes], source: str) -> Iterator[bytes]:
    checksum, started, ended = sha256(), False, False
    for number, raw in enumerate(iter(partial(file.readline, _LONGEST_LINE), b""), start=1):
        if not (line := raw.removeprefix(BOM_UTF8).strip()):
            continue
        entry = _well_formed(line)
        if not started and not isinstance(entry, _Heading):
            raise BadExport(f"{source}: was not written by `caudal export`. Nothing was imported.")
        if entry is None or ended:
            raise BadExport(f"{source}: line {number} is damaged or cut short. Nothing was imported.")
        if isinstance(entry, _Heading) and entry.version != VERSION:
            raise BadExport(f"{source}: has format {entry.version}, and this Caudal reads {VERSION}. Upgrade it.")
        started, ended = True, isinstance(entry, _Ending)
        if isinstance(entry, _Ending) and entry.sha256 != checksum.hexdigest():
            raise BadExport(f"{source}: was changed after it was exported. Nothing was imported.")
        checksum.update(line)
        yield line + b"\n"
    if not ended:
        raise BadExport(f"{source}: is {'cut short' if started else 'empty'}. Nothing was imported.")


def _well_formed(line: bytes) -> _Line | None:
    """A record that cannot be decoded would fail every request of its subject, so none gets in."""
    try:
        entry: _Line = _decode_line(line)
        if isinstance(entry, _Record) and entry.kind in _SHAPES:
            json.decode(entry.value, type=_SHAPES[entry.kind])
    except (DecodeError, UnicodeError, RecursionError):
        return None
    return None if isinstance(entry, _Record) and entry.kind is None else entry


def _restore_records(records: list[_Record], overwrite: bool, summary: Summary) -> Program[None]:
    while True:
        held, now_us = yield from read([record.key for record in records])
        differing = [
            (record, value)
            for record, value in zip(records, held, strict=True)
            if record.value != value and now_us < record.expires_us
        ]
        # A job is never overwritten, or one that has ended since would run again.
        due = [
            (record, value) for record, value in differing if not value or (overwrite and record.kind == "terms")
        ]
        jobs = [decode_job(record.value) for record, _ in due if record.kind == "jobs"]
        running = [job for job in jobs if job.state_at(now_us) == "running"]
        batch = Batch(
            checks=tuple((record.key, value, NEVER_US) for record, value in due),
            leases=tuple(job.lease(LeaseAction.ACQUIRE, MAX_AMOUNT) for job in running),
            writes=tuple(Write(record.key, record.value, record.expires_us) for record, _ in due),
        )
        if not due or (yield batch).allowed:
            break
    for record, _ in due:
        summary.moved[record.kind or ""] += 1
    summary.kept += len(differing) - len(due)
    summary.unchanged += len(records) - len(differing)


def _restore_quotas(
    quotas: list[_Quota], meters: dict[bytes, Meter], overwrite: bool, summary: Summary
) -> Program[None]:
    known = [(quota, meter) for quota in quotas if (meter := meters.get(quota.key.partition(SEPARATOR)[0]))]
    summary.unknown += len(quotas) - len(known)
    held = yield Batch(charges=tuple((quota.key, meter, 0) for quota, meter in known), dry_run=True)
    replacements = []
    for (quota, meter), room_held in zip(known, held.rooms, strict=True):
        room = meter.take(quota.state, held.now_us, 0)[0]
        if room == room_held or held.now_us >= quota.state[0] + quota.state[1]:
            summary.unchanged += 1
        elif room < room_held or overwrite:
            replacements.append((quota.key, Replacement(state=quota.state, durable=True), 0))
        else:
            summary.kept += 1
    yield Batch(charges=tuple(replacements))
    summary.moved[_QUOTAS] += len(replacements)


def _long_quotas(policy: Policy) -> dict[bytes, Meter]:
    limits = [limit for limit in policy.limits.values() if isinstance(limit, RateLimit)]
    meters = {key_prefix(limit): meter_for(limit, limit.ceiling) for limit in limits}
    return {prefix: meter for prefix, meter in meters.items() if meter.durable}


def _nothing_moved() -> Summary:
    return Summary(dict.fromkeys([*_PREFIXES, _QUOTAS], 0))
