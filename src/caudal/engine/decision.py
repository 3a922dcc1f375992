"""What a plan's outcome means to the caller."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from caudal.engine.ceilings import ceiling_of, meter_for
from caudal.engine.meters import State
from caudal.engine.outline import Item
from caudal.engine.planner import Plan
from caudal.engine.steps import NEVER_US, Lease, Outcome
from caudal.engine.terms import Terms
from caudal.errors import CaudalError
from caudal.policy import Policy
from caudal.policy.model import BAN, ConcurrencyLimit, JobKind, RateLimit
from caudal.policy.units import SECOND_US, whole_seconds


class Decision(Struct, eq=False, gc=False):
    """The answer to one call. It is truthy only when allowed."""

    allowed: bool
    plan: Plan
    outcome: Outcome
    leases: tuple[Lease, ...] = ()  # the slots that it holds
    settled: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return self.allowed

    def __repr__(self) -> str:
        refusal = "" if self else f", refused_by={self.refused_by}, retry_after={self.retry_after}"
        degraded = ", degraded=True" if self.degraded else ""
        return f"Decision(allowed={self.allowed}{refusal}, remaining={self.remaining}{degraded})"

    @property
    def degraded(self) -> bool:
        """Whether `on_store_failure` answered, in place of the store."""
        return self.outcome.degraded

    @property
    def subject(self) -> dict[str, str]:
        """The caller as it is counted. An API key shows as its digest."""
        return dict(self.plan.subject)

    @property
    def remaining(self) -> dict[str, int]:
        """What each limit has left after this call."""
        remaining: dict[str, int] = {}
        for item in self.plan.outline.items:
            index = len(remaining)  # quicker than zip
            left = self.outcome.rooms[index]
            if self.allowed and left >= (amount := self.plan.amounts[index]):
                left -= amount
            remaining[item.rule.name] = left if left > 0 else 0
        return remaining

    @property
    def ceilings(self) -> dict[str, int]:
        return {item.rule.name: item.ceiling for item in self.plan.outline.items}

    @property
    def reset_after(self) -> dict[str, int]:
        """For each rate limit, whole seconds until its window ends or its bucket is full."""
        now_us = self.outcome.now_us
        return {
            item.rule.name: whole_seconds(item.meter.reset_us(state, now_us) - now_us)
            for item, state in zip(self.plan.outline.items, self.outcome.states, strict=False)
            if item.meter
        }

    @property
    def refused_by(self) -> tuple[str, ...]:
        """Every limit that refused, or "ban"."""
        if self.allowed or self.outcome.unavailable:
            return ()
        return (BAN,) if self.plan.outline.banned_until_us else self._without_room(shadow=False)

    @property
    def shadow_refused_by(self) -> tuple[str, ...]:
        """The shadow limits that would have refused."""
        return () if self.outcome.unavailable else self._without_room(shadow=True)

    @property
    def retry_after(self) -> int | None:
        """Whole seconds until every limit would admit this call: 0 if allowed, None if it can never fit."""
        if self.allowed:
            return 0
        outline, amounts, outcome = self.plan.outline, self.plan.amounts, self.outcome
        if outcome.unavailable:
            return 1
        now_us, metered = outcome.now_us, len(outcome.states)
        wait = self._wait_for_ban_and_slots() if outline.banned_until_us or self.plan.batch.leases else 1
        # Waiting for one limit can land in a window that another has lost to penalties, so go round until
        # all agree.
        index = agreeing = 0
        while agreeing < metered and wait:
            item, at_us = outline.items[index], now_us + wait * SECOND_US
            if item.meter and not item.rule.shadow:
                if item.terms:
                    earliest_us = _earliest_us(item, outcome.states[index], at_us, amounts[index], outline.policy)
                else:
                    earliest_us = item.meter.earliest_us(outcome.states[index], at_us, amounts[index])
                if earliest_us is None:
                    return None
                if earliest_us > at_us:
                    # Room that has come back stays, unless a grant runs out: then this limit is asked again.
                    wait, agreeing = whole_seconds(earliest_us - now_us), -1 if item.terms else 0
            index, agreeing = (index + 1) % metered, agreeing + 1
        return wait

    def _wait_for_ban_and_slots(self) -> int | None:
        now_us, until_us, wait = self.outcome.now_us, self.plan.outline.banned_until_us, 1
        for item, room, amount in zip(self.plan.outline.items, self.outcome.rooms, self.plan.amounts, strict=True):
            if isinstance(item.rule, ConcurrencyLimit | JobKind) and room < amount and not item.rule.shadow:
                if item.ceiling:
                    wait = max(wait, item.rule.retry_after)
                else:
                    until_us = max(until_us, _next_change_us(item.rule.name, item.terms))
        return None if until_us == NEVER_US else max(wait, whole_seconds(until_us - now_us))

    def _without_room(self, shadow: bool) -> tuple[str, ...]:
        names = []
        for index, item in enumerate(self.plan.outline.items):
            if self.outcome.rooms[index] < self.plan.amounts[index] and item.rule.shadow == shadow:
                names.append(item.rule.name)
        return tuple(names)


class Refused(CaudalError):
    """A limit refused the call. Every adapter turns this into the policy's refusal."""

    def __init__(self, decision: Decision) -> None:
        self.decision = decision
        self.retry_after = decision.retry_after
        self.refused_by = decision.refused_by
        reason = f"Refused by {', '.join(self.refused_by)}" if self.refused_by else "The store is unavailable"
        advice = "Waiting will not help" if self.retry_after is None else f"Retry in {self.retry_after} s"
        super().__init__(f"{reason}. {advice}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Refused, (self.decision,)


def _next_change_us(rule: str, terms: tuple[Terms, ...]) -> int:
    """When the first of a rule's grants runs out."""
    return min((held.grants[rule].expires_us for held in terms if rule in held.grants), default=NEVER_US)


def _earliest_us(item: Item, state: State | None, from_us: int, amount: int, policy: Policy) -> int | None:
    """When a rate limit next has room, allowing for grants that run out on the way."""
    rule, meter, terms = item.rule, item.meter, item.terms
    assert meter
    assert isinstance(rule, RateLimit)
    while True:
        earliest_us = meter.earliest_us(state, from_us, amount)
        change_us = _next_change_us(rule.name, terms)
        if change_us == NEVER_US or (earliest_us is not None and earliest_us < change_us):
            return earliest_us
        from_us = max(from_us, change_us)
        terms = tuple(held.at(change_us) for held in terms)
        meter = meter_for(rule, ceiling_of(rule, terms, policy)[0])
