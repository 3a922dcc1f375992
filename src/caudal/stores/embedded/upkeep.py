"""Expiry and disk space, seen to a little at a time by the calls that add keys."""

from __future__ import annotations

import logging
from collections.abc import Callable
from itertools import islice

from caudal.engine.steps import LINGER_US
from caudal.stores.embedded import leases
from caudal.stores.embedded.database import Database, Transaction, allocate, bytes_in_use, entries_from
from caudal.stores.embedded.files import COUNTER_MAP_BYTES, HEADROOM_BYTES
from caudal.stores.embedded.layout import (
    CHECKPOINT,
    FIRST_ENGINE_KEY,
    LEASE_DEADLINE,
    SWEEP_KEY,
    counter_expiry_us,
    record_expiry_us,
)

logger = logging.getLogger("caudal")

CAPACITY_BYTES = COUNTER_MAP_BYTES - (32 << 20)
# Looking at three keys for each one added keeps the dead to about a third of the file.
_LOOKS_PER_KEY = 3
_KEYS_PER_SWEEP = 32


class CounterUpkeep:
    def __init__(self) -> None:
        self.full = False
        self._keys_until_sweep = 0  # so that even a process that adds one key does its share
        self._allocated_bytes = 0

    def has_room_for_key(self, counters: Database, transaction: Transaction, now_us: int) -> bool:
        """Call it for each key that is added."""
        self._keys_until_sweep -= 1
        if self._keys_until_sweep > 0:
            return not self.full
        self._keys_until_sweep = _KEYS_PER_SWEEP
        cutoff_us = now_us if self.full else now_us - LINGER_US
        _sweep(transaction, LEASE_DEADLINE, counter_expiry_us, cutoff_us, _KEYS_PER_SWEEP * _LOOKS_PER_KEY)
        full = not self._make_room(counters, transaction)
        if full and not self.full:
            logger.error(
                "%s is full, or its disk is. New callers share one overflow counter until keys expire. "
                "Free some space, or set CAUDAL_STORE to a larger disk or to Redis.",
                counters.path,
            )
        self.full = full
        return not full

    def _make_room(self, counters: Database, transaction: Transaction) -> bool:
        live_bytes = bytes_in_use(transaction)
        if counters.writes_through_map and live_bytes + HEADROOM_BYTES > self._allocated_bytes:
            wanted_bytes = min(live_bytes + 2 * HEADROOM_BYTES, COUNTER_MAP_BYTES)
            try:
                allocate(counters.path, wanted_bytes)
            except OSError:
                return live_bytes + HEADROOM_BYTES // 2 < counters.path.stat().st_blocks * 512
            self._allocated_bytes = wanted_bytes
        return live_bytes < CAPACITY_BYTES


def sweep_records(transaction: Transaction, now_us: int, written: int) -> None:
    _sweep(transaction, CHECKPOINT, record_expiry_us, now_us, 8 * (written + 1))


def _sweep(
    transaction: Transaction, first: bytes, expiry_us: Callable[[bytes], int], cutoff_us: int, looks: int
) -> None:
    """Delete what has expired among the next few keys. All processes move one shared cursor."""
    entries = list(islice(entries_from(transaction, transaction.get(SWEEP_KEY, first)), looks + 1))
    transaction.put(SWEEP_KEY, entries.pop()[0] if len(entries) > looks else first)
    for key, stored in entries:
        if key >= FIRST_ENGINE_KEY or key.startswith(CHECKPOINT):
            if expiry_us(stored) <= cutoff_us:
                transaction.delete(key)
        elif key.startswith(LEASE_DEADLINE) and leases.deadline_us(key) <= cutoff_us:
            leases.drop(transaction, key)
