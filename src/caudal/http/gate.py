"""One request's way through Caudal. Every adapter does the same four things with a Gate.

visit = gate.check(request)    the guard, then the limits that match; await visit.pending if there is one,
                               and then send visit.refusal if there is one
gate.headers(visit)            add them to the application's response
gate.answered(visit, status)   when the status is known, if visit.wants_status
gate.leave(visit)              however the request ends, if visit.holds_slots
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from http import HTTPStatus
from inspect import iscoroutinefunction
from typing import Any

from caudal.engine.decision import Decision, Refused
from caudal.engine.keys import BY_ADDRESS
from caudal.errors import PolicyError, StoreUnavailable
from caudal.http.callers import Callers
from caudal.http.charging import Charger
from caudal.http.guard import Guard, Trip
from caudal.http.headers import Headers, limit_headers
from caudal.http.identity import Reader, readers_for
from caudal.http.refusals import Refusals, Response
from caudal.http.request import Request
from caudal.http.routes import PathTooLong
from caudal.http.visit import VISIT, Visit
from caudal.limiter import Limiter
from caudal.limiter.jobs import start_listener
from caudal.limiter.programs import run, run_async
from caudal.policy import Policy
from caudal.policy.model import BAN, IP, NEW_KEYS, ApiKeyIdentity


class Gate:
    def __init__(
        self, limiter: Limiter, *, can_await: bool = True, default_readers: Mapping[str, Reader] | None = None
    ) -> None:
        self.limiter = limiter
        self._can_await, self._default_readers = can_await, default_readers or {}
        self._readers: dict[str, Reader] = {}
        self.follow_policy()
        limiter.followers.add(self)

    def follow_policy(self) -> None:
        limiter = self.limiter
        self.policy = policy = limiter.policy
        self.callers = Callers(policy)
        self.refusals = Refusals(policy, limiter.renderer)
        self.guard = Guard(limiter, policy.guard) if policy.guard else None
        self._readers = {**self._default_readers, **readers_for(limiter, self.callers, self._readers)}
        self.charger = Charger(limiter, self._readers)
        key_headers = [how.header for how in policy.identities.values() if isinstance(how, ApiKeyIdentity)]
        self._credential_headers = ["authorization", "cookie", *key_headers]
        self._reject_what_cannot_be_enforced()

    def check(self, request: Request) -> Visit:
        address = self.callers.address(request)
        visit = request.raw[VISIT] = Visit(self, request, address)
        if self.policy.jobs:
            start_listener.set(None if address.exempt else visit.note_job)
        if address.exempt:
            visit.waived = True
            return visit
        if self.guard:
            if trip := self.guard.on_request(address.counted):
                visit.refusal = self.flood_refusal(request, trip)
                return visit
            visit.wants_status = self.guard.counts_errors
        if request.method == "OPTIONS" and _is_preflight(request, self._credential_headers):
            visit.waived = True
            return visit
        charger = self.charger  # read once, as another thread may reload the policy
        try:
            route = charger.routes.of(request)
        except PathTooLong as error:
            visit.refusal = self.refusals.problem(request, HTTPStatus.REQUEST_URI_TOO_LONG, str(error))
            return visit
        if route.names:
            visit.pending = charger.charge(visit, route.names, route.parameters, None, self._can_await)
        return visit

    def headers(self, visit: Visit) -> Headers:
        return limit_headers(visit.decisions, self.policy.x_ratelimit_headers)

    def answered(self, visit: Visit, status: int) -> None:
        if self._note_status(visit, status):
            run(self.limiter.store, self.charger.give_back(visit, status))

    async def answered_async(self, visit: Visit, status: int) -> None:
        if self._note_status(visit, status):
            await run_async(self.limiter.store, self.charger.give_back(visit, status))

    def leave(self, visit: Visit) -> None:
        visit.holds_slots = False
        for decision in visit.decisions:
            self.limiter.admission.keeper.release(decision.leases)

    async def leave_async(self, visit: Visit) -> None:
        visit.holds_slots = False
        await self.limiter.admission.keeper.release_async(*[decision.leases for decision in visit.decisions])

    def answer_for(self, visit: Visit, error: BaseException | None) -> Response | None:
        """The response for an exception from the application, if it is one of ours."""
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if isinstance(error, StoreUnavailable):
            visit.refusal = self.refusals.unavailable(visit.request)
        elif isinstance(error, Refused):
            if error.decision not in visit.decisions:
                visit.named |= any(not name.endswith(BY_ADDRESS) and name != IP for name in error.decision.subject)
                visit.decisions.append(error.decision)
            self.refuse(visit, error.decision)
        else:
            return None
        return visit.refusal

    def refuse(self, visit: Visit, decision: Decision) -> None:
        visit.refusal = self.refusals.over_limit(visit.request, decision, self.headers(visit))

    def flood_refusal(self, request: Request, trip: Trip) -> Response:
        assert self.guard
        return self.refusals.flood(request, self.guard.report(trip), trip.retry_after)

    def has_seen(self, raw_request: Mapping[str, Any]) -> bool:
        """Whether this policy has met the request already, further out, so that nothing is charged twice."""
        earlier: Visit | None = raw_request.get(VISIT)
        return earlier is not None and earlier.gate.enforces(self.limiter)

    def enforces(self, limiter: Limiter) -> bool:
        return limiter is self.limiter or (
            self.policy.path is not None and self.policy.path == limiter.policy.path
        )

    def _note_status(self, visit: Visit, status: int) -> bool:
        """Count an error against the guard, and say whether `count_statuses` may have charges to give back."""
        visit.wants_status = False
        if self.guard and self.guard.counts_errors and 400 <= status < 500 and not _is_own_quota(visit):
            self.guard.on_error(visit.address.counted)
        return status < 500 and bool(self.charger.counted_statuses)

    def _reject_what_cannot_be_enforced(self) -> None:
        source = self.policy.source
        for problem in unreadable_dimensions(self.policy, self._readers):
            raise PolicyError(f"{source}: {problem}")
        for dimension, reader in self._readers.items():
            if not self._can_await and iscoroutinefunction(reader):
                raise PolicyError(
                    f'{source}: identity= for "{dimension}" is async, which WSGI cannot run. Use `def`.'
                )


def unreadable_dimensions(policy: Policy, readable: Collection[str]) -> Iterator[str]:
    for limit in policy.limits.values():
        for dimension, pattern in limit.beyond_the_path({IP, *readable}).items():
            yield (
                f'limits.{limit.name}.per: "{dimension}" cannot be read from a request to "{pattern.text}". '
                f'Add it under [identity], pass identity={{"{dimension}": ...}}, '
                f"or put {{{dimension}}} in the pattern."
            )


def _is_preflight(request: Request, credential_headers: list[str]) -> bool:
    """A browser's never has credentials or a body, so dressing a real call as one gains nothing."""
    header = request.header
    asks = header("origin") and header("access-control-request-method")
    carries = any(map(header, credential_headers)) or header("transfer-encoding")
    return bool(asks) and not carries and header("content-length") in (None, "", "0")


def _is_own_quota(visit: Visit) -> bool:
    """A known client that is over its quota must not lock out its neighbours on the same address."""
    if not (visit.refusal and visit.named):
        return False
    return not {BAN, NEW_KEYS}.intersection(name for decision in visit.decisions for name in decision.refused_by)
