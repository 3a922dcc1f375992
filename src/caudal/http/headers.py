"""`RateLimit` and `RateLimit-Policy` (draft-ietf-httpapi-ratelimit-headers-10), and `X-RateLimit-*`."""

from __future__ import annotations

from collections.abc import Sequence

from caudal.engine.decision import Decision
from caudal.engine.meters import Meter, TokenBucket
from caudal.engine.planner import Item, Plan
from caudal.policy.model import NEW_KEYS
from caudal.policy.units import SECOND_US, whole_seconds

Headers = list[tuple[str, str]]

NAMES = ("ratelimit", "ratelimit-policy", "x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset")


_LARGEST = 10**15 - 1  # that a structured field can hold

# A plan's `RateLimit-Policy`, its `RateLimit` with gaps for the numbers, and where each number comes from.
Wording = tuple[str, str, list[tuple[int, int, Meter | None]]]


def limit_headers(decisions: Sequence[Decision], with_x_ratelimit: bool) -> Headers:
    headers: Headers = []
    for decision in decisions:
        policy, template, shown = decision.plan.wording or _word(decision.plan)
        outcome, numbers = decision.outcome, []
        for index, amount, meter in shown:
            left = outcome.rooms[index] - amount if decision.allowed else outcome.rooms[index]
            numbers.append(left if 0 <= left <= _LARGEST else _LARGEST * (left > 0))
            if meter:
                numbers.append(
                    -((outcome.now_us - meter.reset_us(outcome.states[index], outcome.now_us)) // SECOND_US)
                )
        if shown:
            limit = template % tuple(numbers)
            if headers:
                limit, policy = f"{headers[0][1]}, {limit}", f"{headers[1][1]}, {policy}"
            headers = [("ratelimit", limit), ("ratelimit-policy", policy)]
    return headers + _x_ratelimit(decisions) if with_x_ratelimit else headers


def _word(plan: Plan) -> Wording:
    policies, templates, shown = [], [], []
    for index, item in enumerate(plan.items):
        if _is_shown(item):
            policies.append(_policy(item))
            templates.append(f'"{item.rule.name}";r=%d;t=%d' if item.meter else f'"{item.rule.name}";r=%d')
            shown.append((index, item.amount, item.meter))
    plan.wording = wording = ", ".join(policies), ", ".join(templates), shown
    return wording


def _is_shown(item: Item) -> bool:
    """Clients pace themselves by these, so leave out what is not in force on their next call."""
    return not item.rule.shadow and item.rule.name != NEW_KEYS


def _policy(item: Item) -> str:
    quota = f'"{item.rule.name}";q={min(item.ceiling, _LARGEST)}'
    if not item.meter:
        return f'{quota};qu="concurrent-requests"'
    window_us = item.meter.period.length_us
    if isinstance(item.meter, TokenBucket) and item.meter.refill:
        window_us = window_us * item.ceiling // item.meter.refill  # the time to earn a whole burst
    return f"{quota};w={min(max(1, whole_seconds(window_us)), _LARGEST)}"


def _x_ratelimit(decisions: Sequence[Decision]) -> Headers:
    """This dialect has room for one limit, so it gets the one with least left. The reset is epoch seconds."""
    readings = [
        (decision.remaining[item.rule.name], -item.meter.reset_us(state, decision.outcome.now_us), item.ceiling)
        for decision in decisions
        for item, state in zip(decision.plan.items, decision.outcome.states, strict=False)
        if item.meter and _is_shown(item)
    ]
    if not readings:
        return []
    remaining, minus_reset_us, ceiling = min(readings)
    return list(zip(NAMES[2:], map(str, (ceiling, remaining, -(minus_reset_us // SECOND_US))), strict=True))
