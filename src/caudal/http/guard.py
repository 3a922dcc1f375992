"""The flood guard: sliding windows for each address, in this host's embedded store.

As in HAProxy, what it refuses still counts, so a flood stays refused until it stops.
"""

from __future__ import annotations

from functools import lru_cache
from typing import ClassVar, NamedTuple

from caudal.engine.keys import key_part
from caudal.engine.meters import SlidingWindow, State
from caudal.engine.steps import Batch, Outcome
from caudal.errors import PolicyError
from caudal.limiter import Limiter
from caudal.policy.model import IP, GuardLimits
from caudal.policy.units import Rate, whole_seconds

MESSAGES = {
    "connections": "Too many connections are open from this address.",
    "connection_rate": "Too many connections were opened from this address lately.",
    "request_rate": "Too many requests came from this address lately.",
    "error_rate": "Too many requests from this address ended in errors lately.",
}
_PLANS_KEPT = 4096


class Trip(NamedTuple):
    trigger: str  # a key of [guard]
    retry_after: int | None


class Tally(SlidingWindow, frozen=True, kw_only=True):
    """Counts whether there is room or not. With an amount of 0, it only asks if there is room for one."""

    def take(self, state: State | None, now_us: int, amount: int) -> tuple[int, State | None]:  # type: ignore[override]
        room, counted = SlidingWindow.take(self, state, now_us, amount)
        return (room, counted) if amount else (room - 1, state)

    def refuse(self, state: State | None, now_us: int, amount: int) -> State | None:
        return self.take(state, now_us, amount)[1]


def beyond_middleware(limits: GuardLimits) -> list[str]:
    return [
        f"guard.{key}: {getattr(limits, key)} cannot be enforced by middleware, which never sees connections. "
        "Run the app with `caudal serve`, or remove it."
        for key in ("connections", "connection_rate")
        if getattr(limits, key)
    ]


class Guard:
    # `caudal serve` sets this, as only a server sees connections.
    connections_are_watched: ClassVar[bool] = False

    def __init__(self, limiter: Limiter, limits: GuardLimits) -> None:
        for problem in () if self.connections_are_watched else beyond_middleware(limits):
            raise PolicyError(f"{limiter.policy.source}: {problem}")
        self._store = limiter.host_store
        self._admission = limiter.admission
        rates = {key: getattr(limits, key) for key in MESSAGES if isinstance(getattr(limits, key), Rate)}
        # As shadows, so that each counts even when another trips.
        self._tallies = {
            trigger: (
                f"guard:{trigger}/s{rate.period}".encode(),
                Tally(ceiling=rate.amount, period=rate.period, shadow=True),
            )
            for trigger, rate in rates.items()
        }
        self.counts_errors = "error_rate" in rates
        self._plan = lru_cache(_PLANS_KEPT)(self._build_plan)

    def on_request(self, address: str) -> Trip | None:
        trip = self.count(address, ("request_rate",), ("error_rate",))
        if trip and self.counts_errors:  # the refusal is an error too, which may make the wait longer
            trip = Trip(trip.trigger, self._longer(trip, self.count(address, ("error_rate",), ("request_rate",))))
        return trip

    def on_error(self, address: str) -> None:
        self.count(address, ("error_rate",))

    def count(self, address: str, counted: tuple[str, ...], looked_at: tuple[str, ...] = ()) -> Trip | None:
        """Add 1 to the tallies that are `counted`. The first of all these that is over its rate trips."""
        triggers, batch = self._plan(address, counted, looked_at)
        if not triggers:
            return None
        outcome = self._store.apply(batch)
        if min(outcome.rooms) > 0:
            return None
        for trigger, (_, _, amount), room in zip(triggers, batch.charges, outcome.rooms, strict=True):
            if room < amount:
                return Trip(trigger, self._wait_for(triggers, outcome))
        return None

    def report(self, trip: Trip) -> str:
        """Tell the watchers, and return the message for the caller."""
        for watcher in self._admission.trip_watchers:
            watcher(trip.trigger)
        return MESSAGES[trip.trigger]

    def _build_plan(
        self, address: str, counted: tuple[str, ...], looked_at: tuple[str, ...]
    ) -> tuple[list[str], Batch]:
        subject = key_part(IP, address)
        tallies = {trigger: self._tallies[trigger] for trigger in counted + looked_at if trigger in self._tallies}
        charges = [
            (prefix + subject, tally, int(trigger in counted)) for trigger, (prefix, tally) in tallies.items()
        ]
        return list(tallies), Batch(charges=tuple(charges))

    def _wait_for(self, triggers: list[str], outcome: Outcome) -> int | None:
        clear_us = [
            self._tallies[trigger][1].earliest_us(state, outcome.now_us, 1)
            for trigger, state in zip(triggers, outcome.states, strict=True)
        ]
        latest_us = max(at_us or 0 for at_us in clear_us)
        return max(1, whole_seconds(latest_us - outcome.now_us)) if all(clear_us) else None

    @staticmethod
    def _longer(first: Trip, second: Trip | None) -> int | None:
        return first.retry_after and max(first.retry_after, (second and second.retry_after) or 0)
