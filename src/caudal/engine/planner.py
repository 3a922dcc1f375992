"""From a call to the steps that decide it.

A plan assumes the terms that this process last saw, and checks them in the same atomic step as the charge.
If the store finds others, it charges nothing and returns them, and the call is planned again.
So plans can be kept for as long as we like, and a raise still holds on the very next request.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from caudal.engine.keys import SEPARATOR, key_part, slots_prefix
from caudal.engine.meters import FixedWindow, Meter, SlidingWindow, TokenBucket
from caudal.engine.steps import NEVER_US, Batch, Check, Lease, LeaseAction, Outcome
from caudal.engine.subjects import Subjects, Value, counted_by
from caudal.engine.terms import Terms, allowances, decode_terms
from caudal.errors import CallError, suggest
from caudal.policy import Policy
from caudal.policy.model import IP, NEW_KEYS, SEEN, ApiKeyIdentity, JobKind, RateLimit, Rule
from caudal.policy.units import DAY_US, MAX_AMOUNT, parse_rate

Cost = int | Mapping[str, int] | None
K = TypeVar("K")
V = TypeVar("V")

_PLANS_KEPT = 16_384
_TERMS_KEPT = 100_000


class Item(Struct, frozen=True, gc=False):
    """One rule's part in a plan."""

    rule: Rule
    key: bytes
    amount: int
    ceiling: int
    meter: Meter | None  # None for a cap on slots
    terms: tuple[Terms, ...]  # narrowest subject first


class Plan(Struct, gc=False):
    items: tuple[Item, ...]  # in the order of the batch's charges, then its leases
    batch: Batch
    subject: dict[str, str]
    banned_until_us: int
    exempt: bool
    policy: Policy
    wording: Any = None  # the parts of its response headers that never change, kept here by the HTTP layer


class Planner:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.subjects = Subjects(policy)
        self.rules = {**policy.rules, **{limit.name: limit for limit in api_key_limits(policy)}}
        self._prefixes = {name: key_prefix(rule) for name, rule in self.rules.items()}
        self._meters = {
            name: meter_for(rule, rule.ceiling) for name, rule in self.rules.items() if isinstance(rule, RateLimit)
        }
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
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
        # Each subject's terms are read once, so that other threads cannot change them half-way.
        parts, assumed = {}, {}
        for dimension, value in subject.items():
            part = parts[dimension] = key_part(dimension, value)
            assumed[part] = self._known.get(part)

        counters, charges, caps = [], [], []
        for name, amount in checked_costs(names, cost).items():
            rule = self.rules.get(name) or self.rule(name)
            if len(rule.per) == 1 and rule.per[0] in parts:
                scope = parts[rule.per[0]]
                terms: tuple[Terms, ...] = (held[1],) if (held := assumed[scope]) else ()
            else:
                ordered = [parts[dimension] for dimension in counted_by(rule, subject)] or [SEPARATOR]
                scope = b"".join(ordered)
                assumed.setdefault(scope, self._known.get(scope))
                terms = tuple([held[1] for key in dict.fromkeys([scope, ordered[0]]) if (held := assumed[key])])
            key = self._prefixes[name] + scope
            ceiling = ceiling_of(rule, terms, self.policy)[0] if terms else rule.ceiling
            if isinstance(rule, RateLimit):
                meter = self._meters[name] if ceiling == rule.ceiling else meter_for(rule, ceiling)
                if exempt:
                    meter, amount = replace(meter, shadow=True), 0
                elif amount is None:
                    amount = rule.cost
                counters.append(Item(rule, key, amount, meter.ceiling, meter, terms))
                charges.append((key, meter, amount))
            else:
                caps.append(Item(rule, key, 0 if exempt else 1, ceiling, None, terms))

        checks, banned_until_us = [], 0
        for scope, held in assumed.items():
            checks.append(held[0] if held else (scope, None, NEVER_US))
            if held and not exempt:
                banned_until_us = max(banned_until_us, held[1].banned_until_us)
        leases = tuple(map(_lease_for, caps)) if caps else ()
        batch = Batch(tuple(checks), tuple(charges), leases, dry_run=banned_until_us > 0, degradable=True)
        return Plan(tuple(counters + caps), batch, subject, banned_until_us, exempt, self.policy)


