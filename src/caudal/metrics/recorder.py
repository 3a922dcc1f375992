"""Counts one process's decisions in plain memory, and adds them to the host's ledger a few times a second."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import Counter, defaultdict
from functools import cache, partial
from multiprocessing.util import Finalize
from weakref import WeakKeyDictionary

from caudal.engine.decision import Decision
from caudal.errors import CaudalError
from caudal.limiter import Limiter
from caudal.metrics.latency import bucket_of, time_next_trip
from caudal.metrics.ledger import DEGRADED, LATENCY, LATENCY_SUM_NS, TRIPS, Ledger, Series
from caudal.policy.model import SEEN

logger = logging.getLogger("caudal")

PUBLISH_EVERY_S = 0.25


class Recorder:
    """Counting takes no lock: under the GIL, no thread is interrupted within `counts[name] += 1`.

    Its thread runs only while there is something to publish.
    """

    def __init__(self, limiter: Limiter) -> None:
        self.ledger = Ledger(limiter.host_store)
        self._admission = limiter.admission
        self._clock = limiter.clock
        self._closed = False
        self._start_afresh()
        limiter.watch(self._count_decision)
        limiter.admission.trip_watchers += (self._count_trip,)
        limiter.closers.append(self._close)
        time_next_trip(self._admission, self._count_latency)

    def _start_afresh(self) -> None:
        self._counts = defaultdict[str, defaultdict[str, int]](partial(defaultdict, int))
        self._allowed = self._counts["allowed"]
        self._published = Counter[Series]()
        self._publishing = threading.Lock()
        self._idle = True

    @staticmethod
    def of(limiter: Limiter) -> Recorder:
        with _enabling:
            if limiter not in _recorders:
                _recorders[limiter] = Recorder(limiter)
            return _recorders[limiter]

    def publish(self) -> bool:
        """Add what is new to the ledger, and say if there was any."""
        with self._publishing:
            counts = Counter[Series]()
            for kind, by_name in self._counts.copy().items():
                counts.update({(kind, name): n for name, n in by_name.copy().items() if not name.startswith(SEEN)})
            new = counts - self._published
            if self._closed or not new:
                return False
            try:
                self.ledger.add(new, self._clock())
            except CaudalError as error:
                logger.warning("Metrics are held back until the host's store works: %s", error)
                return False
            self._published = counts
            return True

    def _count_decision(self, decision: Decision) -> None:
        outcome, allowed, index = decision.outcome, decision.allowed, 0  # enumerate costs as much as counting
        for item in decision.plan.outline.items:
            rule = item.rule
            if allowed and not rule.shadow:
                self._allowed[rule.name] += 1
            elif outcome.unavailable:
                self._counts["unavailable"][rule.name] += 1
            elif decision.plan.outline.banned_until_us:
                self._counts["banned"][rule.name] += 1
            elif outcome.rooms[index] < decision.plan.amounts[index]:
                self._counts["shadow_refused" if rule.shadow else "refused"][rule.name] += 1
            elif allowed:
                self._counts["shadow_allowed"][rule.name] += 1
            index += 1  # noqa: SIM113
        if outcome.degraded:
            self._add(DEGRADED)
        if self._idle:
            self._wake()

    def _count_trip(self, trigger: str) -> None:
        self._add((TRIPS, trigger))
        if self._idle:
            self._wake()

    def _count_latency(self, took_ns: int) -> None:
        self._add((LATENCY, bucket_of(took_ns)))
        self._add(LATENCY_SUM_NS, took_ns)

    def _add(self, series: Series, amount: int = 1) -> None:
        self._counts[series[0]][series[1]] += amount

    def _wake(self) -> None:
        self._idle = False
        _publish_at_exit(os.getpid())
        threading.Thread(target=self._publish_while_busy, name="caudal-metrics", daemon=True).start()

    def _publish_while_busy(self) -> None:
        while True:
            time.sleep(PUBLISH_EVERY_S)
            time_next_trip(self._admission, self._count_latency)
            if not self.publish():
                break
        self._idle = True
        self.publish()  # what was counted a moment ago woke nobody

    def _close(self) -> None:
        self.publish()
        with self._publishing:
            self._closed = True


@cache
def _publish_at_exit(pid: int) -> None:
    """Once for each process. Unlike atexit, this also covers one that multiprocessing has forked."""
    Finalize(None, _publish_all, exitpriority=0)


def _publish_all() -> None:
    for recorder in list(_recorders.values()):
        recorder.publish()


def _leave_counts_to_the_parent() -> None:
    global _enabling
    _enabling = threading.Lock()
    for recorder in _recorders.values():
        recorder._start_afresh()


_recorders: WeakKeyDictionary[Limiter, Recorder] = WeakKeyDictionary()
_enabling = threading.Lock()
os.register_at_fork(after_in_child=_leave_counts_to_the_parent)
