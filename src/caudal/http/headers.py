"""`RateLimit` and `RateLimit-Policy` (draft-ietf-httpapi-ratelimit-headers-10), and `X-RateLimit-*`."""

from __future__ import annotations

from collections.abc import Sequence

from caudal.engine.decision import Decision
from caudal.engine.meters import Meter, TokenBucket
from caudal.engine.outline import Item, Outline
from caudal.policy.model import NEW_KEYS
from caudal.policy.units import whole_seconds

Headers = list[tuple[str, str]]

NAMES = ("ratelimit", "ratelimit-policy", "x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset")


_LARGEST = 10**15 - 1  # that a structured field can hold

# An outline's `RateLimit-Policy`, and for each limit in its `RateLimit`: its index, its start and its meter.
Wording = tuple[str, list[tuple[int, str, Meter | None]]]


def limit_headers(decisions: Sequence[Decision], with_x_ratelimit: bool) -> Headers:
    limits = policies = ""
    for decision in decisions:
        plan, outcome = decision.plan, decision.outcome
        policy, shown = plan.outline.wording or _word(plan.outline)
        if shown:
            policies = f"{policies}, {policy}" if policies else policy
        for index, start, meter in shown:
            left = outcome.rooms[index] - plan.amounts[index] if decision.allowed else outcome.rooms[index]
            if not 0 <= left <= _LARGEST:
                left = _LARGEST * (left > 0)
            if limits:
                limits += ", "
            if meter:
                reset_us = meter.reset_us(outcome.states[index], outcome.now_us)
                limits += f"{start}{left};t={whole_seconds(reset_us - outcome.now_us)}"
            else:
                limits += f"{start}{left}"
    headers = [("ratelimit", limits), ("ratelimit-policy", policies)] if limits else []
    return headers + _x_ratelimit(decisions) if with_x_ratelimit else headers


def _word(outline: Outline) -> Wording:
    shown = {index: item for index, item in enumerate(outline.items) if _is_shown(item)}
    outline.wording = wording = (
        ", ".join(map(_policy, shown.values())),
        [(index, f'"{item.rule.name}";r=', item.meter) for index, item in shown.items()],
    )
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
        for item, state in zip(decision.plan.outline.items, decision.outcome.states, strict=False)
        if item.meter and _is_shown(item)
    ]
    if not readings:
        return []
    remaining, minus_reset_us, ceiling = min(readings)
    return list(zip(NAMES[2:], map(str, (ceiling, remaining, whole_seconds(-minus_reset_us))), strict=True))
