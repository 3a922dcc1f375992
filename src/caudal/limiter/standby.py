"""The host's own store, kept ready to count in Redis's place.

While Redis answers, each worker copies two things to it as they change: the terms that it sees, and the
counters of callers who have run out. So what one worker last saw serves its whole host, and outlives it.
The store is not opened until there is something to copy, or an outage.
"""

from __future__ import annotations

import logging
import os
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from caudal.engine.caches import remember
from caudal.engine.keys import SEPARATOR
from caudal.engine.meters import Correction, Meter, Replacement, State
from caudal.engine.steps import Batch, Charge, Outcome, Write
from caudal.errors import StoreFault
from caudal.limiter.programs import Program, read, run, run_async
from caudal.policy.units import SECOND_US
from caudal.stores import Store

logger = logging.getLogger("caudal")

# Apart from the store's own terms, which the guard would take for current.
_COPY = b"last-seen"
# Another worker may have copied terms that have since changed back, so ours are compared again this often.
_RECHECK_US = 5 * SECOND_US
_SPENT_KEPT = 100_000


class Standby:
    def __init__(self, folder: Path, open_store: Callable[[], Store]) -> None:
        self._folder = folder
        self._open_store = open_store
        self._opened: dict[None, Store] = {}
        self._in_use = False  # by any worker
        self._terms: dict[bytes, bytes | None] = {}
        self._recheck_us = 0
        self._spent: OrderedDict[bytes, State] = OrderedDict()
        self._complained = False

    def apply(self, batch: Batch) -> Outcome:
        """Decide on this host, by the terms last seen."""
        store = self._open()
        copies, now_us = run(store, read([_COPY + key for key, _, _ in batch.checks]))
        for (_, expected, until_us), copy in zip(batch.checks, copies, strict=True):
            if copy != expected or now_us >= until_us:
                return Outcome(now_us, False, [], [], copies)
        # A job's slots can only be counted here, and that is no reason to wait for a disk.
        leases = tuple([replace(lease, durable=False) for lease in batch.leases])
        return store.apply(Batch((), batch.charges, leases, dry_run=batch.dry_run))

    def news_in(self, batch: Batch, outcome: Outcome) -> Batch | None:
        """What the host should learn from an answer of Redis's. This is on every request's path."""
        if not 0 < self._recheck_us - outcome.now_us <= _RECHECK_US:
            self._terms, self._recheck_us = {}, outcome.now_us + _RECHECK_US
            self._in_use = self._in_use or os.access(self._folder, os.F_OK)
        known, spent, found = self._terms, self._spent, outcome.found
        terms: dict[bytes, bytes | None] = {}
        counters: list[Charge] = []
        for index, (key, value, _) in enumerate(batch.checks):
            if found:
                value = found[index]
            if known.get(key, b"") != value:
                terms[key] = value
        if not found:
            for index, (key, _, amount) in enumerate(batch.charges):
                if outcome.rooms[index] <= 2 * amount or key in spent:
                    counters += self._counter_news(batch.charges[index], outcome.states[index], outcome.now_us)
            if batch.writes and outcome.allowed and not batch.dry_run:
                terms.update((write.key, write.value) for write in batch.writes)
        if not terms and not counters:
            return None
        terms = {key: value for key, value in terms.items() if key.startswith(SEPARATOR)}
        known.update(terms)
        if any(terms.values()) or any(key in spent for key, _, _ in counters):
            self._in_use = True
        if not self._in_use or not (terms or counters):
            return None
        return Batch(charges=tuple(counters), writes=tuple([Write(_COPY + key, terms[key]) for key in terms]))

    def take_note(self, news: Batch) -> None:
        try:
            run(self._open(), _copy(news))
        except StoreFault as fault:
            self._complain(fault)

    async def take_note_async(self, news: Batch) -> None:
        try:
            await run_async(await self.open_async(), _copy(news))
        except StoreFault as fault:
            self._complain(fault)

    async def open_async(self) -> Store:
        if self._opened:
            return self._open()
        import asyncio  # not loaded for programs that never need it

        return await asyncio.to_thread(self._open)

    def close(self) -> None:
        if store := self._opened.pop(None, None):
            store.close()

    def _open(self) -> Store:
        if not self._opened:
            # No lock, which a fork could leave held: of two threads that race, one closes its store again.
            store, self._in_use = self._open_store(), True
            if self._opened.setdefault(None, store) is not store:
                store.close()
        return self._opened[None]

    def _counter_news(self, charge: Charge, state: State | None, now_us: int) -> list[Charge]:
        key, operation, amount = charge
        meter, needed = (operation.meter, 1) if isinstance(operation, Correction) else (operation, max(1, amount))
        if state and isinstance(meter, Meter) and not meter.shadow and meter.take(state, now_us, 0)[0] < needed:
            if self._spent.get(key) == state:
                return []
            remember(self._spent, key, state, _SPENT_KEPT)
        elif not self._spent.pop(key, None) and isinstance(meter, Meter):
            return []
        return [(key, Replacement(state=state), 0)]

    def _complain(self, fault: StoreFault) -> None:
        if not self._complained:
            self._complained = True
            logger.error("This host cannot count by itself if Redis goes down. %s", fault)


def _copy(news: Batch) -> Program[None]:
    """A record is synced to disk, so it is written only if no other worker has done so."""
    copies, _ = yield from read([write.key for write in news.writes])
    changed = tuple([write for write, copy in zip(news.writes, copies, strict=True) if write.value != copy])
    if changed or news.charges:
        yield replace(news, writes=changed)
