"""Statistics that are exact for most logs, and stay bounded in memory for any."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from heapq import nlargest
from zlib import crc32

from msgspec import Struct, msgpack

from caudal.simulate.report import Peaks

CALLERS_FOLLOWED = 20_000
_EXACT_BITS = 13
EXACT_LEVELS = 1 << _EXACT_BITS


def rounded_up(level: int) -> int:
    """By at most 0.03%, so that high levels are few."""
    return level | ((1 << (level.bit_length() - _EXACT_BITS)) - 1)


def ceiling_refusing(at_most: int, requests_by_level: Mapping[int, int]) -> int:
    for level in sorted(requests_by_level, reverse=True):
        at_most -= requests_by_level[level]
        if at_most < 0:
            return level
    return 0


class CallerPeaks:
    """Each caller's peak. With too many callers it follows a half of them, then a quarter, chosen by hash."""

    def __init__(self) -> None:
        self.one_in = 1
        self._peaks: dict[Hashable, int] = {}
        self._highest = 0

    @property
    def callers(self) -> int:
        return len(self._peaks) * self.one_in

    def add(self, caller: Hashable, peak: int) -> None:
        if peak > self._highest:
            self._highest = peak
        if peak > self._peaks.get(caller, -1) and (self.one_in == 1 or self._follows(caller)):
            self._peaks[caller] = peak
            if len(self._peaks) > CALLERS_FOLLOWED:
                self.one_in *= 2
                self._peaks = {caller: peak for caller, peak in self._peaks.items() if self._follows(caller)}

    def percentiles(self) -> Peaks:
        peaks = sorted(self._peaks.values()) or [0]
        p50, p90, p99 = (peaks[(len(peaks) * percent - 1) // 100] for percent in (50, 90, 99))
        return Peaks(p50, p90, p99, self._highest)

    def _follows(self, caller: Hashable) -> bool:
        return crc32(msgpack.encode(caller)) % self.one_in == 0


class Refusals(Struct, gc=False):
    count: int
    first_us: int
    last_us: int


class MostRefused:
    """With too many refused callers it forgets the half that were refused least."""

    def __init__(self) -> None:
        self.has_forgotten = False
        self._by_caller: dict[Hashable, Refusals] = {}

    def add(self, caller: Hashable, now_us: int) -> None:
        if refusals := self._by_caller.get(caller):
            refusals.count += 1
            refusals.last_us = now_us
            return
        if len(self._by_caller) >= CALLERS_FOLLOWED:
            self._by_caller, self.has_forgotten = dict(self.top(CALLERS_FOLLOWED // 2)), True
        self._by_caller[caller] = Refusals(1, now_us, now_us)

    def top(self, how_many: int) -> list[tuple[Hashable, Refusals]]:
        return nlargest(how_many, self._by_caller.items(), key=lambda item: item[1].count)
