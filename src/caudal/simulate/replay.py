"""Each entry takes the way that `caudal.http.gate` gives a live request: the guard, then the limits that match."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from caudal.http.callers import Callers
from caudal.http.routes import Routes
from caudal.policy import Policy
from caudal.policy.model import IP, RateLimit
from caudal.policy.units import SECOND_US
from caudal.simulate.entry import Entry
from caudal.simulate.ledger import Ledger
from caudal.simulate.logs import SORTED_LINES, Skips
from caudal.simulate.report import Refusal
from caudal.simulate.scope import guard_limit, not_judged
from caudal.simulate.timeline import Timeline

_CLIENT_LEFT = 499  # nginx's and Traefik's status for a disconnect


class Replay:
    def __init__(
        self, policy: Policy, named: Collection[str], on_refusal: Callable[[Refusal], object] | None
    ) -> None:
        self.not_judged = not_judged(policy, named)
        self.requests = self.refused = self.now_us = 0
        self.timeline = Timeline()
        self._named, self._on_refusal = tuple(named), on_refusal
        self._callers, self._routes = Callers(policy), Routes(policy)
        self._limits = {
            name: Ledger(limit)
            for name, limit in policy.limits.items()
            if isinstance(limit, RateLimit) and name not in self.not_judged
        }
        requests, errors = guard_limit(policy, "request_rate"), guard_limit(policy, "error_rate")
        self._request_rate, self._error_rate = requests and Ledger(requests), errors and Ledger(errors)
        self._guard = [ledger for ledger in (self._request_rate, self._error_rate) if ledger]
        self._ledgers_for: dict[tuple[str, ...], list[Ledger]] = {}
        self._step_ends_us = 0
        self.ledgers = [*self._limits.values(), *self._guard]

    def totals(self) -> list[int]:
        """Requests and refusals so far: in all, then for each ledger."""
        counters: list[Replay | Ledger] = [self, *self.ledgers]
        return [total for counter in counters for total in (counter.requests, counter.refused)]

    def run(self, entries: Iterable[Entry], skips: Skips) -> None:
        for entry in entries:
            if entry.at_us < self.now_us:
                skips.add(entry.log, entry.line, f"it is over {SORTED_LINES:,} lines out of time order")
                continue
            self.now_us = now_us = entry.at_us
            if now_us >= self._step_ends_us:
                self._step_ends_us = self.timeline.begin_step(now_us, self.totals())
            self.requests += 1
            if refusing := self._decide(entry):
                self.refused += 1
                if self._on_refusal:
                    names = [ledger.limit.name for ledger in refusing]
                    self._on_refusal(Refusal(entry.log, entry.line, now_us / SECOND_US, names))

    def _decide(self, entry: Entry) -> list[Ledger]:
        """The ledgers that refuse."""
        address = self._callers.address(entry)
        if address.exempt:
            return []
        subject = entry.subject
        is_named = bool(subject)
        subject[IP] = address.counted
        for dimension in self._named:
            if dimension not in subject:  # an Address never equals a name, so it has a key space of its own
                subject[dimension] = address
        if not self._guard:
            return self._charge(entry, is_named)

        tripped = [ledger for ledger in self._guard if not ledger.offer(subject, entry.at_us)]
        refusing = tripped or self._charge(entry, is_named)
        is_error = bool(tripped) or (not is_named if refusing else 400 <= entry.status < _CLIENT_LEFT)
        if self._request_rate:
            self._request_rate.book(True)
        if self._error_rate and is_error:
            self._error_rate.book(True)
        return refusing

    def _charge(self, entry: Entry, is_named: bool) -> list[Ledger]:
        if entry.method == "OPTIONS" and not is_named:  # as near as a log comes to showing a CORS preflight
            return []
        route = self._routes.of(entry)
        ledgers = self._ledgers_for.get(route.names)
        if ledgers is None:
            ledgers = self._ledgers_for[route.names] = [self._limits[n] for n in route.names if n in self._limits]
        subject = route.parameters | entry.subject if route.parameters else entry.subject
        refusing = []
        for ledger in ledgers:
            if not ledger.offer(subject, entry.at_us):
                refusing.append(ledger)
        for ledger in ledgers:
            counted = ledger.limit.count_statuses
            if not counted or entry.status in counted or not 0 < entry.status < _CLIENT_LEFT:
                ledger.book(ledger.fitted and not refusing)
        return refusing
