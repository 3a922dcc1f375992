"""The part of a plan that does not depend on who is calling, so that callers can share it.

A call's scopes are the subjects whose terms bear on it: each of its dimensions alone, then each other
combination that one of its rules counts by. An outline refers to them by their places in that list.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from caudal.engine.ceilings import ceiling_of, key_prefix, meter_for
from caudal.engine.meters import Meter
from caudal.engine.subjects import counted_by
from caudal.engine.terms import Terms
from caudal.policy import Policy
from caudal.policy.model import RateLimit, Rule


class Item(Struct, frozen=True, gc=False):
    """One rule's part in a plan."""

    rule: Rule
    prefix: bytes  # of its key, which ends with its first scope
    scopes: tuple[int, ...]  # all that it counts by, then the first dimension alone
    ceiling: int
    meter: Meter | None  # None for a cap on slots
    terms: tuple[Terms, ...] = ()  # of those scopes


class Outline(Struct, gc=False):
    items: tuple[Item, ...]  # in the order of the batch's charges, then its leases
    amounts: tuple[int, ...]  # for each item, unless the call names a cost
    combinations: tuple[tuple[int, ...], ...]  # the scopes after the dimensions, as places of dimensions
    exempt: bool
    policy: Policy
    banned_until_us: int = 0
    wording: Any = None  # the parts of its response headers that never change, kept here by the HTTP layer

    def on_terms(self, terms: Mapping[int, Terms]) -> Outline:
        """For a caller who has these, by scope."""
        items = tuple([self._item_on(item, terms) for item in self.items])
        banned_until_us = 0 if self.exempt else max(held.banned_until_us for held in terms.values())
        return Outline(items, self.amounts, self.combinations, self.exempt, self.policy, banned_until_us)

    def _item_on(self, item: Item, by_scope: Mapping[int, Terms]) -> Item:
        terms = tuple([by_scope[scope] for scope in item.scopes if scope in by_scope])
        return _item(item.rule, item.scopes, terms, self.exempt, self.policy) if terms else item


def outline_of(rules: Sequence[Rule], subject: Mapping[str, str], exempt: bool, policy: Policy) -> Outline:
    """For any caller who has the dimensions of this one, and no terms."""
    dimensions = list(subject)
    places: dict[tuple[int, ...], int] = {(place,): place for place in range(len(dimensions))}
    items, amounts = [], []
    for rule in sorted(rules, key=lambda rule: not isinstance(rule, RateLimit)):
        per = tuple(map(dimensions.index, counted_by(rule, subject)))
        whole = places.setdefault(per, len(places))
        items.append(_item(rule, (whole, per[0]) if len(per) > 1 else (whole,), (), exempt, policy))
        amounts.append(0 if exempt else rule.cost if isinstance(rule, RateLimit) else 1)
    return Outline(tuple(items), tuple(amounts), tuple(places)[len(dimensions) :], exempt, policy)


def _item(rule: Rule, scopes: tuple[int, ...], terms: tuple[Terms, ...], exempt: bool, policy: Policy) -> Item:
    ceiling, _ = ceiling_of(rule, terms, policy)
    if not isinstance(rule, RateLimit):
        return Item(rule, key_prefix(rule), scopes, ceiling, None, terms)
    meter = meter_for(rule, ceiling)
    if exempt:
        meter = replace(meter, shadow=True)
    return Item(rule, key_prefix(rule), scopes, meter.ceiling, meter, terms)
