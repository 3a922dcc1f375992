"""`limiter.jobs`: long work with a cap and deadlines, which any process can move along."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, get_args

from msgspec import EncodeError, Raw, json

from caudal.engine.decision import Decision, Refused
from caudal.engine.jobs import JOB_PREFIX, Job, JobRecord, JobState, decode_job, job_key
from caudal.engine.keys import MAX_VALUE_LENGTH, SEPARATOR, digest, key_part, subject_key
from caudal.engine.outline import Item
from caudal.engine.steps import NEVER_US, Batch, LeaseAction, Write
from caudal.engine.subjects import Value, counted_by
from caudal.engine.terms import allowances
from caudal.errors import CallError, JobNotFound, suggest
from caudal.limiter.admission import Admission
from caudal.limiter.programs import Program, awaitable, blocking, read, run
from caudal.policy.model import JobKind
from caudal.policy.units import MAX_AMOUNT
from caudal.stores import Store

MAX_DATA_BYTES = 64 << 10
MAX_DATA_DEPTH = 64  # what only just encodes here would overflow the stack of a reader that is deeper in calls
IDEMPOTENCY_PREFIX = b"once/"
_JOB_ID = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
_ALL_BUT_BRACKETS = re.compile(rb'"(?:[^"\\]|\\.)*+"|[^][{}"]+')

# The gate listens here, so that a response has the headers of the job that its handler started.
start_listener = ContextVar[Callable[[Decision], None] | None]("caudal_start_listener", default=None)


class JobDesk:
    """Each method but `list` has an `_async` form."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission

    @property
    def store(self) -> Store:
        return self._admission.store

    def _start(
        self,
        kind: str,
        /,
        *,
        id: str | None = None,
        idempotency_key: str | None = None,
        data: Any = None,
        **subject: Value,
    ) -> Program[Job]:
        """Take a running slot and the job's charges together, or raise `Refused`.

        Repeating an `idempotency_key`, or an `id` of the caller's choice, returns the first job for free.
        """
        return (yield from self._create(kind, subject, _encoded(data), id, idempotency_key, None))

    def _replay(self, id: str, *, idempotency_key: str | None = None) -> Program[Job]:
        """Start a new job with an ended one's subject and data. It is charged like any start."""
        old, _, now_us = yield from _load(id)
        if old.state_at(now_us) == "running":
            raise CallError(f"Job {id} is still running. Cancel it first, or wait for it to end.")
        return (yield from self._create(old.kind, old.subject, old.data, None, idempotency_key, old.id))

    def _get(self, id: str) -> Program[Job]:
        """The job as it stands, or raise `JobNotFound`."""
        record, _, now_us = yield from _load(id)
        return record.seen_at(now_us)

    def _advance(self, id: str, to: str) -> Program[Job]:
        """Begin a later phase, with its own deadline. An ended job stays ended: look at the state."""
        return (yield from _move(id, lambda record, now_us: record.advanced(to, now_us)))

    def _finish(self, id: str) -> Program[Job]:
        """End the job and free its slot. If it has ended already, that ending stands."""
        return (yield from _move(id, lambda record, now_us: record.ended_as("finished", now_us)))

    def _cancel(self, id: str) -> Program[Job]:
        """As `finish`, but the job ends as cancelled."""
        return (yield from _move(id, lambda record, now_us: record.ended_as("cancelled", now_us)))

    start, start_async = blocking(_start), awaitable(_start)
    replay, replay_async = blocking(_replay), awaitable(_replay)
    get, get_async = blocking(_get), awaitable(_get)
    advance, advance_async = blocking(_advance), awaitable(_advance)
    finish, finish_async = blocking(_finish), awaitable(_finish)
    cancel, cancel_async = blocking(_cancel), awaitable(_cancel)

    def list(self, kind: str | None = None, state: JobState | None = None, /, **subject: Value) -> Iterator[Job]:
        """Every kept job that fits, in no set order."""
        if kind is not None:
            self._kind(kind)
        if state is not None and state not in get_args(JobState):
            raise CallError(f"A job has no state {state!r:.80}. {suggest(str(state), get_args(JobState))}")
        wanted = self._admission.planner.subjects.canonical(subject).items()
        _, now_us = run(self.store, read([]))
        records = (decode_job(stored.value or b"") for stored in self.store.scan_records(JOB_PREFIX + SEPARATOR))
        return (
            record.seen_at(now_us)
            for record in records
            if kind in (None, record.kind)
            and state in (None, record.state_at(now_us))
            and wanted <= record.subject.items()
        )

    def _create(
        self,
        name: str,
        subject: Mapping[str, Value],
        data: Raw,
        job_id: str | None,
        idempotency_key: str | None,
        replay_of: str | None,
    ) -> Program[Job]:
        planner, kind = self._admission.planner, self._kind(name)
        if job_id is not None and not _is_job_id(job_id):
            raise CallError('A job id is text: 1 to 64 letters, digits, "_", ".", ":" and "-".')
        job_id = job_id or os.urandom(16).hex()
        names = (*kind.charges, name)
        plan = planner.plan(names, subject, None)
        slots = counted_by(kind, plan.subject)
        claims = [job_key(job_id)]
        if idempotency_key is not None:
            # An empty one is a missing header, and would make every start return the first job.
            if not 0 < len(text := str(idempotency_key)) <= MAX_VALUE_LENGTH:
                raise CallError(f"idempotency_key must be 1 to {MAX_VALUE_LENGTH} characters, or None.")
            once = key_part("key", digest(text))
            claims.append(IDEMPOTENCY_PREFIX + name.encode() + subject_key(slots) + once)

        while True:
            (earlier, *pointer), now_us = yield from read(claims)
            if not earlier and any(pointer):
                (earlier,), now_us = yield from read([job_key((pointer[0] or b"").decode())])
            if earlier:
                first = decode_job(earlier)
                if (first.kind, first.slots) != (name, slots):
                    raise CallError(f"The job id {job_id} is taken. Choose another.")
                return first.seen_at(now_us)

            cap = plan.outline.items[-1]
            phases_us = self._deadlines(kind, cap)
            phase = next(iter(phases_us))
            record = JobRecord(
                id=job_id,
                kind=name,
                subject=plan.subject,
                slots=slots,
                holder=os.urandom(16),
                phases_us=phases_us,
                phase=phase,
                started_us=now_us,
                deadline_us=now_us + phases_us[phase],
                keep_for_us=kind.keep_for_us,
                data=data,
                replay_of=replay_of,
            )
            longest_life_us = sum(phases_us.values()) + kind.keep_for_us
            pointers = [Write(key, job_id.encode(), now_us + longest_life_us) for key in claims[1:]]
            unchanged = zip(claims, [None, *pointer], strict=True)
            outcome = yield Batch(
                checks=(*plan.batch.checks, *((key, value, NEVER_US) for key, value in unchanged)),
                charges=plan.batch.charges,
                leases=(record.lease(LeaseAction.ACQUIRE, MAX_AMOUNT if plan.outline.exempt else cap.ceiling),),
                writes=(record.write(), *pointers),
                dry_run=plan.batch.dry_run,
            )
            if outcome.found is None:
                if decision := self._admission.conclude(plan, outcome):
                    if listener := start_listener.get():
                        listener(decision)
                    return record.seen_at(now_us)
                raise Refused(decision)
            planner.learn(plan.batch.checks, outcome)
            plan = planner.plan(names, subject, None, stale=plan)

    def _deadlines(self, kind: JobKind, cap: Item) -> dict[str, int]:
        overrides = [
            allowance.within_us
            for allowance, _ in allowances(kind.name, cap.terms, self._admission.planner.policy.plans)
        ]
        return {
            phase: next((within_us[phase] for within_us in overrides if phase in within_us), default_us)
            for phase, default_us in kind.phases_us.items()
        }

    def _kind(self, name: str) -> JobKind:
        kinds = self._admission.planner.policy.jobs
        if name not in kinds:
            raise CallError(f"The policy has no kind of job {name!r:.80}. {suggest(str(name), kinds)}")
        return kinds[name]


