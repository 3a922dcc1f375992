"""Decisions a second on one loopback Redis, beside `limits` and throttled-py: `python -m bench.redis_store`.

Every side counts fixed windows for 64 clients, and none is refused. The sides take turns in short rounds, so that
other load on the machine falls on all of them.
"""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import cycle
from statistics import median
from time import perf_counter

import limits
import limits.aio.strategies
import redis
import throttled.asyncio
import uvloop

from bench.sides import PLENTY, limiter_on, with_caudal, with_limits, with_throttled
from bench.turns import ROUNDS, print_table, take_turns
from caudal import Limiter
from tests.support.redis_servers import RedisServer

ROUND_S = 0.06
CLIENTS = [f"client-{number}" for number in range(64)]
ONE, TWO = ("standard",), ("standard", "evidence")

AsyncCall = Callable[[str], Awaitable[None]]


def async_sides(url: str, limiter: Limiter, names: tuple[str, ...]) -> list[AsyncCall]:
    item = limits.RateLimitItemPerHour(PLENTY)
    storage = limits.storage.storage_from_string(f"async+{url}", implementation="redispy")
    windows = limits.aio.strategies.FixedWindowRateLimiter(storage)
    throttle = throttled.asyncio.Throttled(
        using="fixed_window", quota=throttled.per_hour(PLENTY), store=throttled.asyncio.RedisStore(server=url)
    )

    async def by_caudal(client: str) -> None:
        decision = await limiter.admit_async(*names, client=client)
        assert decision
        assert not decision.degraded

    async def by_throttled(client: str) -> None:
        for name in names:
            assert not (await throttle.limit(f"{name}:{client}")).limited

    async def by_limits(client: str) -> None:
        for name in names:
            assert await windows.hit(item, name, client)

    return [by_caudal, by_throttled, by_limits]


async def async_rate(call: AsyncCall, clients: list[str]) -> float:
    async def caller(client: str) -> int:
        calls = 0
        while perf_counter() - start < ROUND_S:
            await call(client)
            calls += 1
        return calls

    start = perf_counter()
    return sum(await asyncio.gather(*map(caller, clients))) / (perf_counter() - start)


async def async_rates(url: str, limiter: Limiter, names: tuple[str, ...], clients: list[str]) -> list[float]:
    sides = async_sides(url, limiter, names)
    rounds = [[await async_rate(call, clients) for call in sides] for _ in range(1 + ROUNDS)]
    return [median(rates) for rates in zip(*rounds[1:], strict=True)]  # the first warms up


def sync_rates(url: str, limiter: Limiter) -> list[float]:
    script = redis.Redis.from_url(url).register_script("return 1")
    sides = {
        "caudal": with_caudal(limiter, TWO),
        "throttled-py": with_throttled(url, names=TWO),
        "limits": with_limits(url, names=TWO),
        "bare script": lambda client: script(keys=[client]),
    }
    timings = take_turns(sides, lambda: cycle(CLIENTS))
    assert not limiter.store.degraded
    return [1e6 / timing.mean_us for timing in timings.values()]


def main() -> None:
    with RedisServer() as server, limiter_on(server.url) as limiter:
        rows = {
            "64 async callers, one limit": uvloop.run(async_rates(server.url, limiter, ONE, CLIENTS)),
            "64 async callers, two limits": uvloop.run(async_rates(server.url, limiter, TWO, CLIENTS)),
            "One async caller, one limit": uvloop.run(async_rates(server.url, limiter, ONE, CLIENTS[:1])),
        }
        *rates, bare_script = sync_rates(server.url, limiter)
    rows["One sync caller, two limits"] = rates
    print_table(
        "Decisions a second in one process, over 64 clients.",
        ["", "Caudal", "throttled-py", "limits", "Times the faster peer"],
        (
            [title, *(f"{rate:,.0f}" for rate in row), f"{row[0] / max(row[1:]):.2f}"]
            for title, row in rows.items()
        ),
    )
    print(f"\nThe last takes {bare_script / rates[0]:.2f} times as long as redis-py running an empty script.")


if __name__ == "__main__":
    main()
