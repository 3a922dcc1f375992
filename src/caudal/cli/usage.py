"""`caudal usage`."""

from __future__ import annotations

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
from caudal.cli.output import print_json, print_table, say, show_subject, show_wait

if TYPE_CHECKING:
    from caudal.limiter import Limiter


@click.command
@subject_argument
@count_option("--top", 20, "How many heavy callers to list.")
@policy_option
@json_option
def usage(subject: tuple[str, ...], top: int, policy: Path, as_json: bool) -> None:
    """Show what one caller has used, or with no subject, who is nearest a ceiling.

    A caller with no valid credential goes by its address: caudal usage client@ip=203.0.113.9
    """
    with live_limiter(policy) as limiter:
        if subject:
            _show_caller(limiter, parse_subject(subject, limiter.policy), as_json)
        else:
            _show_heavy_callers(limiter, top, as_json)


def _show_caller(limiter: Limiter, subject: dict[str, str], as_json: bool) -> None:
    limits = limiter.usage(**subject)
    if as_json:
        print_json({"subject": subject, "limits": limits})
        return
    say(show_subject(subject) + (" is banned." if any(use.banned for use in limits.values()) else ""))
    say()
    rows = [
        (name, use.used, use.ceiling, use.remaining, _resets_in(use.reset_after), use.source)
        for name, use in limits.items()
    ]
    print_table(["Limit", "Used", "Ceiling", "Left", "Resets in", "Ceiling from"], rows)


def _show_heavy_callers(limiter: Limiter, top: int, as_json: bool) -> None:
    from caudal.limiter.survey import heavy_callers

    callers = heavy_callers(limiter, top=top)
    if as_json:
        print_json({"callers": callers})
    elif callers:
        rows = [
            (
                show_subject(caller.subject) + " (banned)" * caller.banned,
                caller.limit + " (shadow)" * caller.shadow,
                caller.used,
                caller.ceiling,
                f"{caller.share:.0%}" if caller.ceiling else None,
                _resets_in(caller.reset_after),
                caller.source,
            )
            for caller in callers
        ]
        print_table(["Caller", "Limit", "Used", "Ceiling", "Share", "Resets in", "Ceiling from"], rows)
    else:
        say("Nobody has used anything in the current windows.")


def _resets_in(seconds: int | None) -> str | None:
    return None if seconds is None else show_wait(seconds)
