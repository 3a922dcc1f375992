"""Each entry takes the way that `caudal.http.gate` gives a live request: the guard, then the limits that match."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import cache

from caudal.policy import Policy
from caudal.policy.model import RateLimit
from caudal.policy.units import SECOND_US
from caudal.simulate.entry import Entry
from caudal.simulate.ledger import Ledger
from caudal.simulate.logs import SORTED_LINES, Skips
from caudal.simulate.report import Refusal
from caudal.simulate.scope import guard_limits, not_judged
from caudal.simulate.timeline import Timeline

_CLIENT_LEFT = 499  # nginx's and Traefik's status for a disconnect


class Replay:
    def __init__(
        self, policy: Policy, named: Collection[str], on_refusal: Callable[[Refusal], object] | None
    ) -> None:
        self.not_judged = not_judged(policy, named)
        self.requests = self.refused = self.now_us = 0
        self.timeline = Timeline()
        self._on_refusal = on_refusal
        judged = {
            name: Ledger(limit)
            for name, limit in policy.limits.items()
            if isinstance(limit, RateLimit) and name not in self.not_judged
        }
        guard = {limit.name: Ledger(limit, counts_refusals=True) for limit in guard_limits(policy)}
        self._guard, self._error_rate = list(guard.values()), guard.get("guard.error_rate")
        self._ledgers_of = cache(lambda names: [judged[name] for name in names if name in judged])
        self._counts_statuses = any(ledger.limit.count_statuses for ledger in judged.values())
        self._step_ends_us = 0
        self.ledgers = [*judged.values(), *self._guard]

    def totals(self) -> list[int]:
        """Requests and refusals so far: in all, then for each ledger."""
        counters: list[Replay | Ledger] = [self, *self.ledgers]
        return [total for counter in counters for total in (counter.requests, counter.refused)]

    def run(self, entries: Iterable[Entry], skips: Skips) -> None:
        decide = self._guard_and_charge if self._guard else self._charge
        for entry in entries:
            if entry.at_us < self.now_us:
                skips.add(entry.log, entry.line, f"it is over {SORTED_LINES:,} lines out of time order")
                continue
            self.now_us = now_us = entry.at_us
            if now_us >= self._step_ends_us:
                self._step_ends_us = self.timeline.begin_step(now_us, self.totals())
            self.requests += 1
            if not entry.address.exempt and (refused_by := decide(entry)):
                self.refused += 1
                if self._on_refusal:
                    self._on_refusal(Refusal(entry.log, entry.line, now_us / SECOND_US, refused_by))

    def _guard_and_charge(self, entry: Entry) -> tuple[str, ...]:
        tripped: tuple[str, ...] = ()
        for rate in self._guard:
            if not rate.charge({}, entry.address, entry.at_us):
                tripped += (rate.name,)
        refused_by = tripped or self._charge(entry)
        if self._error_rate and not (tripped or self._is_error(entry, refused_by)):
            self._error_rate.forget()
        return refused_by

    def _is_error(self, entry: Entry, refused_by: tuple[str, ...]) -> bool:
        """A refusal is one too, unless the route's limits knew the caller by name."""
        if not refused_by:
            return 400 <= entry.status < _CLIENT_LEFT
        ledgers = self._ledgers_of(entry.route.names)
        return not any(dimension in entry.subject for ledger in ledgers for dimension in ledger.limit.per)

    def _charge(self, entry: Entry) -> tuple[str, ...]:
        subject, route = entry.subject, entry.route
        if entry.is_options and not subject:  # as near as a log comes to showing a CORS preflight
            return ()
        ledgers = self._ledgers_of(route.names)
        if route.parameters:
            subject = {**route.parameters, **subject}
        refused_by: tuple[str, ...] = ()
        for ledger in ledgers:
            if not ledger.charge(subject, entry.address, entry.at_us):
                refused_by += (ledger.name,)
        if refused_by or self._counts_statuses:
            for ledger in ledgers:
                counted = ledger.limit.count_statuses
                if counted and entry.status not in counted and 0 < entry.status < _CLIENT_LEFT:
                    ledger.forget()
                elif refused_by:
                    ledger.undo()
        return refused_by
