"""`RateLimit` and `RateLimit-Policy` (draft-ietf-httpapi-ratelimit-headers-10), and `X-RateLimit-*`."""

from __future__ import annotations

from collections.abc import Sequence

from caudal.engine.decision import Decision
from caudal.engine.meters import TokenBucket
from caudal.engine.planner import Item
from caudal.policy.units import SECOND_US, whole_seconds

Headers = list[tuple[str, str]]

NAMES = ("ratelimit", "ratelimit-policy", "x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset")


def limit_headers(decisions: Sequence[Decision], with_x_ratelimit: bool) -> Headers:
    """Shadow limits are left out, or clients would pace themselves by a limit that is not in force."""
    policies, limits = [], []
    for decision in decisions:
        remaining, reset_after = decision.remaining, decision.reset_after
        for item in decision.plan.items:
            if not item.rule.shadow:
                name = item.rule.name
                policies.append(_policy(item))
                reset = f";t={reset_after[name]}" if item.meter else ""
                limits.append(f'"{name}";r={min(remaining[name], _LARGEST)}{reset}')
    if not limits:
        return []
    headers = [("ratelimit", ", ".join(limits)), ("ratelimit-policy", ", ".join(policies))]
    return headers + _x_ratelimit(decisions) if with_x_ratelimit else headers


_LARGEST = 10**15 - 1  # that a structured field can hold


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
        if item.meter and not item.rule.shadow
    ]
    if not readings:
        return []
    remaining, minus_reset_us, ceiling = min(readings)
    return list(zip(NAMES[2:], map(str, (ceiling, remaining, -(minus_reset_us // SECOND_US))), strict=True))