def _is_job_id(value: object) -> bool:
    return isinstance(value, str) and bool(_JOB_ID.fullmatch(value))


def _load(job_id: str) -> Program[tuple[JobRecord, bytes, int]]:
    if _is_job_id(job_id):
        (stored,), now_us = yield from read([job_key(job_id)])
        if stored:
            return decode_job(stored), stored, now_us
    raise JobNotFound(f"There is no job {job_id!r:.80}, or it is no longer kept.")


def _move(job_id: str, step: Callable[[JobRecord, int], JobRecord]) -> Program[Job]:
    while True:
        old, stored, now_us = yield from _load(job_id)
        new = step(old, now_us)
        if new is old:
            return old.seen_at(now_us)
        # The check carries the deadline, so a job that expires meanwhile is not revived.
        batch = Batch(
            checks=((job_key(job_id), stored, old.deadline_us),),
            leases=(new.lease(LeaseAction.RELEASE if new.ended else LeaseAction.RENEW),),
            writes=(new.write(),),
        )
        if (yield batch).allowed:
            return new.seen_at(now_us)


def _encoded(data: Any) -> Raw:
    try:
        encoded = json.encode(data)
    except (TypeError, EncodeError, RecursionError, UnicodeError) as error:
        raise CallError(f"A job's data must be JSON: {error}.") from None
    if len(encoded) > MAX_DATA_BYTES:
        raise CallError(
            f"A job's data is at most {MAX_DATA_BYTES} bytes, not {len(encoded)}. Keep a reference to it."
        )
    if _depth(encoded) > MAX_DATA_DEPTH:
        raise CallError(f"A job's data may be nested at most {MAX_DATA_DEPTH} deep.")
    return Raw(encoded)


def _depth(document: bytes) -> int:
    brackets = _ALL_BUT_BRACKETS.sub(b"", document)
    return max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0)
