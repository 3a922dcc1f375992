"""A whole run: logs in, a report out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

from caudal.engine.keys import BY_ADDRESS
from caudal.engine.subjects import Subjects
from caudal.http.callers import Address
from caudal.policy import Policy
from caudal.policy.model import IP
from caudal.policy.units import SECOND_US
from caudal.simulate.callers import LoggedCallers
from caudal.simulate.formats import Parser
from caudal.simulate.ledger import Ledger
from caudal.simulate.logs import BadLog, Log, Skips, read_logs
from caudal.simulate.replay import Replay
from caudal.simulate.report import LimitReport, Refusal, RefusedCaller, Report
from caudal.simulate.tallies import ceiling_refusing


def simulate(
    policy: Policy,
    logs: Sequence[Log],
    *,
    fields: Mapping[str, str] | None = None,
    top: int = 10,
    on_refusal: Callable[[Refusal], object] | None = None,
    on_progress: Callable[[int], object] = lambda requests: None,
) -> Report:
    """`fields` says which field of a line holds a dimension; "ip" lets the address stand for it."""
    callers, skips = LoggedCallers(policy, fields or {}), Skips()
    batches = read_logs(logs, Parser(policy, callers).parse, skips)
    # Limits are charged together or not at all, so which of them take part is settled by the start of the log.
    batch = next(batches)
    if not batch:
        raise BadLog(_why_no_requests(logs, skips))
    found = callers.fields_in_use()
    replay, first_us = Replay(policy, found, on_refusal), batch[0].at_us
    while batch:
        replay.run(batch, skips)
        on_progress(replay.requests)
        batch = next(batches, [])

    series, subjects = iter(replay.timeline.series(replay.totals())), Subjects(policy)
    return Report(
        requests=replay.requests,
        refused=replay.refused,
        first_at=first_us / SECOND_US,
        last_at=replay.now_us / SECOND_US,
        not_judged=replay.not_judged,
        fields=found,
        skipped=skips.by_reason.total(),
        skipped_by_reason=dict(skips.by_reason.most_common()),
        first_skipped=skips.first,
        series_start=replay.timeline.start_s,
        series_step=replay.timeline.step_s,
        requests_over_time=next(series),
        refused_over_time=next(series),
        limits=[_limit_report(ledger, subjects, top, next(series), next(series)) for ledger in replay.ledgers],
    )


def _why_no_requests(logs: Sequence[Log], skips: Skips) -> str:
    if (first := skips.first) is None:
        return f"{', '.join(name for name, _ in logs)}: there is no line to replay."
    return f"{first.log}: no line can be replayed. Line {first.line} was skipped as {first.reason}: {first.text}"


def _limit_report(
    ledger: Ledger, subjects: Subjects, top: int, requests_over_time: list[int], refused_over_time: list[int]
) -> LimitReport:
    ledger.close()
    limit, peaks = ledger.limit, ledger.peaks.percentiles()
    return LimitReport(
        name=limit.name,
        rate=str(limit.rate),
        algorithm=limit.algorithm,
        ceiling=ledger.meter.ceiling,
        ceiling_refusing_none=peaks.max,
        ceiling_refusing_one_in_1000=min(peaks.max, ceiling_refusing(ledger.requests // 1000, ledger.levels)),
        per=limit.per,
        shadow=limit.shadow,
        penalize_retries=limit.penalize_retries,
        requests=ledger.requests,
        refused=ledger.refused,
        callers=ledger.peaks.callers,
        peaks=peaks,
        refused_callers=[
            RefusedCaller(
                subjects.canonical(_subject_of(caller, limit.per)),
                refusals.count,
                refusals.first_us / SECOND_US,
                refusals.last_us / SECOND_US,
            )
            for caller, refusals in ledger.most_refused.top(top)
        ],
        estimated=ledger.peaks.one_in > 1 or ledger.most_refused.has_forgotten,
        requests_over_time=requests_over_time,
        refused_over_time=refused_over_time,
    )


def _subject_of(caller: Hashable, per: tuple[str, ...]) -> dict[str, str]:
    values = caller if isinstance(caller, tuple) else (caller,)
    subject = {}
    for dimension, value in zip(per, values, strict=True):
        if isinstance(value, Address):
            subject[dimension if dimension == IP else dimension + BY_ADDRESS] = value.counted
        else:
            subject[dimension] = str(value)
    return subject
