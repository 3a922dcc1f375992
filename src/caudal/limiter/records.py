"""Changing a subject's terms. Each change is written together with its line in the audit trail."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from caudal.engine.jobs import Job
from caudal.engine.keys import SEPARATOR, key_part, subject_key, subject_of
from caudal.engine.meters import Replacement
from caudal.engine.planner import Planner, checked_amount
from caudal.engine.steps import NEVER_US, Batch, Write
from caudal.engine.subjects import Value, counted_by, spelled
from caudal.engine.terms import Grant, Terms, decode_terms
from caudal.errors import CallError, suggest
from caudal.limiter.programs import Program, preview, read, run
from caudal.policy.model import JobKind, RateLimit, Rule
from caudal.policy.names import MAX_DIMENSIONS
from caudal.policy.units import DAY_US, SECOND_US, format_duration, parse_duration
from caudal.stores import Store

Duration = str | float | timedelta

AUDIT_PREFIX = b"audit"
AUDIT_KEPT_US = 400 * DAY_US

_origin = ContextVar("caudal_origin", default="python")


class Change(Struct, frozen=True):
    """What a call changed, as the audit trail keeps it. Times are epoch seconds."""

    at: float
    origin: str
    action: str  # grant, revoke, plan, ban, unban, reset or import
    subject: dict[str, str]
    limit: str | None
    old: Any
    new: Any
    # For a plan: the grants that still beat it, by limit and any further dimensions.
    overridden_by: dict[str, Any] = {}


@contextmanager
def acting_from(origin: str) -> Iterator[None]:
    """Say, for the audit trail, where the changes inside this block come from."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


def audit_trail(store: Store) -> Iterator[Change]:
    for record in store.scan_records(AUDIT_PREFIX + SEPARATOR):
        yield json.decode(record.value or b"", type=Change)


def grant(
    planner: Planner,
    limit: str,
    ceiling: int | None,
    duration: Duration | None,
    within: Mapping[str, Duration] | None,
    given: Mapping[str, Value],
) -> Program[Change]:
    rule = planner.rule(limit)
    if ceiling is not None or not within:
        checked_amount("The ceiling", ceiling)
    phases = rule.phases_us if isinstance(rule, JobKind) else {}
    for phase in set(within or ()) - set(phases):
        raise CallError(f'"{limit}" has no phase {phase!r:.80}. {suggest(str(phase), phases)}')
    within_us = {phase: _checked_duration(length) for phase, length in (within or {}).items()}
    length_us = None if duration is None else _checked_duration(duration)

    def edit(terms: Terms, now_us: int) -> Terms:
        granted = Grant(ceiling, within_us, now_us + length_us if length_us else NEVER_US)
        return replace(terms, grants={**terms.grants, limit: granted})

    subject = _scope(planner, [rule], given)
    return (yield from _change("grant", subject, limit, edit, lambda terms: show_grant(terms.grants.get(limit))))


def revoke(planner: Planner, limit: str, given: Mapping[str, Value]) -> Program[Change]:
    def edit(terms: Terms, _: int) -> Terms:
        return replace(terms, grants={name: held for name, held in terms.grants.items() if name != limit})

    subject = _scope(planner, [planner.rule(limit)], given)
    return (yield from _change("revoke", subject, limit, edit, lambda terms: show_grant(terms.grants.get(limit))))


def set_plan(planner: Planner, store: Store, plan: str | None, given: Mapping[str, Value]) -> Change:
    """Not a program like the others, as finding the grants on narrower subjects takes a scan."""
    plans = planner.policy.plans
    if plan is not None and plan not in plans:
        raise CallError(f"The policy has no plan {plan!r:.80}. {suggest(str(plan), plans)}")
    planned = [planner.rules[name] for name in plans[plan]] if plan else []
    subject = _scope(planner, planned or list(planner.policy.rules.values()), given)
    change = run(store, _change("plan", subject, None, lambda t, _: replace(t, plan=plan), lambda t: t.plan))

    key = subject_key(subject)
    records, now_us = run(store, read([subject_key(dict(list(subject.items())[:1])), key]))
    found = [("", record) for record in records]
    if any(len(rule.per) > len(subject) for rule in planned):
        for narrower in store.scan_records(key + SEPARATOR):
            rest = subject_of(narrower.key.removeprefix(key))
            found.append(("".join(f" {dimension}={value}" for dimension, value in rest.items()), narrower.value))
    overridden_by = {
        name + where: show_grant(held)
        for where, record in found
        for name, held in decode_terms(record, now_us).grants.items()
        if planner.rules.get(name) in planned
    }
    return replace(change, overridden_by=overridden_by)


def ban(planner: Planner, duration: Duration | None, given: Mapping[str, Value]) -> Program[Change]:
    length_us = None if duration is None else _checked_duration(duration)

    def edit(terms: Terms, now_us: int) -> Terms:
        return replace(terms, banned_until_us=now_us + length_us if length_us else NEVER_US)

    return (yield from _change("ban", _bannable(planner, given), None, edit, show_ban))


