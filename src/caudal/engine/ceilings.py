"""From a rule and a caller's terms to the ceiling in force, and the meter that counts against it."""

from __future__ import annotations

from collections.abc import Sequence

from caudal.engine.keys import slots_prefix
from caudal.engine.meters import FixedWindow, Meter, SlidingWindow, TokenBucket
from caudal.engine.terms import Terms, allowances
from caudal.policy import Policy
from caudal.policy.model import IP, NEW_KEYS, SEEN, ApiKeyIdentity, RateLimit, Rule
from caudal.policy.units import DAY_US, MAX_AMOUNT, parse_rate


def ceiling_of(rule: Rule, terms: Sequence[Terms], policy: Policy) -> tuple[int, str]:
    """The ceiling in force, and where it comes from: a grant beats a plan, which beats the default."""
    for allowance, source in allowances(rule.name, terms, policy.plans):
        if allowance.ceiling is not None:
            return allowance.ceiling, source
    return rule.ceiling, "default"


def meter_for(limit: RateLimit, ceiling: int) -> Meter:
    period = limit.rate.period
    shadow, durable = limit.shadow, period.length_us >= DAY_US
    if limit.algorithm == "fixed-window":
        penalize = limit.penalize_retries
        return FixedWindow(ceiling=ceiling, period=period, penalize=penalize, shadow=shadow, durable=durable)
    if limit.algorithm == "sliding-window":
        return SlidingWindow(ceiling=ceiling, period=period, shadow=shadow, durable=durable)
    # A burst grows and shrinks with the rate.
    burst = min(-(-limit.burst * ceiling // limit.ceiling), MAX_AMOUNT) if limit.burst else ceiling
    return TokenBucket(ceiling=burst, refill=ceiling, period=period, shadow=shadow, durable=durable)


def api_key_limits(policy: Policy) -> list[RateLimit]:
    """Caudal's own limits on invented API keys: what is new counts against the address, and is then noted."""
    dimensions = [name for name, how in policy.identities.items() if isinstance(how, ApiKeyIdentity)]
    if not dimensions:
        return []
    new, noted = policy.new_keys_rate, parse_rate(f"{MAX_AMOUNT}/hour")
    return [
        RateLimit(name=NEW_KEYS, ceiling=new.amount, rate=new, per=(IP,), refusal=policy.refusal),
        *(
            RateLimit(
                name=SEEN + name,
                ceiling=noted.amount,
                rate=noted,
                per=(name,),
                algorithm="sliding-window",
                shadow=True,
            )
            for name in dimensions
        ),
    ]


def key_prefix(rule: Rule) -> bytes:
    """It holds the algorithm and period, which give a state its meaning, and never the amount."""
    if isinstance(rule, RateLimit):
        return f"{rule.name}/{rule.algorithm[0]}{rule.rate.period}".encode()
    return slots_prefix(rule.name)
