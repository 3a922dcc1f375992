"""From a call to the steps that decide it.

A plan assumes the terms that this process last saw, and checks them in the same atomic step as the charge.
If the store finds others, it charges nothing and returns them, and the call is planned again.
So plans can be kept for as long as we like, and a raise still holds on the very next request.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import cycle

from msgspec import Struct

from caudal.engine.caches import remember
from caudal.engine.ceilings import api_key_limits
from caudal.engine.keys import SEPARATOR, key_part
from caudal.engine.outline import Item, Outline, outline_of
from caudal.engine.steps import NEVER_US, Batch, Charge, Check, Lease, LeaseAction, Outcome
from caudal.engine.subjects import Subjects, Value
from caudal.engine.terms import Terms, decode_terms
from caudal.errors import CallError, suggest
from caudal.policy import Policy
from caudal.policy.model import IP, JobKind, Rule
from caudal.policy.units import MAX_AMOUNT

Cost = int | Mapping[str, int] | None

_PLANS_KEPT = 16_384
_OUTLINES_KEPT = 4096
_TERMS_KEPT = 100_000


class Plan(Struct, gc=False):
    outline: Outline
    amounts: tuple[int, ...]  # for each of its items
    batch: Batch
    subject: dict[str, str]


class Planner:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.subjects = Subjects(policy)
        self.rules = {**policy.rules, **{limit.name: limit for limit in api_key_limits(policy)}}
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._outlines: OrderedDict[Hashable, Outline] = OrderedDict()
        self._one_in_a_few = cycle([True] + [False] * 16)
        self._known: OrderedDict[bytes, tuple[Check, Terms]] = OrderedDict()  # only subjects that have terms

    def plan(
        self, names: tuple[str, ...], subject: Mapping[str, Value], cost: Cost, stale: Plan | None = None
    ) -> Plan:
        """The plan for a call. `stale` is one that the store has just turned down."""
        call = (names, cost, *subject.items())
        try:
            plan = self._plans.get(call)
        except TypeError:  # costs by limit cannot be hashed, and seldom repeat
            return self._build(names, subject, cost)
        if plan is None or plan is stale:
            # With more callers than fit, keeping every plan would cost more than it saves.
            keep = plan or len(self._plans) < _PLANS_KEPT or next(self._one_in_a_few)
            plan = self._build(names, subject, cost)
            if keep:
                remember(self._plans, call, plan, _PLANS_KEPT)
        return plan

    def learn(self, checks: Sequence[Check], outcome: Outcome) -> None:
        """Take note of the terms that the store found."""
        for (key, _, _), record in zip(checks, outcome.found or (), strict=False):
            if record is None:
                self._known.pop(key, None)
            else:
                terms = decode_terms(record, outcome.now_us)
                check = key, record, min(terms.expiries_us(), default=NEVER_US)
                remember(self._known, key, (check, terms), _TERMS_KEPT)

    def rule(self, name: str) -> Rule:
        if name not in self.rules:
            raise CallError(f"The policy has no limit {str(name)[:80]!r}. {suggest(str(name), self.policy.rules)}")
        return self.rules[name]

    def _build(self, names: tuple[str, ...], given: Mapping[str, Value], cost: Cost) -> Plan:
        subject = self.subjects.canonical(given)
        exempt = IP in given and self.policy.exempts(str(given[IP]))
        outline = self._outlines.get((names, exempt, *subject)) or self._outline(names, exempt, subject)
        amounts = outline.amounts if cost is None else _amounts(outline, names, cost)

        scopes = []
        for dimension in subject:
            scopes.append(key_part(dimension, subject[dimension]))
        for places in outline.combinations:
            scopes.append(b"".join([scopes[place] for place in places]) or SEPARATOR)

        checks: list[Check] = []
        terms = {}
        for scope in scopes:
            if known := self._known.get(scope):  # read once, so that other threads cannot change it half-way
                terms[len(checks)] = known[1]
            checks.append(known[0] if known else (scope, None, NEVER_US))
        if terms:
            outline = outline.on_terms(terms)

        charges: list[Charge] = []
        leases = []
        for item in outline.items:
            key = item.prefix + scopes[item.scopes[0]]
            if item.meter:
                charges.append((key, item.meter, amounts[len(charges)]))
            else:
                leases.append(_lease(key, item, exempt))
        batch = Batch(tuple(checks), tuple(charges), tuple(leases), (), outline.banned_until_us > 0, True)
        return Plan(outline, amounts, batch, subject)

    def _outline(self, names: tuple[str, ...], exempt: bool, subject: Mapping[str, str]) -> Outline:
        outline = outline_of(list(map(self.rule, checked_costs(names, None))), subject, exempt, self.policy)
        remember(self._outlines, (names, exempt, *subject), outline, _OUTLINES_KEPT)
        return outline


def checked_costs(names: Collection[str], cost: Cost) -> Mapping[str, int | None]:
    """The cost for each name, once; None where the call does not say."""
    if not names:
        raise CallError("The call names no limit.")
    if cost is None:
        return dict.fromkeys(names)
    if isinstance(cost, int) or not isinstance(cost, Mapping):  # the first is much the quicker to tell
        return dict.fromkeys(names, checked_amount("cost", cost))
    costs = dict.fromkeys(names)
    for name, amount in cost.items():
        if name not in costs:
            raise CallError(f"cost names {name!r:.80}, which is not in this call. {suggest(str(name), names)}")
        costs[name] = checked_amount("cost", amount)
    return costs


def checked_amount(what: str, amount: object) -> int:
    if isinstance(amount, bool) or not isinstance(amount, int) or not 0 <= amount <= MAX_AMOUNT:
        raise CallError(f"{what} must be a whole number from 0 to {MAX_AMOUNT}, not {amount!r:.40}.")
    return amount


def _amounts(outline: Outline, names: tuple[str, ...], cost: Cost) -> tuple[int, ...]:
    costs, amounts = checked_costs(names, cost), list(outline.amounts)
    for index, item in enumerate(outline.items):
        if item.meter and not outline.exempt and (amount := costs[item.rule.name]) is not None:
            amounts[index] = amount
    return tuple(amounts)


def _lease(key: bytes, item: Item, exempt: bool) -> Lease:
    action = LeaseAction.COUNT if exempt else LeaseAction.ACQUIRE
    return Lease(
        key, action, ceiling=item.ceiling, shadow=item.rule.shadow, durable=isinstance(item.rule, JobKind)
    )
