"""Keeps this process's slots alive. If the process dies, they expire by themselves."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Iterable
from weakref import WeakSet

from msgspec.structs import replace

from caudal.engine.steps import LEASE_US, Batch, Lease, LeaseAction
from caudal.errors import CaudalError
from caudal.policy.units import SECOND_US
from caudal.stores import Store

logger = logging.getLogger("caudal")

RENEW_EVERY_S = LEASE_US / SECOND_US / 5
_TICK_S = 0.25
_CHUNK = 128


class LeaseKeeper:
    """Its thread runs only while there is something to renew or release."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._start_afresh()
        _keepers.add(self)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[bytes, Batch] = {}
        self._abandoned: list[Batch] = []
        self._running = False

    def keep(self, leases: tuple[Lease, ...], degraded: bool = False) -> None:
        """Start renewing the leases that one holder has just acquired."""
        with self._lock:
            self._held[leases[0].holder] = Batch(leases=leases, degraded=degraded)
            self._ensure_running()

    def release(self, leases: tuple[Lease, ...]) -> None:
        if batch := self._forget(leases):
            self._try(batch)

    async def release_async(self, *holdings: tuple[Lease, ...]) -> None:
        """Several in one call, so that being cancelled during one does not leave the rest renewed for ever."""
        batches = list(filter(None, map(self._forget, holdings)))
        for index, batch in enumerate(batches):
            try:
                await self._store.apply_async(batch)
            except CaudalError as error:
                logger.warning("A slot is left to expire: %s", error)
            except BaseException:
                for unsent in batches[index:]:
                    self.abandon(unsent.leases, unsent.degraded)
                raise

    def abandon(self, leases: tuple[Lease, ...], degraded: bool = False) -> None:
        """Release shortly, for a caller that was cancelled and cannot wait."""
        with self._lock:
            self._abandoned.append(_follow_up(leases, LeaseAction.RELEASE, degraded))
            self._ensure_running()

    def renew(self) -> None:
        with self._lock:
            held = list(self._held.values())
        for degraded in (False, True):
            leases = [lease for batch in held if batch.degraded is degraded for lease in batch.leases]
            for start in range(0, len(leases), _CHUNK):
                self._try(_follow_up(leases[start : start + _CHUNK], LeaseAction.RENEW, degraded))

    def close(self) -> None:
        for batch in list(self._held.values()):
            self.release(batch.leases)

    def _forget(self, leases: tuple[Lease, ...]) -> Batch | None:
        """The batch that releases them, the first time that it is asked for."""
        held = self._held.pop(leases[0].holder, None) if leases else None
        return held and _follow_up(held.leases, LeaseAction.RELEASE, held.degraded)

    def _ensure_running(self) -> None:
        if not self._running:
            self._running = True
            threading.Thread(target=self._run, name="caudal-leases", daemon=True).start()

    def _run(self) -> None:
        renewed_at = time.monotonic()
        while True:
            with self._lock:
                if not self._held and not self._abandoned:
                    self._running = False
                    return
                abandoned, self._abandoned = self._abandoned, []
            time.sleep(_TICK_S)  # also lets an abandoned acquire land before its release
            for batch in abandoned:
                self._try(batch)
            if time.monotonic() - renewed_at >= RENEW_EVERY_S:
                renewed_at = time.monotonic()
                self.renew()

    def _try(self, batch: Batch) -> None:
        try:
            self._store.apply(batch)
        except CaudalError as error:
            logger.warning("A slot is left to expire: %s", error)


def with_new_holder(batch: Batch) -> Batch:
    holder = os.urandom(16)
    return replace(batch, leases=tuple([replace(lease, holder=holder) for lease in batch.leases]))


def _follow_up(leases: Iterable[Lease], action: LeaseAction, degraded: bool) -> Batch:
    steps = tuple([replace(lease, action=action) for lease in leases])
    return Batch(leases=steps, degradable=True, degraded=degraded)


def _leave_slots_to_the_parent() -> None:
    for keeper in _keepers:
        keeper._start_afresh()


_keepers: WeakSet[LeaseKeeper] = WeakSet()
os.register_at_fork(after_in_child=_leave_slots_to_the_parent)
