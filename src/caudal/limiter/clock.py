"""Clocks. One is any function that returns epoch seconds, as `time.time` does."""

from __future__ import annotations

import time
from collections.abc import Callable
from weakref import WeakMethod

from caudal.policy.units import SECOND_US
from caudal.stores import ClockNs

Clock = Callable[[], float]


class ManualClock:
    """A clock that moves only when told to. Unlike any other, it overrides a Redis server's clock too."""

    def __init__(self, epoch_seconds: float | None = None) -> None:
        """By default it starts on the current minute."""
        start = time.time() // 60 * 60 if epoch_seconds is None else epoch_seconds
        self._now_us = round(start * SECOND_US)
        self._watchers: list[WeakMethod[Callable[[], None]]] = []

    def __call__(self) -> float:
        return self._now_us / SECOND_US

    def now_ns(self) -> int:
        return self._now_us * 1000

    def advance(self, seconds: float) -> None:
        self._now_us += round(seconds * SECOND_US)
        for watcher in self._watchers:
            if notify := watcher():
                notify()

    def watch(self, method: Callable[[], None]) -> None:
        """Call this method after each advance, for work that would have gone on as real time passed."""
        self._watchers.append(WeakMethod(method))


def in_nanoseconds(clock: Clock | None) -> ClockNs:
    if clock is None:
        return time.time_ns
    if isinstance(clock, ManualClock):
        return clock.now_ns
    return lambda: round(clock() * SECOND_US) * 1000
