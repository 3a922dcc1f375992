"""Timing several sides in short turns, so that whatever else the machine is doing falls on all of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from statistics import median
from time import perf_counter_ns
from typing import Any, NamedTuple

ROUNDS = 15
ROUND_NS = 20_000_000


class Timing(NamedTuple):
    mean_us: float  # of a call, in the median round
    p99_us: float

    def __str__(self) -> str:
        return f"{self.mean_us:.1f} ({self.p99_us:.0f})"


def take_turns(
    sides: dict[str, Callable[[Any], object]], inputs: Callable[[], Iterator[Any]]
) -> dict[str, Timing]:
    """Each side gets its own run of the same inputs. Single calls are timed apart, as that adds to them."""
    streams = {name: inputs() for name in sides}
    sizes = {
        name: max(50, int(ROUND_NS / _mean_ns(call, list(islice(streams[name], 200)))))
        for name, call in sides.items()
    }
    means: dict[str, list[float]] = {name: [] for name in sides}
    singles: dict[str, list[int]] = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, call in sides.items():
            means[name].append(_mean_ns(call, list(islice(streams[name], sizes[name]))))
            singles[name] += time_each(call, islice(streams[name], sizes[name] // 2))
    return {name: Timing(median(means[name]) / 1000, percentile_us(singles[name], 99)) for name in sides}


def time_each(call: Callable[[Any], object], inputs: Iterable[Any]) -> list[int]:
    times_ns = []
    for argument in inputs:
        start_ns = perf_counter_ns()
        call(argument)
        times_ns.append(perf_counter_ns() - start_ns)
    return times_ns


def percentile_us(times_ns: Sequence[int], rank: float) -> float:
    return sorted(times_ns)[min(len(times_ns) - 1, int(len(times_ns) * rank / 100))] / 1000


def print_table(title: str, heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(heads)} |\n|{'---|' * len(heads)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def _mean_ns(call: Callable[[Any], object], arguments: list[Any]) -> float:
    start_ns = perf_counter_ns()
    for argument in arguments:
        call(argument)
    return (perf_counter_ns() - start_ns) / len(arguments)
