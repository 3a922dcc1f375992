"""Commands that change one caller's terms or usage, and the audit trail of those changes."""

from __future__ import annotations

import re
from collections.abc import Callable
from heapq import nlargest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caudal.cli.options import (
    count_option,
    json_option,
    live_limiter,
    parse_name,
    parse_pairs,
    parse_subject,
    policy_option,
    subject_argument,
)
from caudal.cli.output import counted, print_json, print_table, say, show_subject, show_time
from caudal.errors import CallError

if TYPE_CHECKING:
    from caudal.limiter.records import Change

_for_option = click.option("--for", "duration", metavar="DURATION", help="Like 90m or 7d.", show_default="no end")

_CEILING = re.compile(r"[0-9]{1,20}|[0-9]{1,3}([,_][0-9]{3}){1,6}")


@click.command
@click.argument("limit")
@click.argument("words", nargs=-1, metavar="CEILING DIMENSION=VALUE...")
@_for_option
@click.option(
    "--within", multiple=True, metavar="PHASE=DURATION", help="A job's deadline, like upload=12h. Repeatable."
)
@policy_option
@json_option
def grant(
    limit: str, words: tuple[str, ...], duration: str | None, within: tuple[str, ...], policy: Path, as_json: bool
) -> None:
    """Give one caller its own ceiling, from its very next request.

    The usage so far is kept. Example: caudal grant standard 900 client=acme --for 7d
    """
    ceiling = None
    if words and _CEILING.fullmatch(words[0]):
        ceiling, words = int(words[0].replace(",", "")), words[1:]
    deadlines = parse_pairs(within, "--within as PHASE=DURATION, like upload=12h")
    if ceiling is None and not deadlines:
        raise CallError(
            "Give the ceiling as a whole number after the limit: caudal grant standard 900 client=acme"
        )
    with live_limiter(policy) as limiter:
        subject = parse_subject(words, limiter.policy)
        name = parse_name(limit, "limit")
        _report(limiter.grant(name, ceiling, duration=duration, within=deadlines, **subject), as_json)


@click.command
@click.argument("limit")
@subject_argument
@policy_option
@json_option
def revoke(limit: str, subject: tuple[str, ...], policy: Path, as_json: bool) -> None:
    """End a grant, so that the caller's plan or the default holds again."""
    with live_limiter(policy) as limiter:
        _report(limiter.revoke(parse_name(limit, "limit"), **parse_subject(subject, limiter.policy)), as_json)


@click.command
@click.argument("words", nargs=-1, required=True, metavar="PLAN DIMENSION=VALUE...")
@click.option("--clear", is_flag=True, help="Name no plan, and go back to the defaults.")
@policy_option
@json_option
def plan(words: tuple[str, ...], clear: bool, policy: Path, as_json: bool) -> None:
    """Put a caller on a plan, and report any grant that overrides it.

    Examples: caudal plan enterprise client=acme, and caudal plan --clear client=acme
    """
    name, subject = (None, words) if clear else (parse_name(words[0], "plan, or give --clear,"), words[1:])
    with live_limiter(policy) as limiter:
        _report(limiter.set_plan(name, **parse_subject(subject, limiter.policy)), as_json)


@click.command
@click.argument("limit")
@subject_argument
@policy_option
@json_option
def reset(limit: str, subject: tuple[str, ...], policy: Path, as_json: bool) -> None:
    """Forget a caller's usage of a rate limit, and its penalties."""
    with live_limiter(policy) as limiter:
        _report(limiter.reset(parse_name(limit, "limit"), **parse_subject(subject, limiter.policy)), as_json)


@click.command
@subject_argument
@_for_option
@policy_option
@json_option
def ban(subject: tuple[str, ...], duration: str | None, policy: Path, as_json: bool) -> None:
    """Refuse every limited call of a caller.

    Example: caudal ban ip=203.0.113.9 --for 1h
    """
    with live_limiter(policy) as limiter:
        _report(limiter.ban(duration=duration, **parse_subject(subject, limiter.policy)), as_json)


@click.command
@subject_argument
@policy_option
@json_option
def unban(subject: tuple[str, ...], policy: Path, as_json: bool) -> None:
    """End a ban."""
    with live_limiter(policy) as limiter:
        _report(limiter.unban(**parse_subject(subject, limiter.policy)), as_json)


@click.command
@subject_argument
@count_option("--last", 50, "How many changes to show.")
@policy_option
@json_option
def audit(subject: tuple[str, ...], last: int, policy: Path, as_json: bool) -> None:
    """Show who changed what, oldest first."""
    with live_limiter(policy) as limiter:
        wanted = parse_subject(subject, limiter.policy).items()
        fitting = (change for change in limiter.changes() if wanted <= change.subject.items())
        changes = nlargest(last, fitting, key=lambda change: change.at)[::-1]
    if as_json:
        print_json({"changes": changes})
    elif changes:
        rows = [(show_time(change.at), change.origin, change.action, _describe(change)) for change in changes]
        print_table(["When", "From", "Action", "Change"], rows)
    else:
        say("Nothing has been changed.")


def _report(change: Change, as_json: bool) -> None:
    if as_json:
        return print_json(change)
    say(_describe(change))
    for limit, held in change.overridden_by.items():
        say(f"A grant overrides this plan: {limit} stays at {_grant(held)}. `caudal revoke {limit} ...` ends it.")
    return None


def _describe(change: Change) -> str:
    if change.action == "import":
        return counted(sum(change.new.values()), "record")
    if change.action == "cancel":
        return f"{show_subject(change.subject)}, {change.limit}: job {change.new['job']} cancelled"
    old, new = map(_SHOWN_BY[change.action], (change.old, change.new))
    about = ", ".join(filter(None, [show_subject(change.subject), change.limit]))
    return f"{about}: {new} ({'no change' if old == new else f'was {old}'})"


def _grant(held: dict[str, Any] | None) -> str:
    if held is None:
        return "no grant"
    ceiling = [] if held["ceiling"] is None else [f"{held['ceiling']:,}"]
    deadlines = [f"{phase} within {length}" for phase, length in held.get("within", {}).items()]
    return ", ".join(ceiling + deadlines) + _until(held)


def _plan(name: str | None) -> str:
    return f"plan {name}" if name else "the defaults"


def _ban(held: dict[str, Any] | None) -> str:
    return f"banned{_until(held)}" if held else "not banned"


def _used(usage: dict[str, int]) -> str:
    return f"{usage['used']:,} used"


def _until(held: dict[str, Any]) -> str:
    return f" until {show_time(held['expires_at'])}" if held["expires_at"] else ""


_SHOWN_BY: dict[str, Callable[[Any], str]] = {
    "grant": _grant,
    "revoke": _grant,
    "plan": _plan,
    "ban": _ban,
    "unban": _ban,
    "reset": _used,
}
