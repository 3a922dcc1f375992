"""What metrics add to a decision, and what the heavy-caller list does to others: `python -m bench.metrics`.

The list runs in a thread, as on the admin port. Decisions are timed in another process, and on the event loop
of the process that lists. Each is timed for as long again with no list running, which shows the machine's noise.
"""

import argparse
import asyncio
import multiprocessing
import time
from array import array
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from caudal import Limiter, Policy, metrics
from caudal.limiter.survey import heavy_callers

POLICY = """
[limits.standard]
rate = "1000000000000/hour"
per = "client"

[limits.evidence]
rate = "1000000000000/hour"
per = "client"

[limits.closed]
rate = "1/hour"
per = "client"
"""
CALLS = {"one limit": ("standard",), "two limits": ("standard", "evidence"), "a refusal": ("closed",)}
ROUNDS, DECISIONS_A_ROUND = 60, 3000
NOW = 1_800_000_000


def open_limiter(store: Path) -> Limiter:
    """On a clock that stands still, so that no window ends half-way."""
    return Limiter(Policy.parse(POLICY), store=store, clock=lambda: NOW)


def cpu_us_each(limiter: Limiter, names: tuple[str, ...]) -> float:
    """The whole process's CPU time, so the thread that publishes counts too."""
    started = time.process_time()
    for _ in range(DECISIONS_A_ROUND):
        limiter.admit(*names, client="acme")
    return (time.process_time() - started) / DECISIONS_A_ROUND * 1e6


def report_overhead(store: Path) -> None:
    print(f"{'CPU for a decision':<24}{'plain':>10}{'metrics add':>14}")
    with open_limiter(store) as plain, open_limiter(store) as counted:
        metrics.enable(counted)
        for label, names in CALLS.items():
            rounds = [(cpu_us_each(plain, names), cpu_us_each(counted, names)) for _ in range(ROUNDS)]
            added_us = median(with_metrics - without for without, with_metrics in rounds)
            print(f"{label:<24}{median(without for without, _ in rounds):>7.2f} µs{added_us:>11.2f} µs")


async def time_decisions(limiter: Limiter, going_on: Callable[[], bool]) -> str:
    """Each time runs from the end of the decision before, so it includes any wait for the GIL or the loop."""
    times_s, last = array("d"), time.perf_counter()
    while going_on():
        await limiter.admit_async("evidence", client="acme")
        await asyncio.sleep(0)
        times_s.append((now := time.perf_counter()) - last)
        last = now
    ordered = sorted(times_s)
    return f"{len(ordered):>12,}{ordered[int(len(ordered) * 0.999)] * 1e3:>9.2f} ms{ordered[-1] * 1e3:>9.2f} ms"


def decide_while_present(store: Path, flag: Path) -> str:
    with open_limiter(store) as limiter:
        flag.touch()
        return asyncio.run(time_decisions(limiter, flag.exists))


def in_another_process(store: Path, work: Callable[[], object]) -> tuple[float, str]:
    flag = store / "deciding"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        timings = pool.submit(decide_while_present, store, flag)
        while not (flag.exists() or timings.done()):
            time.sleep(0.01)
        try:
            took_s = timed(work)
        finally:
            flag.unlink(missing_ok=True)
        return took_s, timings.result()


def on_this_event_loop(store: Path, work: Callable[[], object]) -> tuple[float, str]:
    async def beside() -> tuple[float, str]:
        working = asyncio.create_task(asyncio.to_thread(timed, work))
        timings = await time_decisions(limiter, lambda: not working.done())
        return working.result(), timings

    with open_limiter(store) as limiter:
        return asyncio.run(beside())


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def report_stalls(store: Path, keys: int) -> None:
    with open_limiter(store) as limiter:
        for number in range(keys):
            limiter.admit("standard", client=f"client-{number}", cost=1 + number * 7919 % 600)
        print(
            f"\nThe list of heavy callers over {keys:,} keys: {timed(lambda: heavy_callers(limiter)):.1f} s alone"
        )
        print(f"{'Decisions':<42}{'for':>8}{'made':>12}{'99.9%':>12}{'slowest':>12}")
        for place in (in_another_process, on_this_event_loop):
            label = place.__name__.replace("_", " ")
            took_s, timings = place(store, lambda: heavy_callers(limiter))
            print(f"{label + ', during the list':<42}{took_s:>6.1f} s{timings}")
            took_s, timings = place(store, partial(time.sleep, took_s))
            print(f"{label + ', with no list':<42}{took_s:>6.1f} s{timings}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000)
    keys = parser.parse_args().keys
    with TemporaryDirectory() as folder:
        report_overhead(Path(folder))
        report_stalls(Path(folder), keys)


if __name__ == "__main__":
    main()
