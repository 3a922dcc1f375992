"""A report as one HTML page, with no script and nothing to load."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from importlib.resources import files

from msgspec.structs import asdict

from caudal.cli.output import printable, show_cell, show_time, show_wait
from caudal.cli.simulate import summary
from caudal.simulate.report import LimitReport, Report

_LEFT, _TOP, _BOTTOM, _HEIGHT = 58, 10, 150, 172  # of a chart's plot, in its own units


def render_page(report: Report, policy_name: str) -> str:
    notes = "".join(f"<li>{_text(note)}</li>" for note in summary.notes(report))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Caudal simulation</title>
<style>{(files(__package__) / "page.css").read_text()}</style>
<h1>What {_text(policy_name)} would have done</h1>
<p>{_text(summary.headline(report))}</p>
<section>
{_over_time(report, report, width=980)}
{_table(*summary.limits_table(report)) if report.limits else ""}
<ul>{notes}</ul>
</section>
{"".join(_limit_section(limit, report) for limit in report.limits)}
</html>
"""


def _limit_section(limit: LimitReport, report: Report) -> str:
    return f"""<section>
<h2>{_text(limit.name)} <small>{limit.rate} per {_text(", ".join(limit.per) or "all callers")}</small></h2>
<p>{_text(summary.limit_headline(limit, report))}</p>
<div class="pair">{_over_time(limit, report, width=630)}{_peaks(limit, width=320)}</div>
{_table(*summary.callers_table(limit)) if limit.refused else ""}
</section>
"""


def _over_time(counts: Report | LimitReport, report: Report, width: int) -> str:
    """Refusals stand on the axis, where even a few can be seen."""
    requests, step = counts.requests_over_time, report.series_step
    tallest, slot = max(requests), (width - _LEFT) / len(requests)
    shapes = list(_grid(tallest, width))
    for index, (asked, refused) in enumerate(zip(requests, counts.refused_over_time, strict=True)):
        if asked:
            hint = f"{show_time(report.series_start + index * step)}: {asked:,} requests, {refused:,} refused"
            left = _LEFT + index * slot
            bars = _bar("passed", left, slot, asked / tallest) + _bar("refused", left, slot, refused / tallest)
            shapes.append(f"<g><title>{hint}</title>{bars}</g>")
    shapes.append(_label(show_time(report.series_start), _LEFT, _HEIGHT - 4, "start"))
    shapes.append(_label(show_time(report.series_start + len(requests) * step), width, _HEIGHT - 4, "end"))
    legend = '<i class="passed"></i>passed<i class="refused"></i>refused'
    return _figure(f"Requests in each {show_wait(step)}", legend, width, shapes)


def _peaks(limit: LimitReport, width: int) -> str:
    peaks = asdict(limit.peaks)
    tallest, slot = max(limit.peaks.max, limit.ceiling, 1), (width - _LEFT) / len(peaks)
    shapes = list(_grid(tallest, width))
    for index, (name, peak) in enumerate(peaks.items()):
        left = _LEFT + index * slot
        shapes.append(_bar("refused" if peak > limit.ceiling else "passed", left, slot, peak / tallest))
        shapes.append(_label(f"{name} {peak:,}", left + slot * 0.42, _HEIGHT - 4, "middle"))
    shapes.append(_line(_height_of(limit.ceiling / tallest), width, "ceiling"))
    return _figure(f"Callers' peaks, and the ceiling of {limit.ceiling:,} dashed", "", width, shapes)


def _figure(caption: str, legend: str, width: int, shapes: list[str]) -> str:
    svg = f'<svg viewBox="0 0 {width} {_HEIGHT}" role="img" aria-label="{caption}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{caption}{legend}</figcaption>{svg}</figure>"


def _grid(tallest: int, width: int) -> Iterator[str]:
    for value in sorted({0, tallest // 2, tallest}):
        y = _height_of(value / max(tallest, 1))
        yield _line(y, width, "grid") + _label(f"{value:,}", _LEFT - 6, y + 4, "end")


def _bar(kind: str, left: float, slot: float, share: float) -> str:
    if not share:
        return ""
    top, width = min(_height_of(share), _BOTTOM - 2), slot * 0.85
    return f'<rect class="{kind}" x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" height="{_BOTTOM - top:.1f}"/>'


def _line(y: float, width: int, kind: str) -> str:
    return f'<line class="{kind}" x1="{_LEFT}" x2="{width}" y1="{y:.1f}" y2="{y:.1f}"/>'


def _label(text: str, x: float, y: float, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _height_of(share: float) -> float:
    return _BOTTOM - share * (_BOTTOM - _TOP)


def _table(columns: Sequence[str], rows: Sequence[Sequence[str | int | None]]) -> str:
    kinds = ["number" if isinstance(value, int) else "text" for value in rows[0]]

    def row(tag: str, values: Sequence[str | int | None]) -> str:
        cells = zip(kinds, map(show_cell, values), strict=True)
        return "<tr>" + "".join(f'<{tag} class="{kind}">{_text(cell)}</{tag}>' for kind, cell in cells) + "</tr>\n"

    return f"<table>{row('th', columns)}{''.join(row('td', values) for values in rows)}</table>"


def _text(text: str) -> str:
    return html.escape(printable(text))
