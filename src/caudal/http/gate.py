"""One request's way through Caudal. Every adapter does the same four things with a Gate.

visit = gate.check(request)    the guard, then the limits that match; await visit.pending if there is one,
                               and then send visit.refusal if there is one
gate.headers(visit)            add them to the application's response
gate.answered(visit, status)   when the status is known, if visit.wants_status
gate.leave(visit)              however the request ends, if visit.holds_slots
"""

from __future__ import annotations

from collections.abc import Awaitable, Collection, Iterator, Mapping
from http import HTTPStatus
from inspect import iscoroutinefunction
from typing import Any

from msgspec import Struct

from caudal.engine.decision import Decision, Refused
from caudal.engine.keys import BY_ADDRESS, MAX_VALUE_LENGTH
from caudal.engine.planner import Cost, Planner
from caudal.errors import CallError, PolicyError, StoreUnavailable
from caudal.http.callers import Address, Callers
from caudal.http.guard import Guard, Trip
from caudal.http.headers import Headers, limit_headers
from caudal.http.identity import Reader, SeenKeys, readers_for
from caudal.http.refusals import Refusals, Response
from caudal.http.request import Request
from caudal.http.routes import PathTooLong, Routes
from caudal.limiter import Limiter
from caudal.limiter.admission import settlement
from caudal.limiter.jobs import start_listener
from caudal.limiter.programs import Program, run, run_async
from caudal.policy import Policy
from caudal.policy.model import BAN, IP, NEW_KEYS, ApiKeyIdentity, JobKind, RateLimit
from caudal.stores.embedded import EmbeddedStore

VISIT = "caudal.visit"  # where the scope or environ keeps it

Lookups = tuple[tuple[str, Awaitable[Any]], ...]  # dimensions whose callers are still being found


class Visit(Struct, eq=False):
    """What Caudal knows of one request."""

    gate: Gate
    request: Request
    address: Address
    waived: bool = False  # no limit applies to it, however it is named
    wants_status: bool = False
    pending: Awaitable[None] | None = None  # the rest of the check, if it has to wait
    decisions: list[Decision] = []
    refusal: Response | None = None
    holds_slots: bool = False
    named: bool = False  # by a credential or by the application, not just by its address

    def note_job(self, started: Decision) -> None:
        """Only the latest is kept, as a handler may start any number."""
        others = [other for other in self.decisions if not isinstance(other.plan.outline.items[-1].rule, JobKind)]
        self.decisions = [*others, started]


