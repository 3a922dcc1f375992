"""A report in sentences and tables, the same for the terminal and the page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from caudal.cli.output import counted, show_subject, show_time, show_wait
from caudal.simulate.report import LimitReport, Report

Table = tuple[list[str], list[Sequence[str | int | None]]]


def headline(report: Report) -> str:
    span = f"from {show_time(report.first_at)} to {show_time(report.last_at)}"
    if not report.limits:
        return f"{counted(report.requests, 'request')} {span}, but this log can judge none of the limits."
    return f"{_refused_of(report.refused, report.requests)} would have been refused, {span}."


def limit_headline(limit: LimitReport, report: Report) -> str:
    if not limit.refused:
        return f"None of {counted(limit.requests, 'request')} refused."
    worst = max(limit.refused_over_time)
    worst_at = report.series_start + report.series_step * limit.refused_over_time.index(worst)
    verb = "over this shadow limit" if limit.shadow else "refused"
    return (
        f"{_refused_of(limit.refused, limit.requests)} {verb}, "
        f"at worst {worst:,} in the {show_wait(report.series_step)} from {show_time(worst_at)}."
    )


def limits_table(report: Report) -> Table:
    columns = ["Limit", "Allows", "Requests", "Refused", "Callers", "Peak p50/p90/p99", "For 0.1%", "For none"]
    return columns, [
        (
            limit.name + " (shadow)" * limit.shadow,
            limit.rate + f", burst {limit.ceiling}" * (limit.algorithm == "token-bucket"),
            limit.requests,
            limit.refused,
            limit.callers,
            f"{limit.peaks.p50}/{limit.peaks.p90}/{limit.peaks.p99}",
            limit.ceiling_refusing_one_in_1000,
            limit.ceiling_refusing_none,
        )
        for limit in report.limits
    ]


def callers_table(limit: LimitReport) -> Table:
    return ["Caller", "Refused", "First", "Last"], [
        (show_subject(caller.subject), caller.refused, show_time(caller.first_at), show_time(caller.last_at))
        for caller in limit.refused_callers
    ]


def notes(report: Report) -> Iterator[str]:
    if report.limits:
        yield "Peak: the most that a caller asked of a limit at one time, as percentiles over callers."
        yield "For 0.1% and For none: the ceiling (of a bucket, the burst) that refuses only so many requests."
    if any(limit.penalize_retries for limit in report.limits):
        yield "With penalize_retries, its penalties come on top of that 0.1%."
    if estimated := [limit.name for limit in report.limits if limit.estimated]:
        yield f"With too many callers to follow, figures about them are estimates for {', '.join(estimated)}."
    for dimension, field in report.fields.items():
        yield f"The {dimension} is read from {'the address' if field == 'ip' else 'the log field ' + field}."
    for name, reason in report.not_judged.items():
        yield f"Cannot judge {name}. {reason}"
    for reason, lines in report.skipped_by_reason.items():
        yield f"Skipped {counted(lines, 'line')}: {reason}."
    if first := report.first_skipped:
        yield f"The first skipped is line {first.line} of {first.log}{': ' + first.text if first.text else '.'}"


def _refused_of(refused: int, requests: int) -> str:
    return f"{refused:,} of {counted(requests, 'request')} ({refused / requests:.2%})"
