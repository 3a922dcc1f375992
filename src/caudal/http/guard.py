"""The flood guard: sliding windows for each address, in this host's embedded store.

As in HAProxy, what it refuses still counts, so a flood stays refused until it stops.
"""

from __future__ import annotations

from typing import ClassVar, NamedTuple

from caudal.engine.keys import key_part
from caudal.engine.meters import SlidingWindow, State
from caudal.engine.steps import Batch, Charge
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

    def on_request(self, address: str) -> Trip | None:
        trip = self.count(address, request_rate=1, error_rate=0)
        if trip and self.counts_errors:  # the refusal is an error too, which may make the wait longer
            trip = Trip(trip.trigger, self._longer(trip, self.count(address, request_rate=0, error_rate=1)))
        return trip

    def on_error(self, address: str) -> None:
        self.count(address, error_rate=1)

    def count(self, address: str, **amounts: int) -> Trip | None:
        """Add to these triggers' tallies. The first that is over its rate trips."""
        subject = key_part(IP, address)
        triggers, charges = [], list[Charge]()
        for trigger, amount in amounts.items():
            if known := self._tallies.get(trigger):
                triggers.append(trigger)
                charges.append((known[0] + subject, known[1], amount))
        if not charges:
            return None
        outcome = self._store.apply(Batch(charges=tuple(charges)))
        for trigger, (_, _, amount), room in zip(triggers, charges, outcome.rooms, strict=True):
            if room < amount:
                clear_us = [
                    self._tallies[name][1].earliest_us(state, outcome.now_us, 1)
                    for name, state in zip(triggers, outcome.states, strict=True)
                ]
                latest_us = max(at_us or 0 for at_us in clear_us)
                return Trip(trigger, max(1, whole_seconds(latest_us - outcome.now_us)) if all(clear_us) else None)
        return None

    def report(self, trip: Trip) -> str:
        """Tell the watchers, and return the message for the caller."""
        for watcher in self._admission.trip_watchers:
            watcher(trip.trigger)
        return MESSAGES[trip.trigger]

    @staticmethod
    def _longer(first: Trip, second: Trip | None) -> int | None:
        return first.retry_after and max(first.retry_after, (second and second.retry_after) or 0)
