"""Commands about the policy itself: write one, check it, and ask what it does to a request."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from caudal.cli.exits import Exit
from caudal.cli.options import json_option, live_limiter, load_policy, parse_subject, policy_option
from caudal.cli.output import counted, print_json, say, show_subject
from caudal.errors import CallError, CaudalError, StoreFault, StoreUnavailable

if TYPE_CHECKING:
    from caudal.engine.decision import Decision
    from caudal.policy import Policy
    from caudal.stores import Finding


@click.command
@policy_option
def init(policy: Path) -> None:
    """Write a first policy. It never overwrites one."""
    from importlib.resources import files

    try:
        with policy.open("xb") as file:
            file.write((files("caudal.cli") / "starter.toml").read_bytes())
    except FileExistsError:
        raise CaudalError(f"{policy} exists, and is left as it is. Name a new file with --policy.") from None
    say(f"Wrote {policy}: 600 requests a minute for each address. Edit it, then run `caudal check`.")


@click.command
@click.option("--store/--no-store", "ask_store", default=True, help="Check the live store too.")
@policy_option
@json_option
def check(ask_store: bool, policy: Path, as_json: bool) -> None:
    """Check the policy, what middleware could not enforce of it, and the store."""
    from caudal.cli.rules import describe_rule, print_rules
    from caudal.stores import Finding

    loaded = load_policy(policy)
    findings = [Finding("warning", message) for message in _warnings(loaded)]
    findings += _inspect_store(loaded) if ask_store else []
    fit = all(finding.level != "error" for finding in findings)
    if as_json:
        limits = list(map(describe_rule, loaded.rules.values()))
        print_json({"ok": fit, "limits": limits, "plans": list(loaded.plans), "findings": findings})
    else:
        if loaded.rules:
            print_rules(loaded.rules.values())
            say()
        say(f"ok: Valid, with {counted(len(loaded.rules), 'limit')} and {counted(len(loaded.plans), 'plan')}.")
        for finding in findings:
            say(f"{finding.level}: {finding.message}")
    if not fit:
        raise SystemExit(Exit.STORE)


@click.command
@click.argument("words", nargs=-1, required=True, metavar="METHOD PATH [DIMENSION=VALUE...]")
@policy_option
@json_option
def explain(words: tuple[str, ...], policy: Path, as_json: bool) -> None:
    """Show the limits that a request is charged, and for one caller whether it would pass now.

    It charges nothing. Example: caudal explain GET /api/v1/evidence/7 client=acme
    """
    from caudal.cli.rules import describe_rule, print_rules
    from caudal.http.routes import Routes

    method, words = (words[0].upper(), words[1:]) if words[0].isalpha() else ("GET", words)
    if not words or not words[0].startswith(("/", "http://", "https://")):
        raise CallError("Give a method and a path, like: caudal explain GET /api/v1/evidence/7")
    loaded, path = load_policy(policy), re.sub(r"^https?://[^/?#]*|[?#].*", "", words[0]) or "/"
    route, subject = Routes(loaded).as_written(method, path), parse_subject(words[1:], loaded)
    limits = [loaded.limits[name] for name in route.names]
    decision = None
    if subject and limits:
        with live_limiter(policy) as limiter:
            decision = limiter.peek(*route.names, cost=None, **route.parameters | subject)

    if as_json:
        asked = {"method": method, "path": path, "parameters": route.parameters}
        print_json(asked | {"limits": list(map(describe_rule, limits)), "decision": _as_json(decision)})
    elif not limits:
        say(f"{method} {path} matches no limit.")
    else:
        say(f"{method} {path} is charged to {counted(len(limits), 'limit')}:")
        say()
        print_rules(limits)
        if decision is not None:
            say()
            say(f"Right now, {show_subject(decision.subject)} {_verdict(decision)}")


def _warnings(policy: Policy) -> Iterator[str]:
    from caudal.http.gate import unreadable_dimensions
    from caudal.http.guard import beyond_middleware
    from caudal.policy.model import JwtIdentity

    if not policy.rules and not policy.guard:
        yield "It limits nothing. Add a [limits.NAME] table."
    yield from unreadable_dimensions(policy, policy.identities)
    yield from beyond_middleware(policy.guard) if policy.guard else ()
    for dimension, how in policy.identities.items():
        if isinstance(how, JwtIdentity) and how.secret_env and not os.environ.get(how.secret_env):
            yield f"identity.{dimension}.secret_env: that variable is not set here, and the server needs it."


def _inspect_store(policy: Policy) -> list[Finding]:
    from caudal.limiter import Limiter
    from caudal.limiter.opening import MEMORY, locate
    from caudal.stores import Finding

    if locate(policy, None).lower() == MEMORY:
        return [Finding("warning", f"With {MEMORY} each process counts alone, and forgets it all when it ends.")]
    try:
        with Limiter(policy) as limiter:
            return limiter.store.inspect()
    except (StoreFault, StoreUnavailable) as error:
        return [Finding("error", str(error))]


def _as_json(decision: Decision | None) -> dict[str, Any] | None:
    if decision is None:
        return None
    return {
        name: getattr(decision, name) for name in ("subject", "allowed", "refused_by", "retry_after", "remaining")
    }


def _verdict(decision: Decision) -> str:
    from caudal.engine.decision import Refused

    if not decision:
        return f"would not pass. {Refused(decision)}"
    return f"would pass, leaving {', '.join(f'{left:,} of {name}' for name, left in decision.remaining.items())}."
