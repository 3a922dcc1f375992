"""Decisions a second on one loopback Redis, beside `limits` and throttled-py: `python -m bench.redis_store`.

Every side counts fixed windows for 64 clients, none is refused, and each gets what the headers need where the
table says so. The sides take turns in short rounds, so that other load on the machine falls on all of them.
"""

import asyncio
import itertools
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median
from time import perf_counter

import limits
import limits.aio.strategies
import redis
import throttled
import throttled.asyncio
import uvloop

from caudal import Limiter
from tests.support.redis_servers import RedisServer

ROUNDS = 7
ROUND_S = 0.12
QUOTA = 1_000_000_000
CLIENTS = [f"client-{number}" for number in range(64)]
ONE, TWO = ("standard",), ("standard", "evidence")
PEERS = ("limits", "throttled-py")
POLICY = 'store_timeout = "5s"\n' + "".join(
    f'[limits.{name}]\nrate = "{QUOTA}/minute"\nper = "client"\n' for name in TWO
)

Names = tuple[str, ...]
Call = Callable[[str], object]
AsyncCall = Callable[[str], Awaitable[object]]


def sync_sides(url: str, limiter: Limiter, names: Names) -> dict[str, Call]:
    item = limits.RateLimitItemPerMinute(QUOTA)
    windows = limits.strategies.FixedWindowRateLimiter(limits.storage.storage_from_string(url))
    throttle = throttled.Throttled(
        using="fixed_window", quota=throttled.per_min(QUOTA), store=throttled.RedisStore(server=url)
    )
    script = redis.Redis.from_url(url).register_script("return 1")

    def with_caudal(client: str) -> object:
        decision = limiter.admit(*names, client=client)
        assert decision
        assert not decision.degraded
        return decision.remaining, decision.reset_after

    def with_limits(client: str) -> None:
        for name in names:
            assert windows.hit(item, name, client)
            windows.get_window_stats(item, name, client)

    def with_throttled(client: str) -> None:
        for name in names:
            result = throttle.limit(f"{name}:{client}")
            assert not result.limited
            assert result.state.remaining

    return {
        "caudal": with_caudal,
        "limits": with_limits,
        "throttled-py": with_throttled,
        "bare script": lambda client: script(keys=[client]),
    }


def async_sides(url: str, limiter: Limiter, names: Names) -> dict[str, AsyncCall]:
    item = limits.RateLimitItemPerMinute(QUOTA)
    storage = limits.storage.storage_from_string(f"async+{url}", implementation="redispy")
    windows = limits.aio.strategies.FixedWindowRateLimiter(storage)
    throttle = throttled.asyncio.Throttled(
        using="fixed_window", quota=throttled.per_min(QUOTA), store=throttled.asyncio.RedisStore(server=url)
    )

    async def with_caudal(client: str) -> None:
        decision = await limiter.admit_async(*names, client=client)
        assert decision
        assert not decision.degraded

    async def with_limits(client: str) -> None:
        for name in names:
            assert await windows.hit(item, name, client)

    async def with_throttled(client: str) -> None:
        for name in names:
            assert not (await throttle.limit(f"{name}:{client}")).limited

    return {"caudal": with_caudal, "limits": with_limits, "throttled-py": with_throttled}


async def sync_rate(call: Call) -> float:
    start, calls = perf_counter(), 0
    for client in itertools.cycle(CLIENTS):
        call(client)
        calls += 1
        if perf_counter() - start > ROUND_S:
            break
    return calls / (perf_counter() - start)


async def async_rate(call: AsyncCall, clients: list[str]) -> float:
    async def caller(client: str) -> int:
        calls = 0
        while perf_counter() - start < ROUND_S:
            await call(client)
            calls += 1
        return calls

    start = perf_counter()
    return sum(await asyncio.gather(*map(caller, clients))) / (perf_counter() - start)


async def compare(title: str, sides: dict, rate: Callable[..., Awaitable[float]], *arguments: object) -> None:
    rounds = [{name: await rate(call, *arguments) for name, call in sides.items()} for _ in range(1 + ROUNDS)]
    rates = {name: median(each[name] for each in rounds[1:]) for name in sides}  # the first warms up
    print(f"\n{title}")
    for name, per_second in rates.items():
        print(f"  {name:<14}{per_second:>10,.0f} a second")
    print(f"  caudal is {rates['caudal'] / max(rates[name] for name in PEERS):.2f} times the fastest peer")
    if "bare script" in rates:
        print(f"  and takes {rates['bare script'] / rates['caudal']:.2f} times as long as a bare script call")


async def compare_all(url: str, limiter: Limiter) -> None:
    await compare("64 async callers, one limit", async_sides(url, limiter, ONE), async_rate, CLIENTS)
    await compare("64 async callers, two limits", async_sides(url, limiter, TWO), async_rate, CLIENTS)
    await compare("One async caller, one limit", async_sides(url, limiter, ONE), async_rate, CLIENTS[:1])
    await compare(
        "One sync caller, two limits, with what the headers need", sync_sides(url, limiter, TWO), sync_rate
    )


def main() -> None:
    with RedisServer() as server, tempfile.TemporaryDirectory() as folder:
        policy = Path(folder, "caudal.toml")
        policy.write_text(POLICY)
        with Limiter(policy, store=server.url) as limiter:
            uvloop.run(compare_all(server.url, limiter))


if __name__ == "__main__":
    main()
