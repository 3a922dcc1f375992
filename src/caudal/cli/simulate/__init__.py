"""`caudal simulate`. The replay itself is in `caudal.simulate`; here it is started and shown."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from caudal.cli.options import (
    FILE,
    STANDARD_STREAM,
    count_option,
    json_option,
    load_policy,
    open_input,
    parse_pairs,
    policy_option,
)
from caudal.cli.output import print_json, print_table, say
from caudal.errors import CallError

if TYPE_CHECKING:
    from caudal.simulate.logs import Log
    from caudal.simulate.report import Refusal, Report


@click.command
@click.argument("paths", nargs=-1, type=FILE, metavar="[LOG...]")
@click.option(
    "--field",
    multiple=True,
    metavar="DIMENSION=NAME",
    help="The field that names a caller: a JSON key, user for the logged user, or ip for the address.",
)
@count_option("--top", 10, "How many refused callers to list a limit.")
@click.option("--html", type=FILE, metavar="FILE", help="Write one page with charts.")
@click.option("--refusals", type=FILE, metavar="FILE", help="Write a JSON line for each refused request.")
@policy_option
@json_option
def simulate(
    paths: tuple[Path, ...],
    field: tuple[str, ...],
    top: int,
    html: Path | None,
    refusals: Path | None,
    policy: Path,
    as_json: bool,
) -> None:
    """Show what the policy would have done to the traffic in access logs.

    It reads the common and combined formats, and JSON lines from nginx, Caddy and Traefik.
    Logs may be gzipped and in any order; with none it reads standard input. It never touches the store.
    """
    from caudal.simulate import simulation

    loaded, paths = load_policy(policy), paths or (STANDARD_STREAM,)
    fields = parse_pairs(field, "--field as DIMENSION=NAME, like client=http_x_client_id")
    if html and refusals and html.resolve() == refusals.resolve():
        raise CallError("--html and --refusals name the same file. Give each its own.")
    _check_outputs({html: b"<!doctype html>", refusals: b'{"log":'}, paths)
    with ExitStack() as stack:
        logs, on_progress = _with_progress_bar([stack.enter_context(open_input(path)) for path in paths], stack)
        on_refusal = _refusal_writer(refusals, stack) if refusals else None
        report = simulation.simulate(
            loaded, logs, fields=fields, top=top, on_refusal=on_refusal, on_progress=on_progress
        )
    if as_json:
        print_json(report)
    else:
        _print(report)
    if html:
        from caudal.cli.simulate.page import render_page

        html.write_text(render_page(report, loaded.source), encoding="utf-8")


def _check_outputs(starts: dict[Path | None, bytes], logs: tuple[Path, ...]) -> None:
    """`--html access.log`, with the page's name forgotten, must not cost anybody their log."""
    for path, start in starts.items():
        if path and not path.parent.is_dir():
            raise CallError(f"There is no folder {path.parent} to write {path.name} in.")
        if path and path.is_file():
            with path.open("rb") as file:
                if file.read(len(start)).lower() not in (b"", start):
                    raise CallError(f"{path} exists and is not an earlier report. Name another file.")
    if len({path.resolve() for path in logs}) < len(logs):
        raise CallError("A log is named twice, which would double its traffic.")


def _refusal_writer(path: Path, stack: ExitStack) -> Callable[[Refusal], object]:
    from msgspec.structs import asdict

    file = stack.enter_context(path.open("w"))
    return lambda refusal: print(json.dumps(asdict(refusal)), file=file)


def _with_progress_bar(logs: list[Log], stack: ExitStack) -> tuple[list[Log], Callable[[int], object]]:
    if not sys.stderr.isatty():
        return logs, lambda requests: None
    from rich.console import Console
    from rich.progress import Progress

    progress = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
    sizes = [os.fstat(file.fileno()).st_size if file.seekable() else 0 for _, file in logs]
    task = progress.add_task("Reading", total=sum(sizes) if all(sizes) else None)
    if all(sizes):  # a pipe has no size, and gets a bar that only pulses
        logs = [(name, BufferedReader(cast(Any, progress.wrap_file(file, task_id=task)))) for name, file in logs]
    return logs, lambda requests: progress.update(task, description=f"{requests:,} requests")


def _print(report: Report) -> None:
    from caudal.cli.simulate import summary

    say(summary.headline(report))
    if report.limits:
        say()
        print_table(*summary.limits_table(report))
    for limit in report.limits:
        if limit.refused:
            say()
            say(f"{limit.name}: {summary.limit_headline(limit, report)}")
            print_table(*summary.callers_table(limit))
    say()
    for note in summary.notes(report):
        say(note)
