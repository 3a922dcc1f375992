"""Naming a request's caller and charging its limits.

A reload makes a new Charger, so a request is matched and charged under the one policy that it arrived under.
"""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from typing import Any

from caudal.engine.decision import Decision
from caudal.engine.keys import BY_ADDRESS, MAX_VALUE_LENGTH
from caudal.engine.planner import Cost
from caudal.errors import CallError
from caudal.http.identity import Reader, SeenKeys
from caudal.http.routes import Routes
from caudal.http.visit import Visit
from caudal.limiter import Limiter
from caudal.limiter.admission import settlement
from caudal.limiter.programs import Program, run, run_async
from caudal.policy.model import IP, RateLimit
from caudal.stores.embedded import EmbeddedStore

Lookups = tuple[tuple[str, Awaitable[Any]], ...]  # dimensions whose callers are still being found


class Charger:
    def __init__(self, limiter: Limiter, readers: Mapping[str, Reader]) -> None:
        self._store, self._admission, self._planner = limiter.store, limiter.admission, limiter.admission.planner
        self._store_is_remote = not isinstance(limiter.store, EmbeddedStore)
        self.routes = Routes(limiter.policy, readers)
        self._readers = readers
        self._seen_keys = SeenKeys(limiter)
        self._dimensions: dict[tuple[str, ...], tuple[str, ...]] = {}
        self.counted_statuses = {
            name: limit.count_statuses
            for name, limit in limiter.policy.limits.items()
            if isinstance(limit, RateLimit) and limit.count_statuses
        }

    def charge(
        self, visit: Visit, names: tuple[str, ...], given: Mapping[str, Any], cost: Cost, can_await: bool
    ) -> Awaitable[None] | None:
        """Charge limits for this visit. Dimensions that are not `given` come from the request.

        With `can_await` it never blocks: if there is a store or a lookup to wait for, it returns the rest.
        """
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
            return self._charge_async(visit, names, subject, cost, lookups)
        if keys := self._seen_keys.dimensions and self._seen_keys.unsure_of(subject):
            cost = _only_for(names, cost)
            names += run(self._store, self._seen_keys.limits_for(keys))
        self._decided(visit, self._admission.decide(names, subject, cost, True, self._planner), keys)
        return None

    def give_back(self, visit: Visit, status: int) -> Program[None]:
        """What `count_statuses` does not count."""
        for decision in visit.decisions:
            if free := [
                name for name in decision.ceilings if status not in self.counted_statuses.get(name, [status])
            ]:
                yield from settlement(decision, dict.fromkeys(free, 0))

    async def _charge_async(
        self, visit: Visit, names: tuple[str, ...], subject: dict[str, Any], cost: Cost, lookups: Lookups
    ) -> None:
        for dimension, lookup in lookups:
            visit.named |= _name(subject, dimension, await lookup)
        if keys := self._seen_keys.dimensions and self._seen_keys.unsure_of(subject):
            cost = _only_for(names, cost)
            names += await run_async(self._store, self._seen_keys.limits_for(keys))
        self._decided(visit, await self._admission.decide_async(names, subject, cost, True, self._planner), keys)

    def _dimensions_of(self, names: tuple[str, ...]) -> tuple[str, ...]:
        rules = map(self._planner.rule, names)
        dimensions = self._dimensions[names] = tuple({name: None for rule in rules for name in rule.per})
        return dimensions

    def _decided(self, visit: Visit, decision: Decision, new_keys: Any) -> None:
        visit.decisions.append(decision)
        if not decision.allowed:
            visit.gate.refuse(visit, decision)
            return
        if decision.leases:
            visit.holds_slots = True
        if self.counted_statuses and not self.counted_statuses.keys().isdisjoint(decision.ceilings):
            visit.wants_status = True
        if new_keys:
            self._seen_keys.note(new_keys)


def _name(subject: dict[str, Any], dimension: str, caller: Any) -> bool:
    """Whether the name is usable. If not, the address stands in, so that nobody goes uncounted."""
    if caller is None or (isinstance(caller, str) and not 0 < len(caller) <= MAX_VALUE_LENGTH):
        if dimension != IP:
            subject[dimension + BY_ADDRESS] = subject[IP]
        return False
    subject[dimension] = caller
    return True


def _only_for(names: tuple[str, ...], cost: Cost) -> Cost:
    return dict.fromkeys(names, cost) if isinstance(cost, int) else cost


def _waited_for(lookup: Any, dimension: str) -> Any:
    if not hasattr(lookup, "wait"):
        raise CallError(f'identity= for "{dimension}" returned an awaitable to sync code. Use a plain function.')
    return lookup.wait()