def unban(planner: Planner, given: Mapping[str, Value]) -> Program[Change]:
    subject = _bannable(planner, given)
    return (
        yield from _change("unban", subject, None, lambda terms, _: replace(terms, banned_until_us=0), show_ban)
    )


def reset(planner: Planner, limit: str, given: Mapping[str, Value]) -> Program[Change]:
    rule = planner.rule(limit)
    if not isinstance(rule, RateLimit):
        raise CallError(f'"{limit}" counts work that is still going on, so it cannot be reset. End that work.')
    plan, outcome = yield from preview(planner, (limit,), given, 0)
    item, subject = plan.outline.items[0], counted_by(rule, plan.subject)
    old = {"used": item.ceiling - outcome.rooms[0]}
    change = Change(outcome.now_us / SECOND_US, _origin.get(), "reset", subject, limit, old, {"used": 0})
    forget = Replacement(durable=bool(item.meter and item.meter.durable))
    yield Batch(charges=((plan.batch.charges[0][0], forget, 0),), writes=(_audit_line(change, outcome.now_us),))
    return change


def note_import(summary: Any) -> Program[None]:
    _, now_us = yield from read([])
    change = Change(now_us / SECOND_US, _origin.get(), "import", {}, None, None, summary)
    yield Batch(writes=(_audit_line(change, now_us),))


def note_cancellation(before: Job, job: Job) -> Program[None]:
    """An operator's cancel gets a line in the audit trail, unless the job had ended already."""
    if (before.state, job.state) != ("running", "cancelled"):
        return
    _, now_us = yield from read([])
    subject = dict(list(job.subject.items())[:MAX_DIMENSIONS])
    old, new = ({"job": job.id, "state": state} for state in ("running", job.state))
    change = Change(now_us / SECOND_US, _origin.get(), "cancel", subject, job.kind, old, new)
    yield Batch(writes=(_audit_line(change, now_us),))


def show_grant(held: Grant | None) -> dict[str, Any] | None:
    if held is None:
        return None
    within = {phase: format_duration(length_us) for phase, length_us in held.within_us.items()}
    return {"ceiling": held.ceiling, "expires_at": _seconds(held.expires_us)} | (
        {"within": within} if within else {}
    )


def show_ban(terms: Terms) -> dict[str, Any] | None:
    return {"expires_at": _seconds(terms.banned_until_us)} if terms.banned_until_us else None


def _change(
    action: str,
    subject: dict[str, str],
    limit: str | None,
    edit: Callable[[Terms, int], Terms],
    show: Callable[[Terms], Any],
) -> Program[Change]:
    key = subject_key(subject)
    while True:
        (record,), now_us = yield from read([key])
        old = decode_terms(record, now_us)
        new = edit(old, now_us)
        change = Change(now_us / SECOND_US, _origin.get(), action, subject_of(key), limit, show(old), show(new))
        if new == old:
            return change
        write = Write(key, new.encode(), max(new.expiries_us(), default=0))
        if (yield Batch(checks=((key, record, NEVER_US),), writes=(write, _audit_line(change, now_us)))).allowed:
            return change


def _audit_line(change: Change, now_us: int) -> Write:
    # Under its subject, so that on Redis Cluster it shares a slot with the change.
    key = AUDIT_PREFIX + subject_key(change.subject) + key_part("at", f"{now_us}-{os.urandom(4).hex()}")
    return Write(key, json.encode(change), now_us + AUDIT_KEPT_US)


def _scope(planner: Planner, rules: list[Rule], given: Mapping[str, Value]) -> dict[str, str]:
    """The subject, in the order of a rule that will look at it: by its first dimension, or by all of them."""
    subject = planner.subjects.canonical(given)
    for rule in rules:
        names = [spelled(dimension, subject) or dimension for dimension in rule.per]
        for scope in (names[:1], names):
            if set(scope) == set(subject):
                return {name: subject[name] for name in scope}
    ways = {
        " ".join(f"{name}=..." for name in rule.per[:end]) or "no subject" for rule in rules for end in (1, None)
    }
    names_given = ", ".join(subject) or "no subject"
    raise CallError(f"With {names_given} this would apply to nothing. Give {' or '.join(sorted(ways))}")


def _bannable(planner: Planner, given: Mapping[str, Value]) -> dict[str, str]:
    if not given:
        raise CallError("A ban needs a subject, like ip=203.0.113.9.")
    if len(given) == 1:
        return planner.subjects.canonical(given)
    return _scope(planner, list(planner.policy.rules.values()), given)


def _checked_duration(duration: Duration) -> int:
    try:
        return parse_duration(duration)
    except ValueError as error:
        raise CallError(f"{duration!r:.80} {error}") from None


def _seconds(at_us: int) -> float | None:
    return None if at_us == NEVER_US else at_us / SECOND_US
