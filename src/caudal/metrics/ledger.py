"""The host's running totals, kept as counters in its embedded store.

Processes only ever add to them, so a total cannot fall when a worker dies.

    metrics:total/allowed/standard            a series is a kind, then a limit, trigger or bucket
    metrics:step/1800000010/allowed/standard  the same for ten seconds, kept for the dashboard
    metrics:degraded                          there while degraded decisions are recent
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from caudal.engine.keys import SEPARATOR
from caudal.engine.meters import Operation, State
from caudal.engine.steps import Batch, Charge
from caudal.policy.units import LONGEST_US, SECOND_US
from caudal.stores import Store

Series = tuple[str, str]

OUTCOMES = ("allowed", "refused", "shadow_allowed", "shadow_refused", "banned", "unavailable")
TRIPS = "trips"
LATENCY = "latency"
LATENCY_SUM_NS = (LATENCY, "sum")
DEGRADED = ("store", "degraded")

STEP_S = 10
HISTORY_S = 3600
DEGRADED_FOR_S = 10

_TOTAL, _STEP, _LATELY_DEGRADED = "metrics:total/", "metrics:step/", "metrics:degraded"


class Addition(Operation, frozen=True, kw_only=True):
    """Adds to a count, which is then kept for `keep_us`. It always fits."""

    keep_us: int

    def take(self, state: State | None, now_us: int, amount: int) -> tuple[int, State]:
        return amount, (now_us, self.keep_us, amount + (state[2] if state else 0), 0, 0)


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store

    def add(self, counts: Mapping[Series, int], now_s: float) -> None:
        step_s = int(now_s) // STEP_S * STEP_S
        charges = []
        for (kind, name), amount in counts.items():
            charges.append(_addition(f"{_TOTAL}{kind}/{name}", amount, LONGEST_US))
            if kind in OUTCOMES:
                charges.append(_addition(f"{_STEP}{step_s}/{kind}/{name}", amount, HISTORY_S * SECOND_US))
        if DEGRADED in counts:
            charges.append(_addition(_LATELY_DEGRADED, 1, DEGRADED_FOR_S * SECOND_US))
        self._store.apply(Batch(charges=tuple(charges)))

    def totals(self) -> Counter[Series]:
        totals = Counter[Series]()
        for (kind, name), count in self._under(_TOTAL):
            totals[kind, name] += count
        return totals

    def steps(self) -> Iterator[tuple[int, str, str, int]]:
        """When a step began, an outcome, a limit, and how many decisions those had."""
        for (step_s, outcome, limit), count in self._under(_STEP):
            yield int(step_s), outcome, limit, count

    def lately_degraded(self) -> bool:
        return any(self._under(_LATELY_DEGRADED))

    def _under(self, prefix: str) -> Iterator[tuple[list[str], int]]:
        for key, state in self._store.scan_counters(prefix.encode()):
            # A full store counts a new series under its key and an overflow mark.
            yield key.partition(SEPARATOR)[0].decode().removeprefix(prefix).split("/"), state[2]


def _addition(key: str, amount: int, keep_us: int) -> Charge:
    return key.encode(), Addition(keep_us=keep_us), amount