class Gate:
    def __init__(
        self, limiter: Limiter, *, can_await: bool = True, default_readers: Mapping[str, Reader] | None = None
    ) -> None:
        self.limiter = limiter
        self._can_await, self._default_readers = can_await, default_readers or {}
        self._readers: dict[str, Reader] = {}
        self._store_is_remote = not isinstance(limiter.store, EmbeddedStore)
        self.follow_policy()
        limiter.followers.add(self)

    def follow_policy(self) -> None:
        limiter = self.limiter
        self.policy = policy = limiter.policy
        self.callers = Callers(policy)
        self.routes = Routes(policy)
        self.refusals = Refusals(policy, limiter.renderer)
        self.guard = Guard(limiter, policy.guard) if policy.guard else None
        self._admission = limiter.admission
        self._readers = {**self._default_readers, **readers_for(limiter, self.callers, self._readers)}
        self._seen_keys = SeenKeys(limiter)
        self._by_status = {
            name: limit.count_statuses
            for name, limit in policy.limits.items()
            if isinstance(limit, RateLimit) and limit.count_statuses
        }
        key_headers = [how.header for how in policy.identities.values() if isinstance(how, ApiKeyIdentity)]
        self._credential_headers = ["authorization", "cookie", *key_headers]
        self._dimensions: dict[tuple[str, ...], tuple[str, ...]] = {}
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
        try:
            route = self.routes.of(request)
        except PathTooLong as error:
            visit.refusal = self.refusals.problem(request, HTTPStatus.REQUEST_URI_TOO_LONG, str(error))
            return visit
        if route.names:
            given = route.parameters
            if given:  # a caller chooses the path, so it never stands in for an identity
                given = {name: given[name] for name in given if name not in self._readers and name != IP}
            visit.pending = self.charge(visit, route.names, given, None, self._can_await)
        return visit

    def charge(
        self, visit: Visit, names: tuple[str, ...], given: Mapping[str, Any], cost: Cost, can_await: bool
    ) -> Awaitable[None] | None:
        """Charge limits for this visit. Dimensions that are not `given` come from the request.

        With `can_await` it never blocks: if there is a store or a lookup to wait for, it returns the rest.
        """
        planner, seen_keys = self._admission.planner, self._seen_keys  # a reload may replace them meanwhile
        subject: dict[str, Any] = {IP: visit.address.counted}
        lookups: Lookups = ()
        for dimension in self._dimensions.get(names) or self._dimensions_of(names):
            if dimension in given:
                _name(subject, dimension, given[dimension])
            elif dimension in self._readers:
                caller = self._readers[dimension](visit.request)
                if caller.__class__ is str or not isinstance(caller, Awaitable):
                    visit.named |= _name(subject, dimension, caller)
                elif can_await:
                    lookups += ((dimension, caller),)
                else:
                    visit.named |= _name(subject, dimension, _waited_for(caller, dimension))
        if can_await and (lookups or self._store_is_remote):
            return self._charge_async(visit, names, subject, cost, lookups, planner, seen_keys)
        if keys := seen_keys.dimensions and seen_keys.unsure_of(subject):
            cost = _only_for(names, cost)
            names += run(self.limiter.store, seen_keys.limits_for(keys))
        self._decided(visit, self._admission.decide(names, subject, cost, True, planner), keys)
        return None

    async def _charge_async(
        self,
        visit: Visit,
        names: tuple[str, ...],
        subject: dict[str, Any],
        cost: Cost,
        lookups: Lookups,
        planner: Planner,
        seen_keys: SeenKeys,
    ) -> None:
        for dimension, lookup in lookups:
            visit.named |= _name(subject, dimension, await lookup)
        if keys := seen_keys.dimensions and seen_keys.unsure_of(subject):
            cost = _only_for(names, cost)
            names += await run_async(self.limiter.store, seen_keys.limits_for(keys))
        self._decided(visit, await self._admission.decide_async(names, subject, cost, True, planner), keys)

    def headers(self, visit: Visit) -> Headers:
        return limit_headers(visit.decisions, self.policy.x_ratelimit_headers)

    def answered(self, visit: Visit, status: int) -> None:
        if self._note_status(visit, status):
            run(self.limiter.store, self._give_back(visit, status))

    async def answered_async(self, visit: Visit, status: int) -> None:
        if self._note_status(visit, status):
            await run_async(self.limiter.store, self._give_back(visit, status))

    def leave(self, visit: Visit) -> None:
        visit.holds_slots = False
        for decision in visit.decisions:
            self._admission.keeper.release(decision.leases)

    async def leave_async(self, visit: Visit) -> None:
        visit.holds_slots = False
        await self._admission.keeper.release_async(*[decision.leases for decision in visit.decisions])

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
            self._refuse(visit, error.decision)
        else:
            return None
        return visit.refusal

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

    def _dimensions_of(self, names: tuple[str, ...]) -> tuple[str, ...]:
        rules = map(self._admission.planner.rule, names)
        dimensions = self._dimensions[names] = tuple({name: None for rule in rules for name in rule.per})
        return dimensions

    def _decided(self, visit: Visit, decision: Decision, new_keys: Any) -> None:
        visit.decisions.append(decision)
        if not decision.allowed:
            self._refuse(visit, decision)
            return
        if decision.leases:
            visit.holds_slots = True
        if self._by_status and any(item.rule.name in self._by_status for item in decision.plan.outline.items):
            visit.wants_status = True
        if new_keys:
            self._seen_keys.note(new_keys)

    def _refuse(self, visit: Visit, decision: Decision) -> None:
        visit.refusal = self.refusals.over_limit(visit.request, decision, self.headers(visit))

    def _note_status(self, visit: Visit, status: int) -> bool:
        """Count an error against the guard, and say whether `count_statuses` may have charges to give back."""
        visit.wants_status = False
        if self.guard and self.guard.counts_errors and 400 <= status < 500 and not _is_own_quota(visit):
            self.guard.on_error(visit.address.counted)
        return status < 500 and bool(self._by_status)

    def _give_back(self, visit: Visit, status: int) -> Program[None]:
        for decision in visit.decisions:
            names = [item.rule.name for item in decision.plan.outline.items]
            if free := [name for name in names if status not in self._by_status.get(name, (status,))]:
                yield from settlement(decision, dict.fromkeys(free, 0))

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


def _name(subject: dict[str, Any], dimension: str, caller: Any) -> bool:
    """Whether the name is usable. If not, the address stands in, so that nobody goes uncounted."""
    if caller is None or (isinstance(caller, str) and not 0 < len(caller) <= MAX_VALUE_LENGTH):
        if dimension != IP:
            subject[dimension + BY_ADDRESS] = subject[IP]
        return False
    subject[dimension] = caller
    return True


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


def _only_for(names: tuple[str, ...], cost: Cost) -> Cost:
    return dict.fromkeys(names, cost) if isinstance(cost, int) else cost


def _waited_for(lookup: Any, dimension: str) -> Any:
    if not hasattr(lookup, "wait"):
        raise CallError(f'identity= for "{dimension}" returned an awaitable to sync code. Use a plain function.')
    return lookup.wait()
