"""What a simulation found. `--json` prints exactly this. Times are epoch seconds on the log's clock."""

from __future__ import annotations

from msgspec import Struct


class SkippedLine(Struct, frozen=True):
    log: str
    line: int
    reason: str
    text: str  # its start, without whatever could be a secret


class RefusedCaller(Struct, frozen=True):
    subject: dict[str, str]
    refused: int
    first_at: float
    last_at: float


class Peaks(Struct, frozen=True):
    """Percentiles, over callers, of the most that each asked of a limit at one time."""

    p50: int
    p90: int
    p99: int
    max: int


class LimitReport(Struct, frozen=True, kw_only=True):
    name: str
    rate: str
    algorithm: str
    ceiling: int  # for a token bucket, this and the two below are its burst
    ceiling_refusing_none: int
    ceiling_refusing_one_in_1000: int
    per: tuple[str, ...]
    shadow: bool
    penalize_retries: bool  # its penalties come on top of the one in 1,000
    requests: int
    refused: int
    callers: int
    peaks: Peaks
    refused_callers: list[RefusedCaller]  # the most refused first
    estimated: bool  # there were too many callers to follow each: `callers`, `peaks` and that list are close
    requests_over_time: list[int]
    refused_over_time: list[int]


class Report(Struct, frozen=True, kw_only=True):
    requests: int
    refused: int  # once each, however many limits refused; shadow limits refuse nothing
    first_at: float
    last_at: float
    limits: list[LimitReport]
    not_judged: dict[str, str]  # why, by limit
    fields: dict[str, str]  # where each dimension was read from
    skipped: int
    skipped_by_reason: dict[str, int]
    first_skipped: SkippedLine | None
    # Each series over time has one count for each step from the start.
    series_start: int
    series_step: int
    requests_over_time: list[int]
    refused_over_time: list[int]


class Refusal(Struct, frozen=True):
    """One request that would have been refused."""

    log: str
    line: int
    at: float
    refused_by: tuple[str, ...]
