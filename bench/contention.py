"""Processes, threads and a CPU-bound neighbour, all on one hot key: `python -m bench.contention`."""

import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat, takewhile

from bench.sides import Call, limiter_on, with_caudal, with_throttled
from bench.turns import percentile_us, print_table, time_each
from tests.support.redis_servers import RedisServer

SECONDS = 1.5
HEADS = ["Caudal, embedded", "Caudal, Redis", "throttled-py, Redis"]


def side(name: str, folder: str, url: str) -> Call:
    return (
        with_throttled(url) if name == HEADS[2] else with_caudal(limiter_on(folder if name == HEADS[0] else url))
    )


def work(name, folder, url, start_at, threads=1, pause_s=0.0, busy=False) -> list[int]:
    """One worker's time for each call. A `busy` worker also has a thread that never lets go of the CPU."""
    call = side(name, folder, url)
    call("acme")

    def running(_=None) -> bool:
        return time.time() < start_at + SECONDS

    def paced():
        while running():
            yield "acme"
            time.sleep(pause_s)

    def compute() -> None:
        while running():
            sum(number * number for number in range(1000))

    time.sleep(max(0, start_at - time.time()))
    if busy:
        threading.Thread(target=compute).start()
    with ThreadPoolExecutor(threads) as pool:
        inputs = [paced() if pause_s else takewhile(running, repeat("acme")) for _ in range(threads)]
        return list(chain.from_iterable(pool.map(time_each, repeat(call), inputs)))


def run(pool, name: str, url: str, workers: list[dict]) -> list[list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        start_at = time.time() + 1
        results = [pool.apply_async(work, (name, folder, url, start_at), options) for options in workers]
        return [result.get() for result in results]


def main() -> None:
    with RedisServer() as server, multiprocessing.get_context("spawn").Pool(4) as pool:
        pool.map(time.sleep, [2] * 4)  # until all four have started

        def throughput(name: str, workers: list[dict]) -> str:
            times_ns = list(chain.from_iterable(run(pool, name, server.url, workers)))
            return f"{len(times_ns) / SECONDS:,.0f} ({percentile_us(times_ns, 99):.0f})"

        def beside_busy(name: str) -> list[str]:
            workers = [{"pause_s": 0.001}, {"pause_s": 0.001, "busy": True}]
            return [f"{percentile_us(times_ns, 99):.0f}" for times_ns in run(pool, name, server.url, workers)]

        shapes = {
            "1 process": [{}],
            "2 processes": [{}] * 2,
            "4 processes": [{}] * 4,
            "8 threads": [{"threads": 8}],
        }
        print_table(
            "Decisions a second on one key, in all (99th percentile in µs).",
            ["", *HEADS],
            ([title, *(throughput(name, workers) for name in HEADS)] for title, workers in shapes.items()),
        )
        print_table(
            "Two workers decide every millisecond, and one has a CPU-bound thread too. 99th percentile in µs.",
            ["", "The other worker", "The busy worker"],
            ([name, *beside_busy(name)] for name in HEADS),
        )


if __name__ == "__main__":
    main()
