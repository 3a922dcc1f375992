"""Decides whether a call may go now. It never sleeps, and holds its lock only to count."""

from collections.abc import Sequence
from threading import Lock
from typing import NamedTuple, TypeAlias

from .call import Origin
from .hints import Header, Reading, Refusal
from .quota import Quota
from .routes import Route, Site

MAX_ORIGINS = 1024

Ticket: TypeAlias = tuple[Site, Route, list[Quota], float]
"""A call in flight: where it went, the quotas that count it, and when it left."""


class Pause(NamedTuple):
    seconds: float
    limits: tuple[str, ...]
    contended: bool
    """The wait is for other calls, so `seconds` is only the least it can be."""


class Pacer:
    """What has been learned about servers' limits. Give one to several clients that share an identity."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._sites: dict[Origin, Site] = {}

    def __reduce__(self) -> tuple[type["Pacer"], tuple[()]]:
        return Pacer, ()  # Another process has its own clock and its own calls in flight.

    def admit(
        self, origin: Origin, method: str, path: str, now: float, resendable: bool, patience_s: float
    ) -> Ticket | Pause:
        """A call that would wait longer than `patience_s` is admitted, so that the server can answer it."""
        with self._lock:
            site = self._sites.get(origin) or self._add(origin)
            route = site.route(method, path)
            quotas = route.quotas
            pause = Pause(route.next_at - now, (), contended=True) if now < route.next_at else None
            for quota in quotas:
                if quota.in_flight >= quota.left:
                    seconds = quota.closed_for(now, resendable)
                    if seconds is not None and (pause is None or seconds > pause.seconds):
                        pause = Pause(seconds, (quota.name,) if quota.name else (), contended=not seconds)
            if pause and pause.seconds < patience_s:
                return pause
            for quota in quotas:
                quota.in_flight += 1
                quota.sent_at = now
            if route.gap_s:  # With no gap, a thread that read the clock earlier must not find itself early.
                route.next_at = now + route.gap_s
            return site, route, quotas, now

    def abandon(self, ticket: Ticket) -> None:
        """The call ended with no answer."""
        with self._lock:
            for quota in ticket[2]:
                quota.in_flight -= 1

    def record_usual(self, ticket: Ticket, header: Header, now: float) -> bool:
        """A short cut for a success that is worded like the route's last. If False, `record` it in full."""
        _, route, counted, sent_at = ticket
        with self._lock:
            if counted is not route.quotas or route.gap_s or not route.usual:
                return False
            if not (numbers := route.usual.fullmatch(header("ratelimit"))):
                return False
            group = 1
            for quota in counted:
                quota.in_flight -= 1
                quota.read(int(numbers[group]), int(numbers[group + 1]), sent_at, now)
                group += 2
            return True

    def record(
        self,
        ticket: Ticket,
        status: int,
        readings: Sequence[Reading],
        refusal: Refusal | None,
        now: float,
        epoch_s: float,
    ) -> None:
        site, route, counted, sent_at = ticket
        with self._lock:
            for quota in counted:
                quota.in_flight -= 1
            quotas = []
            for name, left, reset_s, window_s in readings:
                quota = site.quota(name) if name else route.unnamed
                quotas.append(quota)
                if refusal and name in refusal.limits:
                    quota.note_refusal(sent_at)
                    quota.close(refusal.wait_s or 0, now)
                    continue
                quota.read(left, reset_s, sent_at, now)
                if not left and window_s and reset_s:
                    quota.expect_aligned_reset(sent_at + reset_s - 1, window_s, epoch_s - now)
            if not quotas and status >= 400:
                # An error may come from a proxy that knows nothing of the limits.
                quotas = [quota for quota in route.quotas if quota is not route.hold]

            if not refusal:
                if route.gap_s:
                    route.speed_up()
            elif refusal.wait_s is None:
                route.slow_down(sent_at, now)
            elif not refusal.limits:
                route.hold.close(refusal.wait_s, now)
            if sent_at <= route.hold.read_at:  # Only a call sent since the hold began can lift it.
                quotas.append(route.hold)
            route.charge_to(quotas)

    def _add(self, origin: Origin) -> Site:
        if len(self._sites) >= MAX_ORIGINS:
            del self._sites[next(iter(self._sites))]
        site = self._sites[origin] = Site()
        return site
