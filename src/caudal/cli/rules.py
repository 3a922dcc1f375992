"""A policy's rules as a table."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from caudal.cli.output import print_table
from caudal.policy.model import JobKind, RateLimit, RequestLimit, Rule
from caudal.policy.units import format_duration


def describe_rule(rule: Rule) -> dict[str, Any]:
    match, exclude = (rule.match, rule.exclude) if isinstance(rule, RequestLimit) else ((), ())
    allows, notes = _terms_of(rule)
    return {
        "name": rule.name,
        "ceiling": rule.ceiling,
        "allows": allows,
        "per": rule.per,
        "match": [pattern.text for pattern in match],
        "exclude": [pattern.text for pattern in exclude],
        "notes": [*notes, "shadow"] if rule.shadow else notes,
    }


def print_rules(rules: Iterable[Rule]) -> None:
    rows = [
        (
            rule["name"],
            rule["allows"],
            ", ".join(rule["per"]) or "all callers",
            " but not ".join(filter(None, map(", ".join, [rule["match"], rule["exclude"]])))
            or "calls that name it",
            ", ".join(rule["notes"]),
        )
        for rule in map(describe_rule, rules)
    ]
    print_table(["Limit", "Allows", "Per", "Applies to", "Notes"], rows)


def _terms_of(rule: Rule) -> tuple[str, list[str]]:
    if isinstance(rule, JobKind):
        deadlines = [f"{phase} within {format_duration(length_us)}" for phase, length_us in rule.phases_us.items()]
        return f"{rule.ceiling} running", [*deadlines, *(f"charges {name}" for name in rule.charges)]
    if not isinstance(rule, RateLimit):
        return f"{rule.ceiling} at once", []
    notes = {
        rule.algorithm: rule.algorithm != "fixed-window",
        f"burst {rule.burst}": rule.burst,
        f"cost {rule.cost}": rule.cost != 1,
        "penalizes retries": rule.penalize_retries,
        f"counts only {'/'.join(map(str, sorted(rule.count_statuses)))}": rule.count_statuses,
    }
    return str(rule.rate), [note for note, holds in notes.items() if holds]
