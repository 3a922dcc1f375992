"""Reading `[limits]`, `[jobs]` and `[plans]`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, get_args

from caudal.policy.model import (
    Algorithm,
    Allowance,
    ConcurrencyLimit,
    JobKind,
    RateLimit,
    RefusalFormat,
    RefusalStyle,
    Rule,
)
from caudal.policy.names import MAX_DIMENSIONS, dimension_name, plain_name, rule_name
from caudal.policy.patterns import parse_pattern
from caudal.policy.specs import Jobs, Limit
from caudal.policy.table import Table, flag, from_text, number, one_of, text
from caudal.policy.units import DAY_US, SECOND_US, parse_duration, parse_rate, whole_seconds

duration = from_text(parse_duration)
rate = from_text(parse_rate)

_RATE_KEYS = ("rate", "algorithm", "burst", "cost", "penalize_retries", "count_statuses")


def read_refusal(table: Table, default: RefusalStyle) -> RefusalStyle:
    table.only(RefusalStyle.__struct_fields__)
    return RefusalStyle(
        table.get("format", one_of(get_args(RefusalFormat), "format"), default.format),
        table.get("type", text, default.type),
    )


def read_limit(limits: Table, name: str, refusal: RefusalStyle) -> RateLimit | ConcurrencyLimit:
    table = limits.table(name).only(Limit.__optional_keys__)
    shared: dict[str, Any] = _read_rule(table, limits.parsed(name, name, rule_name), refusal) | {
        "shadow": table.get("shadow", flag, False),
        "match": table.each("match", from_text(parse_pattern)),
        "exclude": table.each("exclude", from_text(parse_pattern)),
    }
    if shared["exclude"] and not shared["match"]:
        table.fail("exclude", 'has nothing to exclude from. Add a match, like match = ["/**"].')
    if "concurrent" not in table:
        return _read_rate_limit(table, shared)
    for key in filter(table.__contains__, _RATE_KEYS):
        table.fail(key, "does not go with concurrent. Write two limits.")
    ceiling = table.require("concurrent", number(), "3")
    return ConcurrencyLimit(ceiling=ceiling, retry_after=_read_advised_wait(table), **shared)


def read_jobs(jobs: Table, limits: Mapping[str, Rule], refusal: RefusalStyle) -> dict[str, JobKind]:
    taken = {name.lower() for name in limits}
    rate_limit = one_of([name for name, limit in limits.items() if isinstance(limit, RateLimit)], "rate limit")
    kinds = {}
    for name in jobs:
        table = jobs.table(name).only(Jobs.__optional_keys__)
        if name.lower() in taken:
            table.fail("", f"has the same name as [limits.{name}]. Rename one of them.")
        kinds[name] = JobKind(
            phases_us=_read_phases(table),
            ceiling=table.require("running", number(), "2500"),
            retry_after=_read_advised_wait(table),
            charges=_unrepeated(table, "charges", table.each("charges", rate_limit)),
            keep_for_us=table.get("keep_for", duration, 7 * DAY_US),
            **_read_rule(table, jobs.parsed(name, name, rule_name), refusal),
        )
    return kinds


def read_plans(plans: Table, rules: Mapping[str, Rule]) -> dict[str, dict[str, Allowance]]:
    known_rule = one_of(rules, "limit or job")
    phase_of = {name: one_of(kind.phases_us, "phase") for name, kind in rules.items() if isinstance(kind, JobKind)}

    def read_plan(table: Table) -> dict[str, Allowance]:
        plan = {}
        for key in table:
            name = table.parsed(key, key, known_rule)
            if name in phase_of and table.is_table(key):
                entry = table.table(key).only(["running", "within"])
                within, phase = entry.table("within"), phase_of[name]
                within_us = {within.parsed(p, p, phase): within.require(p, duration, '"8h"') for p in within}
                plan[name] = Allowance(entry.get("running", number(), None), within_us)
            else:
                plan[name] = Allowance(table.require(key, number(), "6000"))
        return plan

    return {plans.parsed(name, name, plain_name): read_plan(plans.table(name)) for name in plans}


def _read_phases(job: Table) -> dict[str, int]:
    phases_us, taken = {}, set()
    for phase in job.tables("phases"):
        name = phase.only(["name", "within"]).require("name", plain_name, '"upload"')
        if name.lower() in taken:
            phase.fail("name", f'"{name}" is used twice. Rename one.')
        taken.add(name.lower())
        phases_us[name] = phase.require("within", duration, '"8h"')
    if not phases_us:
        job.fail(
            "phases",
            'is missing, and only a deadline frees a lost job. Add phases = [{ name = "run", within = "1h" }].',
        )
    return phases_us


def _read_rule(table: Table, name: str, refusal: RefusalStyle) -> dict[str, Any]:
    if "per" not in table:
        table.fail("per", 'is missing. Add per = "client" or "ip", or per = [] for one count across callers.')
    per = _unrepeated(table, "per", table.each("per", dimension_name))
    if len(per) > MAX_DIMENSIONS:
        table.fail("per", f"has {len(per)} dimensions. Use at most {MAX_DIMENSIONS}.")
    return {"name": name, "per": per, "refusal": read_refusal(table.table("refusal"), refusal)}


def _read_rate_limit(table: Table, shared: dict[str, Any]) -> RateLimit:
    allowed = table.require("rate", rate, '"600/minute"')
    limit = RateLimit(
        ceiling=allowed.amount,
        rate=allowed,
        algorithm=table.get("algorithm", one_of(get_args(Algorithm), "algorithm"), "fixed-window"),
        burst=table.get("burst", number(1), None),
        cost=table.get("cost", number(), 1),
        penalize_retries=table.get("penalize_retries", flag, False),
        count_statuses=frozenset(table.each("count_statuses", number(100, 599))),
        **shared,
    )
    if "retry_after" in table:
        table.fail("retry_after", "is only for concurrent limits, as a rate knows its exact wait. Remove it.")
    if limit.burst and not (limit.algorithm == "token-bucket" and limit.ceiling):
        table.fail("burst", f'{limit.burst} needs algorithm = "token-bucket" and a rate above zero.')
    if limit.penalize_retries and limit.algorithm != "fixed-window":
        table.fail("penalize_retries", 'takes from the next window, so it needs algorithm = "fixed-window".')
    if limit.algorithm == "token-bucket" and allowed.period.months:
        table.fail("rate", f'"{allowed}" follows the calendar, but a bucket refills evenly. Write it per "30d".')
    if 0 < (limit.burst or limit.ceiling) < limit.cost:
        table.fail("cost", f"{limit.cost} is more than the limit ever holds. Lower it, or raise the limit.")
    return limit


def _read_advised_wait(table: Table) -> int:
    return whole_seconds(table.get("retry_after", duration, 5 * SECOND_US))


def _unrepeated(table: Table, key: str, names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        table.fail(key, f'"{Counter(names).most_common(1)[0][0]}" is named twice. Remove one.')
    return names
