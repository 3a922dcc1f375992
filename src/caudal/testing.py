"""Test your own limits without sleeping.

clock = ManualClock()
limiter = Limiter("caudal.toml", store="memory://", clock=clock)
refusal = exhaust(limiter, "standard", client="acme")
clock.advance(refusal.retry_after)
"""

from __future__ import annotations

from caudal.engine.decision import Decision
from caudal.engine.subjects import Value
from caudal.errors import CallError
from caudal.limiter import Limiter
from caudal.limiter.clock import ManualClock

__all__ = ["ManualClock", "exhaust"]


def exhaust(limiter: Limiter, limit: str, /, **subject: Value) -> Decision:
    """Use up all that the caller has left of a rate limit, and return the refusal that follows."""
    left = limiter.peek(limit, cost=0, **subject).remaining[limit]
    limiter.admit(limit, cost=left, **subject)
    refusal = limiter.peek(limit, cost=None, **subject)
    if refusal:
        raise CallError(f'"{limit}" cannot be exhausted: it is a shadow limit, or free, or the caller is exempt.')
    return refusal
