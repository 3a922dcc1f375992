"""Who is near or over a ceiling now. It reads every live counter, a few at a time, and keeps only the top."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from heapq import nlargest
from itertools import islice

from msgspec import Struct

from caudal.engine.ceilings import ceiling_of, key_prefix, meter_for
from caudal.engine.keys import SEPARATOR, subject_of
from caudal.engine.meters import Meter, State
from caudal.engine.terms import decode_terms
from caudal.errors import CallError
from caudal.limiter.limiter import Limiter
from caudal.limiter.programs import read, run
from caudal.policy import Policy
from caudal.policy.model import SEEN, RateLimit, Rule
from caudal.policy.units import whole_seconds
from caudal.stores import Store

Count = tuple[bytes, State | int]  # a counter's state, or the number of slots that are held

_CHUNK = 256
_REST_S = 0.0002


class HeavyCaller(Struct, frozen=True):
    """One subject's use of one limit."""

    limit: str
    subject: dict[str, str]
    used: int
    ceiling: int
    reset_after: int | None  # whole seconds; None for a cap on slots
    source: str  # of the ceiling: "default", "plan NAME" or "grant"
    banned: bool
    shadow: bool

    @property
    def share(self) -> float:
        """1.0 is at the ceiling."""
        return _share(self.used, self.ceiling)


def heavy_callers(limiter: Limiter, top: int = 20) -> list[HeavyCaller]:
    """The callers that have used the largest share of their own ceiling, heaviest first.

    It blocks for as long as the scan takes, so async code calls it in a thread.
    """
    if top < 1:
        raise CallError(f"top must be at least 1, not {top}.")
    store, planner = limiter.store, limiter.admission.planner
    rules = [rule for name, rule in planner.rules.items() if not name.startswith(SEEN)]
    _, now_us = run(store, read([]))
    lowest = _lowest_ceilings(store, rules, planner.policy, now_us)
    heaviest: list[HeavyCaller] = []
    for rule in rules:
        scan = store.scan_counters if isinstance(rule, RateLimit) else store.scan_leases
        counts: Iterator[Count] = scan(key_prefix(rule) + SEPARATOR)
        while chunk := list(islice(counts, _CHUNK)):
            to_beat = heaviest[-1].share if len(heaviest) == top else 0
            if contenders := _contenders(rule, chunk, lowest[rule.name], to_beat, now_us):
                found = _on_their_terms(store, rule, contenders, planner.policy, now_us)
                heaviest = nlargest(top, [*heaviest, *found], key=lambda caller: caller.share)
            time.sleep(_REST_S)  # hands the GIL and the store's lock to decisions
    return heaviest


def _lowest_ceilings(store: Store, rules: Sequence[Rule], policy: Policy, now_us: int) -> dict[str, int]:
    """The least that any subject is allowed, by rule."""
    lowest = {rule.name: rule.ceiling for rule in rules}
    for record in store.scan_records(SEPARATOR):
        terms = decode_terms(record.value, now_us)
        for name, allowance in (*terms.grants.items(), *policy.plans.get(terms.plan or "", {}).items()):
            if name in lowest and allowance.ceiling is not None:
                lowest[name] = min(lowest[name], allowance.ceiling)
    return lowest


def _contenders(rule: Rule, counts: list[Count], lowest: int, to_beat: float, now_us: int) -> list[Count]:
    """Those that could make the list on the lowest ceiling. The others' terms need not be read."""
    meter = meter_for(rule, lowest) if isinstance(rule, RateLimit) else None
    ceiling = meter.ceiling if meter else lowest
    return [(key, count) for key, count in counts if _share(_used(meter, count, now_us), ceiling) > to_beat]


def _on_their_terms(
    store: Store, rule: Rule, counts: list[Count], policy: Policy, now_us: int
) -> Iterator[HeavyCaller]:
    scopes = {key: _scopes(key) for key, _ in counts}
    keys = list({scope for both in scopes.values() for scope in both})
    records = dict(zip(keys, run(store, read(keys))[0], strict=True))
    for key, count in counts:
        terms = [decode_terms(records[scope], now_us) for scope in scopes[key] if records[scope]]
        ceiling, source = ceiling_of(rule, terms, policy)
        meter = meter_for(rule, ceiling) if isinstance(rule, RateLimit) else None
        reset_after = None
        if meter and not isinstance(count, int):
            ceiling, reset_after = meter.ceiling, whole_seconds(meter.reset_us(count, now_us) - now_us)
        if used := _used(meter, count, now_us):
            banned = any(held.banned_until_us for held in terms)
            yield HeavyCaller(rule.name, subject_of(key), used, ceiling, reset_after, source, banned, rule.shadow)


def _scopes(key: bytes) -> tuple[bytes, bytes]:
    """Where a counter's terms are kept: under its whole subject, and under the first dimension."""
    whole = key.partition(SEPARATOR)[2]
    return SEPARATOR + whole, SEPARATOR + whole.partition(SEPARATOR)[0]


def _used(meter: Meter | None, count: State | int, now_us: int) -> int:
    if isinstance(count, int):
        return count
    assert meter
    return meter.ceiling - meter.take(count, now_us, 0)[0]


def _share(used: int, ceiling: int) -> float:
    return used / ceiling if ceiling else used and math.inf
