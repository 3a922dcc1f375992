"""Limits that a route names in code, with a decorator or a dependency, on top of those that match it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from caudal.engine.decision import Decision, Refused
from caudal.engine.planner import Cost, checked_costs
from caudal.errors import CallError, suggest
from caudal.http.visit import VISIT, Visit
from caudal.limiter import Limiter
from caudal.policy.model import IP, JobKind

COST = "cost"  # which is why no dimension can have this name


class NamedLimits:
    """`arguments` are the dimensions and the cost, each a value or a function that finds one for a request.

    Making one checks it against the policy, so that a mistake fails at start-up.
    """

    def __init__(self, limiter: Limiter, names: tuple[str, ...], arguments: Mapping[str, Any]) -> None:
        _reject_mistakes(limiter, names, arguments)
        self.limiter = limiter
        self.names = tuple(dict.fromkeys(names))
        self.finders = {key: argument for key, argument in arguments.items() if callable(argument)}
        self._constants = {key: argument for key, argument in arguments.items() if not callable(argument)}

    def find(self, *context: Any) -> dict[str, Any]:
        found = {}
        for key in self.finders:
            found[key] = self.finders[key](*context)
        return found

    def require(self, raw_request: Mapping[str, Any], found: dict[str, Any]) -> Decision | None:
        """Charge those that this request has not paid yet, or raise Refused. None if there are none."""
        visit, names, given, cost = self._due(raw_request, found)
        if not names:
            return None
        visit.gate.charger.charge(visit, names, given, cost, False)
        return _allowed(visit.decisions[-1])

    async def require_async(self, raw_request: Mapping[str, Any], found: dict[str, Any]) -> Decision | None:
        visit, names, given, cost = self._due(raw_request, found)
        if not names:
            return None
        if pending := visit.gate.charger.charge(visit, names, given, cost, True):
            await pending
        return _allowed(visit.decisions[-1])

    def _due(
        self, raw_request: Mapping[str, Any], found: dict[str, Any]
    ) -> tuple[Visit, tuple[str, ...], dict[str, Any], Cost]:
        visit: Visit | None = raw_request.get(VISIT)
        if visit is None or not visit.gate.enforces(self.limiter):
            raise CallError(
                f'"{self.names[0]}" cannot be charged: this request did not come through the middleware of '
                f"{self.limiter.policy.source}. Call init_app(app), or in Django list it in MIDDLEWARE."
            )
        given = self._constants | found
        cost = given.pop(COST, None)
        names = () if visit.waived else self.names
        if visit.decisions:
            paid = {name for decision in visit.decisions if decision for name in decision.ceilings}
            names = tuple([name for name in names if name not in paid])
            if isinstance(cost, Mapping):
                cost = {name: amount for name, amount in cost.items() if name not in paid}
        for key in found:
            if found[key] and key != IP and key != COST:
                visit.named = True
        return visit, names, given, cost


def identified_by(limiter: Limiter) -> set[str]:
    """The dimensions that Caudal can read from a request by itself."""
    return {IP, *limiter.policy.identities, *limiter.identity}


def dimensions_of(limiter: Limiter, names: Iterable[str]) -> set[str]:
    return {dimension for name in names for dimension in limiter.admission.planner.rule(name).per}


def _allowed(decision: Decision) -> Decision:
    if not decision.allowed:
        raise Refused(decision)
    return decision


def _reject_mistakes(limiter: Limiter, names: tuple[str, ...], arguments: Mapping[str, Any]) -> None:
    cost = arguments.get(COST)
    checked_costs(names, None if callable(cost) else cost)
    for rule in map(limiter.admission.planner.rule, names):
        if isinstance(rule, JobKind):
            raise CallError(f'"{rule.name}" is a kind of job. Start one with limiter.jobs.start(...).')
    dimensions, quoted = dimensions_of(limiter, names), ", ".join(f'"{name}"' for name in names)
    for unused in arguments.keys() - dimensions - {COST}:
        raise CallError(f"{unused} is not a dimension of {quoted}. {suggest(unused, dimensions)}")
    constants = {key: value for key, value in arguments.items() if not (value is None or callable(value))}
    limiter.admission.planner.subjects.canonical({key: constants[key] for key in constants.keys() - {COST}})
    for missing in dimensions - identified_by(limiter) - arguments.keys():
        raise CallError(f"{quoted} counts by {missing}. Pass {missing}=..., or add it under [identity].")
