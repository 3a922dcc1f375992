"""`caudal jobs`, which lists them, and `caudal jobs cancel`."""

from __future__ import annotations

from enum import StrEnum
from heapq import nlargest
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from caudal.cli.options import JsonOption, PolicyOption, SubjectArgument, live_limiter, parse_subject
from caudal.cli.output import print_json, print_table, say, show_subject, show_time

if TYPE_CHECKING:
    from caudal.engine.jobs import Job


class State(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


class _ListByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        named = args and args[0] in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, args if named else ["list", *args])


app = typer.Typer(cls=_ListByDefault, help="List jobs, or cancel them. With no command, it lists.")


@app.command("list")
def list_(
    subject: SubjectArgument = None,
    kind: Annotated[str | None, typer.Option(metavar="NAME", help="Only this kind of job.")] = None,
    state: Annotated[State | None, typer.Option(help="Only jobs in this state.")] = None,
    last: Annotated[int, typer.Option(min=1, metavar="N", help="How many jobs to show.")] = 100,
    policy: PolicyOption = None,
    as_json: JsonOption = False,
) -> None:
    """List jobs, newest first.

    Example: caudal jobs workspace=acme --state running
    """
    with live_limiter(policy) as limiter:
        fitting = limiter.jobs.list(kind, state.value if state else None, **parse_subject(subject, limiter.policy))
        # One more than is shown tells whether there are more.
        newest = nlargest(last + 1, fitting, key=lambda job: job.started_at)
    jobs, more = newest[:last], len(newest) > last
    if as_json:
        print_json({"jobs": jobs, "more": more})
    elif jobs:
        print_table(["Id", "Kind", "For", "State", "Phase", "Started", "Deadline or end"], map(_row, jobs))
        if more:
            say("There are older ones. Raise --last, or narrow the list.")
    else:
        say("There are no such jobs.")


@app.command()
def cancel(
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="As `caudal jobs` shows them.")],
    policy: PolicyOption = None,
    as_json: JsonOption = False,
) -> None:
    """End jobs and free their slots. A job that has ended stays as it is."""
    from caudal.limiter.programs import run
    from caudal.limiter.records import note_cancellation

    jobs = []
    with live_limiter(policy) as limiter:
        # All are read first, so that a mistyped id stops the command before it has cancelled anything.
        for before in [limiter.jobs.get(job_id) for job_id in dict.fromkeys(ids)]:
            jobs.append(limiter.jobs.cancel(before.id))
            run(limiter.store, note_cancellation(before, jobs[-1]))
    if as_json:
        print_json({"jobs": jobs})
        return
    for job in jobs:
        say(f"Job {job.id} {'is' if job.state == 'cancelled' else 'had already'} {job.state}.")


def _row(job: Job) -> tuple[str, ...]:
    started, ends = show_time(job.started_at), show_time(job.ended_at or job.deadline)
    return job.id, job.kind, show_subject(job.subject), job.state, job.phase, started, ends
