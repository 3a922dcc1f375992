"""One job for Caudal and its peers: charge a fixed window, and read whether it is allowed and what is left."""

from collections.abc import Callable
from pathlib import Path

import limits
import throttled

from caudal import Limit, Limiter, Policy

PLENTY = 10**9
Call = Callable[[str], object]


def limiter_on(
    store: str | Path, ceiling: int = PLENTY, count: int = 2, algorithm: str = "fixed-window"
) -> Limiter:
    limit = Limit(rate=f"{ceiling}/hour", per="client", algorithm=algorithm)
    names = ["standard", "evidence", *(f"limit-{number}" for number in range(count - 2))]
    policy = Policy(
        namespace=f"{algorithm}-{ceiling}-{count}", store_timeout="30s", limits=dict.fromkeys(names, limit)
    )
    return Limiter(policy, store=store)


def with_caudal(limiter: Limiter, names: tuple[str, ...] = ("standard",)) -> Call:
    def call(client: str) -> object:
        decision = limiter.admit(*names, client=client)
        return decision.remaining if decision.allowed else decision.retry_after

    return call


def with_throttled(
    url: str | None, ceiling: int = PLENTY, names: tuple[str, ...] = ("standard",), algorithm: str = "fixed-window"
) -> Call:
    """With no URL it counts in this process alone, so four workers would admit four times the limit."""
    store = throttled.RedisStore(server=url) if url else throttled.MemoryStore(options={"MAX_SIZE": 10**7})
    using, quota = algorithm.replace("-", "_"), throttled.per_hour(ceiling)
    throttles = [
        throttled.Throttled(using=using, quota=quota, store=store, key_prefix=f"{name}{ceiling}") for name in names
    ]

    def call(client: str) -> object:
        for throttle in throttles:
            result = throttle.limit(client)
            answer = result.state.retry_after if result.limited else result.state.remaining
        return answer

    return call


def with_limits(url: str, ceiling: int = PLENTY, names: tuple[str, ...] = ("standard",)) -> Call:
    """It only says yes or no: what is left would take a second trip."""
    item = limits.RateLimitItemPerHour(ceiling)
    windows = limits.strategies.FixedWindowRateLimiter(limits.storage.storage_from_string(url))
    return lambda client: [windows.hit(item, name, client) for name in names]
