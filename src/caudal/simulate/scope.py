"""Which of a policy's limits a log can judge, and why not the others."""

from __future__ import annotations

from collections.abc import Collection

from caudal.engine.ceilings import api_key_limits
from caudal.policy import Policy
from caudal.policy.model import IP, NEW_KEYS, JobKind, RateLimit, RequestLimit, Rule


def not_judged(policy: Policy, named: Collection[str]) -> dict[str, str]:
    """`named` are the dimensions that the log gives."""
    reasons = {name: reason for name, rule in policy.rules.items() if (reason := _why_not(rule, policy, named))}
    if api_key_limits(policy):
        reasons[NEW_KEYS] = "A log does not show which API keys the store had seen."
    for trigger in ("connections", "connection_rate"):
        if getattr(policy.guard, trigger, None):
            reasons[f"guard.{trigger}"] = "A log shows requests, not connections."
    return reasons


def guard_limits(policy: Policy) -> list[RateLimit]:
    """The guard's rates, as the sliding windows for each address that they are."""
    return [
        RateLimit(name=f"guard.{trigger}", ceiling=rate.amount, rate=rate, per=(IP,), algorithm="sliding-window")
        for trigger in ("request_rate", "error_rate")
        if (rate := getattr(policy.guard, trigger, None))
    ]


def told_by_caller(limit: RequestLimit, policy: Policy) -> list[str]:
    """The dimensions that neither the address nor the path gives. A path never stands in for an identity."""
    beyond = limit.beyond_the_path({IP})
    return [name for name in limit.per if name in beyond or (limit.match and name in policy.identities)]


def _why_not(rule: Rule, policy: Policy, named: Collection[str]) -> str | None:
    if isinstance(rule, JobKind):
        return "A log does not show when jobs start and end."
    if not isinstance(rule, RateLimit):
        return "It caps work in flight, and only rates are replayed."
    if not rule.match:
        return "It has no match, so the application charges it by name."
    for dimension in (name for name in told_by_caller(rule, policy) if name not in named):
        return (
            f"The start of the log names no {dimension}. Give its field with --field {dimension}=NAME, "
            f"or let each address stand for one with --field {dimension}=ip."
        )
    return None
