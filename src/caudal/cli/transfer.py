"""`caudal export` and `caudal import`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

import click

from caudal.cli.options import FILE, STANDARD_STREAM, json_option, live_limiter, open_input, policy_option
from caudal.cli.output import counted, print_json, say

if TYPE_CHECKING:
    from caudal.limiter.transfer import Summary

_NOUNS = {
    "terms": "caller record",
    "jobs": "job",
    "idempotency_keys": "idempotency key",
    "changes": "audit line",
    "quotas": "quota counter",
}


@click.command
@click.argument("file", type=FILE, default="-")
@policy_option
@json_option
def export(file: Path, policy: Path, as_json: bool) -> None:
    """Write out grants, plans, bans, jobs, the audit trail and long quotas.

    For a backup, or for the move to another store. It writes to a new FILE, or else to standard output.
    """
    from caudal.limiter.transfer import export_to

    if file == STANDARD_STREAM:
        with live_limiter(policy) as limiter:
            export_to(limiter, sys.stdout.buffer)
        return
    with live_limiter(policy) as limiter, _new_private_file(file) as target:
        summary = export_to(limiter, target)
    if as_json:
        print_json({"moved": summary.moved})
    else:
        say(f"Exported {_moved(summary)} to {file}.")


@click.command("import")
@click.argument("file", type=FILE, default="-")
@click.option(
    "--overwrite", is_flag=True, help="Let the file's grants, plans, bans and usage replace the store's."
)
@policy_option
@json_option
def import_(file: Path, overwrite: bool, policy: Path, as_json: bool) -> None:
    """Read an export into the store, from FILE or standard input.

    A damaged file changes nothing, and importing twice is harmless.
    Example: caudal export | CAUDAL_STORE=redis://localhost:6379/0 caudal import
    """
    from caudal.limiter.transfer import import_from

    with open_input(file) as (name, source), live_limiter(policy) as limiter:
        summary = import_from(limiter, source, name, overwrite=overwrite)
    if as_json:
        print_json(summary)
        return
    say(f"Imported {_moved(summary)}.")
    if summary.unchanged:
        say(f"Already in the store, or expired: {summary.unchanged:,}.")
    if summary.kept:
        advice = "" if overwrite else " --overwrite replaces all but jobs."
        say(f"Left as they are, as the store has other values: {summary.kept:,}.{advice}")
    if summary.unknown:
        say(f"Left out, as the policy has no such quota with that period and algorithm: {summary.unknown:,}.")


@contextmanager
def _new_private_file(path: Path) -> Iterator[IO[bytes]]:
    """Half a backup must not pass for a whole one, so a failure removes it."""
    with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
        try:
            yield file
            os.fsync(file.fileno())
        except BaseException:
            path.unlink()
            raise


def _moved(summary: Summary) -> str:
    return ", ".join(counted(count, _NOUNS[kind]) for kind, count in summary.moved.items() if count) or "nothing"
