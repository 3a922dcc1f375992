"""`admit` on both stores, beside throttled-py and `limits`: `python -m bench.library`."""

import asyncio
import random
import tempfile
from collections.abc import Iterator
from itertools import cycle
from time import perf_counter_ns

import throttled.asyncio

from bench.sides import PLENTY, limiter_on, with_caudal, with_limits, with_throttled
from bench.turns import ROUNDS, Timing, percentile_us, print_table, take_turns
from tests.support.redis_servers import RedisServer

ONE, TWO = ("standard",), ("standard", "evidence")
SCENARIOS = {
    "One hot key": {},
    "10,000 callers": {"callers": 10_000},
    "A million callers": {"callers": 1_000_000},
    "Two limits": {"names": TWO},
    "Two limits of 500": {"names": TWO, "count": 500},
    "Nearly all refused": {"ceiling": 5},
    "Sliding window": {"algorithm": "sliding-window"},
    "Token bucket": {"algorithm": "token-bucket"},
}
HEADS = ["Caudal, embedded", "throttled-py, one process", "Caudal, Redis", "throttled-py, Redis", "limits, Redis"]


def scenario(url, callers=1, names=ONE, count=2, ceiling=PLENTY, algorithm="fixed-window") -> list[object]:
    clients = [f"client-{number}" for number in range(callers)]
    with (
        tempfile.TemporaryDirectory() as folder,
        limiter_on(folder, ceiling, count, algorithm) as embedded,
        limiter_on(url, ceiling, count, algorithm) as shared,
    ):
        calls = [
            with_caudal(embedded, names),
            with_throttled(None, ceiling, names, algorithm),
            with_caudal(shared, names),
            with_throttled(url, ceiling, names, algorithm),
            with_limits(url, ceiling, names),
        ]
        # Every caller has been seen before. On Redis, where that would take minutes, the first 20,000.
        for call, seen in zip(calls, [callers, callers, 20_000, 20_000, 20_000], strict=True):
            for client in clients[:seen]:
                call(client)
        random.Random(1).shuffle(clients)
        timings = take_turns(dict(zip(HEADS, calls, strict=True)), lambda: cycle(clients))
    ours, local, _, *remote = (timing.mean_us for timing in timings.values())
    return [*timings.values(), f"{local / ours:.2f}", f"{min(remote) / ours:.1f}"]


async def awaited() -> Iterator[Timing]:
    throttle = throttled.asyncio.Throttled(using="fixed_window", quota=throttled.per_hour(PLENTY))
    with tempfile.TemporaryDirectory() as folder, limiter_on(folder) as limiter:

        async def ours() -> object:
            return (await limiter.admit_async("standard", client="acme")).remaining

        async def theirs() -> object:
            return (await throttle.limit("acme")).state.remaining

        times_ns = {ours: [], theirs: []}
        for _ in range(ROUNDS):
            for call, times in times_ns.items():
                for _ in range(3000):
                    start_ns = perf_counter_ns()
                    await call()
                    times.append(perf_counter_ns() - start_ns)
    return [Timing(sum(times) / len(times) / 1000, percentile_us(times, 99)) for times in times_ns.values()]


def main() -> None:
    with RedisServer() as server:
        print_table(
            "`admit`, in µs a call (99th percentile). The last two columns are embedded's speed-up.",
            ["", *HEADS, "Against one process", "Against Redis peers"],
            ([title, *scenario(server.url, **options)] for title, options in SCENARIOS.items()),
        )
    print_table("`admit_async`, one hot key, in µs a call (99th percentile).", HEADS[:2], [asyncio.run(awaited())])


if __name__ == "__main__":
    main()
