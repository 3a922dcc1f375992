"""What one caller has used."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct

from caudal.engine.ceilings import ceiling_of
from caudal.engine.decision import Decision
from caudal.engine.planner import Planner
from caudal.engine.subjects import Value, spelled
from caudal.errors import CallError
from caudal.limiter.programs import Program, preview


class Usage(Struct, frozen=True):
    """One limit, for one caller."""

    used: int
    ceiling: int
    remaining: int
    reset_after: int | None  # whole seconds; None for a cap on slots
    source: str  # of the ceiling: "default", "plan NAME" or "grant"
    banned: bool
    degraded: bool


def usage(planner: Planner, subject: Mapping[str, Value]) -> Program[dict[str, Usage]]:
    planner.subjects.canonical(subject)
    rules = planner.policy.rules.values()
    names = tuple(rule.name for rule in rules if all(spelled(dimension, subject) for dimension in rule.per))
    if not names:
        ways = sorted({" ".join(f"{dimension}=..." for dimension in rule.per) for rule in rules})
        raise CallError(f"No limit is counted by just {', '.join(subject) or 'nothing'}. Give {' or '.join(ways)}")
    plan, outcome = yield from preview(planner, names, subject, 0)
    reset_after = Decision(True, plan, outcome).reset_after
    by_name = {
        item.rule.name: Usage(
            used=item.ceiling - room,
            ceiling=item.ceiling,
            remaining=max(0, room),
            reset_after=reset_after.get(item.rule.name),
            source=ceiling_of(item.rule, item.terms, planner.policy)[1],
            banned=bool(plan.outline.banned_until_us),
            degraded=outcome.degraded,
        )
        for item, room in zip(plan.outline.items, outcome.rooms, strict=True)
    }
    return {name: by_name[name] for name in names}
