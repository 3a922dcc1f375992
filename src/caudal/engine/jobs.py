"""A job's record, and how it moves. Expiry is read off the deadline, so nothing has to sweep."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from caudal.engine.keys import key_part, slots_prefix, subject_key
from caudal.engine.steps import Lease, LeaseAction, Write
from caudal.errors import CallError, suggest
from caudal.policy.units import SECOND_US

JobState = Literal["running", "finished", "cancelled", "expired"]
JOB_PREFIX = b"job"


class Job(Struct, frozen=True):
    """A job as it stood when it was read. Times are epoch seconds on the store's clock."""

    id: str
    kind: str
    subject: dict[str, str]
    state: JobState
    phase: str
    started_at: float
    deadline: float  # of its phase
    ended_at: float | None
    data: Any
    replay_of: str | None


class JobRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    kind: str
    subject: dict[str, str]
    holder: bytes
    phases_us: dict[str, int]  # as they stood at the start, so that a job outlives a change of policy
    phase: str
    started_us: int
    deadline_us: int
    keep_for_us: int
    slots: dict[str, str]  # the part of the subject that the cap counts by
    ended: Literal["finished", "cancelled"] | None = None
    ended_us: int = 0
    data: Raw = Raw(b"null")
    replay_of: str | None = None

    def state_at(self, now_us: int) -> JobState:
        return self.ended or ("running" if now_us < self.deadline_us else "expired")

    def seen_at(self, now_us: int) -> Job:
        state = self.state_at(now_us)
        ended_at = None if state == "running" else (self.ended_us or self.deadline_us) / SECOND_US
        started_at, deadline = self.started_us / SECOND_US, self.deadline_us / SECOND_US
        data = json.decode(self.data)
        return Job(
            self.id,
            self.kind,
            self.subject,
            state,
            self.phase,
            started_at,
            deadline,
            ended_at,
            data,
            self.replay_of,
        )

    def advanced(self, to: str, now_us: int) -> JobRecord:
        """Unchanged if the job has ended or has reached `to` already, so that repeating gains no time."""
        phases = list(self.phases_us)
        if to not in phases:
            raise CallError(f'"{self.kind}" has no phase {to!r:.80}. {suggest(str(to), phases)}')
        if self.state_at(now_us) != "running" or phases.index(to) <= phases.index(self.phase):
            return self
        return replace(self, phase=to, deadline_us=now_us + self.phases_us[to])

    def ended_as(self, state: Literal["finished", "cancelled"], now_us: int) -> JobRecord:
        """Unchanged if the job has ended: the first ending stands."""
        return replace(self, ended=state, ended_us=now_us) if self.state_at(now_us) == "running" else self

    def write(self) -> Write:
        return Write(job_key(self.id), json.encode(self), (self.ended_us or self.deadline_us) + self.keep_for_us)

    def lease(self, action: LeaseAction, ceiling: int = 0) -> Lease:
        key = slots_prefix(self.kind) + subject_key(self.slots)
        return Lease(key, action, self.holder, ceiling, self.deadline_us, durable=True)


decode_job = json.Decoder(JobRecord).decode


def job_key(job_id: str) -> bytes:
    return JOB_PREFIX + key_part("id", job_id)
