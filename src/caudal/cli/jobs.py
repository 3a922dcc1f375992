"""`caudal jobs`, which lists them, and `caudal jobs cancel`."""

from __future__ import annotations

from heapq import nlargest
from pathlib import Path
from typing import TYPE_CHECKING

import click

from caudal.cli.options import (
    count_option,
    json_option,
    live_limiter,
    parse_subject,
    policy_option,
    subject_argument,
)
from caudal.cli.output import print_json, print_table, say, show_subject, show_time

if TYPE_CHECKING:
    from caudal.engine.jobs import Job, JobState


class _ListByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        named = args and args[0] in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, args if named else ["list", *args])


@click.group(cls=_ListByDefault)
def jobs() -> None:
    """List jobs, or cancel them. With no command, it lists."""


@jobs.command("list")
@subject_argument
@click.option("--kind", metavar="NAME", help="Only this kind of job.")
@click.option(
    "--state", type=click.Choice(["running", "finished", "cancelled", "expired"]), help="Only jobs in this state."
)
@count_option("--last", 100, "How many jobs to show.")
@policy_option
@json_option
def list_(
    subject: tuple[str, ...], kind: str | None, state: JobState | None, last: int, policy: Path, as_json: bool
) -> None:
    """List jobs, newest first.

    Example: caudal jobs workspace=acme --state running
    """
    with live_limiter(policy) as limiter:
        fitting = limiter.jobs.list(kind, state, **parse_subject(subject, limiter.policy))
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


@jobs.command
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@policy_option
@json_option
def cancel(ids: tuple[str, ...], policy: Path, as_json: bool) -> None:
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