def ceiling_of(rule: Rule, terms: Sequence[Terms], policy: Policy) -> tuple[int, str]:
    """The ceiling in force, and where it comes from: a grant beats a plan, which beats the default."""
    for allowance, source in allowances(rule.name, terms, policy.plans):
        if allowance.ceiling is not None:
            return allowance.ceiling, source
    return rule.ceiling, "default"


def meter_for(limit: RateLimit, ceiling: int) -> Meter:
    period = limit.rate.period
    shadow, durable = limit.shadow, period.length_us >= DAY_US
    if limit.algorithm == "fixed-window":
        penalize = limit.penalize_retries
        return FixedWindow(ceiling=ceiling, period=period, penalize=penalize, shadow=shadow, durable=durable)
    if limit.algorithm == "sliding-window":
        return SlidingWindow(ceiling=ceiling, period=period, shadow=shadow, durable=durable)
    # A burst grows and shrinks with the rate.
    burst = min(-(-limit.burst * ceiling // limit.ceiling), MAX_AMOUNT) if limit.burst else ceiling
    return TokenBucket(ceiling=burst, refill=ceiling, period=period, shadow=shadow, durable=durable)


def api_key_limits(policy: Policy) -> list[RateLimit]:
    """Caudal's own limits on invented API keys: what is new counts against the address, and is then noted."""
    dimensions = [name for name, how in policy.identities.items() if isinstance(how, ApiKeyIdentity)]
    if not dimensions:
        return []
    new, noted = policy.new_keys_rate, parse_rate(f"{MAX_AMOUNT}/hour")
    return [
        RateLimit(name=NEW_KEYS, ceiling=new.amount, rate=new, per=(IP,), refusal=policy.refusal),
        *(
            RateLimit(
                name=SEEN + name,
                ceiling=noted.amount,
                rate=noted,
                per=(name,),
                algorithm="sliding-window",
                shadow=True,
            )
            for name in dimensions
        ),
    ]


def key_prefix(rule: Rule) -> bytes:
    """It holds the algorithm and period, which give a state its meaning, and never the amount."""
    if isinstance(rule, RateLimit):
        return f"{rule.name}/{rule.algorithm[0]}{rule.rate.period}".encode()
    return slots_prefix(rule.name)


def checked_costs(names: Sequence[str], cost: Cost) -> dict[str, int | None]:
    """The cost for each name, once; None where the call does not say."""
    if not names:
        raise CallError("The call names no limit.")
    if cost is None:
        return dict.fromkeys(names)
    costs = cost if isinstance(cost, Mapping) else dict.fromkeys(names, cost)
    for name, amount in costs.items():
        if name not in names:
            raise CallError(f"cost names {name!r:.80}, which is not in this call. {suggest(str(name), names)}")
        checked_amount("cost", amount)
    return {name: costs.get(name) for name in names}


def checked_amount(what: str, amount: object) -> int:
    if isinstance(amount, bool) or not isinstance(amount, int) or not 0 <= amount <= MAX_AMOUNT:
        raise CallError(f"{what} must be a whole number from 0 to {MAX_AMOUNT}, not {amount!r:.40}.")
    return amount


def remember(cache: OrderedDict[K, V], key: K, value: V, most: int) -> None:
    """Keep a bounded cache, dropping one old entry at a time so that nobody waits for a purge."""
    cache[key] = value
    if len(cache) > most:
        with suppress(KeyError):  # another thread got there first
            cache.popitem(last=False)


def _lease_for(item: Item) -> Lease:
    action = LeaseAction.ACQUIRE if item.amount else LeaseAction.COUNT
    durable = isinstance(item.rule, JobKind)
    return Lease(item.key, action, ceiling=item.ceiling, shadow=item.rule.shadow, durable=durable)
