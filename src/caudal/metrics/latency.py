"""Samples the store's latency on real decisions, at no cost to those that are not sampled."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, cast

from caudal.engine.steps import Batch, Outcome
from caudal.limiter.admission import Admission
from caudal.stores import Store

# Upper bounds in seconds, from the embedded store on a good day to a Redis that times out.
BUCKETS = (
    *("1e-05", "2.5e-05", "5e-05", "0.0001", "0.00025", "0.0005", "0.001", "0.0025", "0.005"),
    *("0.01", "0.025", "0.05", "0.1", "0.25", "0.5", "1.0", "+Inf"),
)


def bucket_of(took_ns: int) -> str:
    return next(bound for bound in BUCKETS if took_ns / 1e9 <= float(bound))


def time_next_trip(admission: Admission, report: Callable[[int], None]) -> None:
    store = admission.store
    if not isinstance(store, _Stopwatch):
        admission.store = cast(Store, _Stopwatch(admission, store, report))


class _Stopwatch:
    """Stands in for the store for one trip, and puts it back."""

    def __init__(self, admission: Admission, store: Store, report: Callable[[int], None]) -> None:
        self._admission, self._store, self._report = admission, store, report

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def apply(self, batch: Batch) -> Outcome:
        started_ns = self._start()
        return self._stop(started_ns, self._store.apply(batch))

    async def apply_async(self, batch: Batch) -> Outcome:
        started_ns = self._start()
        return self._stop(started_ns, await self._store.apply_async(batch))

    def _start(self) -> int:
        self._admission.store = self._store
        return time.perf_counter_ns()

    def _stop(self, started_ns: int, outcome: Outcome) -> Outcome:
        if not outcome.degraded:  # that would time the stand-in for the store
            self._report(time.perf_counter_ns() - started_ns)
        return outcome
