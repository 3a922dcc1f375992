"""Commands that change one caller's terms or usage, and the audit trail of those changes."""

from __future__ import annotations

import re
from collections.abc import Callable
from heapq import nlargest
from typing import TYPE_CHECKING, Annotated, Any

import typer

from caudal.cli.options import (
    JsonOption,
    PolicyOption,
    SubjectArgument,
    live_limiter,
    parse_name,
    parse_pairs,
    parse_subject,
)
from caudal.cli.output import counted, print_json, print_table, say, show_subject, show_time
from caudal.errors import CallError

if TYPE_CHECKING:
    from caudal.limiter.records import Change

LimitArgument = Annotated[str, typer.Argument(metavar="LIMIT", help="A limit or kind of job in the policy.")]
ForOption = Annotated[
    str | None, typer.Option("--for", metavar="DURATION", help="Like 90m or 7d.", show_default="no end")
]

_CEILING = re.compile(r"[0-9]{1,20}|[0-9]{1,3}([,_][0-9]{3}){1,6}")


def grant(
    limit: LimitArgument,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="CEILING DIMENSION=VALUE...", help="The new ceiling, then who gets it."),
    ] = None,
    duration: ForOption = None,
    within: Annotated[
        list[str] | None,
        typer.Option(metavar="PHASE=DURATION", help="A job's deadline, like upload=12h. Repeat for each phase."),
    ] = None,
    policy: PolicyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give one caller its own ceiling, from its very next request.

    The usage so far is kept. Example: caudal grant standard 900 client=acme --for 7d
    """
    words = list(words or ())
    ceiling = int(words.pop(0).replace(",", "")) if words and _CEILING.fullmatch(words[0]) else None
    deadlines = parse_pairs(within, "--within as PHASE=DURATION, like upload=12h")
    if ceiling is None and not deadlines:
        raise CallError(
            "Give the ceiling as a whole number after the limit: caudal grant standard 900 client=acme"
        )
    with live_limiter(policy) as limiter:
        subject = parse_subject(words, limiter.policy)
        name = parse_name(limit, "limit")
        _report(limiter.grant(name, ceiling, duration=duration, within=deadlines, **subject), as_json)


def revoke(
    limit: LimitArgument, subject: SubjectArgument = None, policy: PolicyOption = None, as_json: JsonOption = False
) -> None:
    """End a grant, so that the caller's plan or the default holds again."""
    with live_limiter(policy) as limiter:
        _report(limiter.revoke(parse_name(limit, "limit"), **parse_subject(subject, limiter.policy)), as_json)


def plan(
    words: Annotated[
        list[str], typer.Argument(metavar="PLAN DIMENSION=VALUE...", help="A plan in the policy, then who.")
    ],
    clear: Annotated[bool, typer.Option("--clear", help="Name no plan, and go back to the defaults.")] = False,
    policy: PolicyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Put a caller on a plan, and report any grant that overrides it.

    Examples: caudal plan enterprise client=acme, and caudal plan --clear client=acme
    """
    name, subject = (None, words) if clear else (parse_name(words[0], "plan, or give --clear,"), words[1:])
    with live_limiter(policy) as limiter:
        _report(limiter.set_plan(name, **parse_subject(subject, limiter.policy)), as_json)


def reset(
    limit: LimitArgument, subject: SubjectArgument = None, policy: PolicyOption = None, as_json: JsonOption = False
) -> None:
    """Forget a caller's usage of a rate limit, and its penalties."""
    with live_limiter(policy) as limiter:
        _report(limiter.reset(parse_name(limit, "limit"), **parse_subject(subject, limiter.policy)), as_json)


def ban(
    subject: SubjectArgument = None,
    duration: ForOption = None,
    policy: PolicyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Refuse every limited call of a caller.

    Example: caudal ban ip=203.0.113.9 --for 1h
    """
    with live_limiter(policy) as limiter:
        _report(limiter.ban(duration=duration, **parse_subject(subject, limiter.policy)), as_json)


def unban(subject: SubjectArgument = None, policy: PolicyOption = None, as_json: JsonOption = False) -> None:
    """End a ban."""
    with live_limiter(policy) as limiter:
        _report(limiter.unban(**parse_subject(subject, limiter.policy)), as_json)


def audit(
    subject: SubjectArgument = None,
    last: Annotated[int, typer.Option(min=1, metavar="N", help="How many changes to show.")] = 50,
    policy: PolicyOption = None,
    as_json: JsonOption = False,
) -> None:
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
