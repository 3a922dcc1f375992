"""What the API takes and returns. The docstrings go into its OpenAPI description."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Struct

from caudal.engine.jobs import JobState
from caudal.limiter.usage import Usage

MOST_HEAVY_CALLERS = 100

Subject = Annotated[
    dict[str, str | int], Meta(description="A value for each dimension.", examples=[{"client": "acme"}])
]
Duration = Annotated[str | float, Meta(description='Text such as "90s" or "7d", or seconds.', examples=["7d"])]
Cost = Annotated[int | dict[str, int], Meta(description="One number for every limit, or one for each by name.")]
Most = Annotated[int, Meta(ge=1, le=10_000)]


class Call(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class SubjectCall(Call, frozen=True):
    subject: Subject


class LimitCall(SubjectCall, frozen=True):
    limit: str


class GrantCall(LimitCall, frozen=True):
    """Without `duration` it lasts until revoked. `within` gives a kind of job its own deadlines, by phase."""

    ceiling: int | None = None
    duration: Duration | None = None
    within: dict[str, Duration] | None = None


class PlanCall(SubjectCall, frozen=True):
    """A null `plan` puts the subject back on the defaults."""

    plan: str | None


class BanCall(SubjectCall, frozen=True):
    """Without `duration` it lasts until lifted."""

    duration: Duration | None = None


class AdmitCall(SubjectCall, frozen=True):
    limits: list[str]
    cost: Cost | None = None


class SettleCall(Call, frozen=True):
    receipt: str
    cost: Cost


class StartCall(SubjectCall, frozen=True):
    """Repeating an `id` or an `idempotency_key` returns the first job, for free."""

    kind: str
    id: str | None = None
    idempotency_key: str | None = None
    data: Any = None


class AdvanceCall(Call, frozen=True):
    to: str


class ReplayCall(Call, frozen=True):
    idempotency_key: str | None = None


class HeavyQuery(Call, frozen=True):
    top: Annotated[int, Meta(ge=1, le=MOST_HEAVY_CALLERS)] = 20


class ListQuery(Call, frozen=True):
    top: Most = 100


class JobsQuery(ListQuery, frozen=True):
    kind: str | None = None
    state: JobState | None = None


class Verdict(Struct, frozen=True):
    """A decision. `retry_after` is 0 when allowed, and null when waiting will not help."""

    allowed: bool
    retry_after: int | None
    refused_by: tuple[str, ...]
    shadow_refused_by: tuple[str, ...]
    remaining: dict[str, int]
    reset_after: dict[str, int]
    degraded: bool
    headers: Annotated[dict[str, str], Meta(description="To send on to the caller.")]
    receipt: Annotated[str | None, Meta(description="To settle the charge with, if there was one.")]


class Settlement(Struct, frozen=True):
    """`settled` is false if the receipt had been used already."""

    settled: bool


class CallerUsage(Struct, frozen=True):
    """The subject is as it is counted: an API key shows as its digest."""

    subject: dict[str, str]
    limits: dict[str, Usage]


class CallerTerms(Struct, frozen=True):
    """A subject's plan, its grants by limit, and its ban."""

    subject: dict[str, str]
    plan: str | None
    grants: dict[str, Any]
    ban: dict[str, Any] | None


class RuleOutline(Struct, frozen=True):
    """A limit or a kind of job. `period` is null for a cap on work in flight."""

    ceiling: int
    period: str | None
    per: tuple[str, ...]
    shadow: bool


class PolicyOutline(Struct, frozen=True):
    """The names that calls can use."""

    namespace: str
    limits: dict[str, RuleOutline]
    plans: list[str]
