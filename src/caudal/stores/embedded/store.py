"""Applying a batch to the two files.

A batch that changes records takes the record file's lock, then the counter file's. Any other only reads
records, so decisions never wait for a disk.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from heapq import merge
from itertools import groupby
from pathlib import Path
from sys import getswitchinterval, setswitchinterval
from typing import Self

import lmdb

from caudal.engine.keys import overflow_key
from caudal.engine.meters import State
from caudal.engine.steps import Batch, LeaseAction, Outcome, Write
from caudal.errors import StoreFault
from caudal.stores import ClockNs, Finding
from caudal.stores.embedded import checkpoints, leases
from caudal.stores.embedded.database import Database, Transaction, bytes_in_use
from caudal.stores.embedded.files import Databases, Files
from caudal.stores.embedded.layout import (
    FORMAT,
    LEASE_DEADLINE,
    decode_state,
    encode_record,
    encode_state,
    live_record,
    record_expiry_us,
)
from caudal.stores.embedded.upkeep import CAPACITY_BYTES, CounterUpkeep, sweep_records

# LMDB lets go of the GIL in every call. Beside a CPU-bound thread we would wait Python's usual 5 ms to get
# it back, with every other process queued on our lock. So for as long as we hold the lock, we ask sooner.
_HURRIED_SWITCH_S = 0.00002
_ALREADY_HURRIED_S = 2 * _HURRIED_SWITCH_S  # Python rounds what it is given


class EmbeddedStore:
    def __init__(self, folder: Path, clock_ns: ClockNs = time.time_ns) -> None:
        self._folder = folder
        self._clock_ns = clock_ns
        self._upkeep = CounterUpkeep()
        self._temporary: weakref.finalize[[Path, int], Self] | None = None
        self._closed = False
        with self._faults():
            self._files = Files.at(folder)
            self._files.open()
        self._checkpointer = checkpoints.Checkpointer(
            self._files.both, lambda durable, written: sweep_records(durable, clock_ns() // 1000, written)
        )

    @classmethod
    def throwaway(cls, clock_ns: ClockNs = time.time_ns) -> Self:
        """The store behind `memory://`. It is deleted when closed, or when its process ends."""
        folder = Path(tempfile.mkdtemp(prefix="caudal-"))
        store = cls(folder, clock_ns)
        store._temporary = weakref.finalize(store, _remove_unless_forked, folder, os.getpid())
        return store

    def apply(self, batch: Batch, durable: Transaction | None = None) -> Outcome:
        if (batch.writes or batch.leases) and durable is None and _changes_records(batch):
            return self._apply_with_records(batch)
        try:
            databases = self._files.databases or self._files.open()
            with self._files.deciding:
                now_us, hot, usual_switch_s = self._clock_ns() // 1000, None, getswitchinterval()
                setswitchinterval(_HURRIED_SWITCH_S)
                try:
                    checker = databases.checker
                    unsure = batch.held_in_transaction != checker.last_write[0] or now_us >= batch.held_until_us
                    if unsure and batch.checks and (found := checker.found(batch, now_us)):
                        return Outcome(now_us, False, [], [], found)
                    hot = databases.counters.write()
                    outcome = _charge_alone(batch, hot, now_us) or self._charge(
                        batch, databases.counters, hot, durable or hot, now_us
                    )
                    hot.commit()
                    return outcome
                except BaseException:
                    if hot:
                        hot.abort()
                    raise
                finally:
                    if usual_switch_s > _ALREADY_HURRIED_S:  # else another store's thread will restore it
                        setswitchinterval(usual_switch_s)
        except (lmdb.Error, OSError) as error:
            raise self._fault(error) from error

    async def apply_async(self, batch: Batch) -> Outcome:
        if (batch.writes or batch.leases) and _changes_records(batch):
            import asyncio  # slow to load, for programs that never need it

            return await asyncio.to_thread(self.apply, batch)
        return self.apply(batch)

    def _apply_with_records(self, batch: Batch) -> Outcome:
        with self._faults():
            databases = self._databases()
            with databases.records.in_use, databases.records.write() as durable:
                databases.records.env.reader_check()  # a killed reader would pin old pages for ever
                outcome = self.apply(batch, durable)
                if batch.writes and outcome.allowed and not batch.dry_run:
                    _write(durable, batch, outcome.now_us)
                    databases.checker.announce(durable)
                return outcome

    def _charge(
        self, batch: Batch, counters: Database, hot: Transaction, durable: Transaction, now_us: int
    ) -> Outcome:
        allowed, rooms, changes = True, [], []
        for key, operation, amount in batch.charges:
            state = decode_state(stored) if (stored := hot.get(key)) else None
            room, after = operation.take(state, now_us, amount)
            # A step that only looks adds no key, but while the store is full it must look where others count.
            adds_key = not stored and (after or self._upkeep.full) and not batch.dry_run
            if adds_key and not self._upkeep.has_room_for_key(counters, hot, now_us):
                state = decode_state(stored) if (stored := hot.get(key := overflow_key(key))) else None
                room, after = operation.take(state, now_us, amount)
            if room < amount:
                allowed = allowed and operation.shadow
                after = operation.refuse(state, now_us, amount)
            rooms.append(room)
            changes.append((key, operation, state, after, room < amount))
        if batch.leases:
            allowed = self._lease(batch, counters, hot, durable, now_us, rooms, allowed)

        states = []
        for key, operation, state, after, refused in changes:
            if (allowed or refused) and after is not state and not batch.dry_run:
                if state := after:
                    hot.put(key, encode_state(state))
                else:
                    hot.delete(key)
                if operation.durable and not self._temporary:
                    self._checkpointer.mark(hot, key)
            states.append(state)
        return Outcome(now_us, allowed, rooms, states)

    def _lease(
        self,
        batch: Batch,
        counters: Database,
        hot: Transaction,
        durable: Transaction,
        now_us: int,
        rooms: list[int],
        allowed: bool,
    ) -> bool:
        """Adds the leases' rooms, and applies them if the whole batch is allowed."""
        fitting = []
        for lease in batch.leases:
            transaction = durable if lease.durable else hot
            rooms.append(leases.room(transaction, lease, now_us))
            if lease.action is not LeaseAction.ACQUIRE or rooms[-1] > 0:
                fitting.append((transaction, lease))
            elif not lease.shadow:
                allowed = False
        for transaction, lease in fitting if allowed and not batch.dry_run else ():
            if lease.action is LeaseAction.ACQUIRE:
                self._upkeep.has_room_for_key(counters, hot, now_us)
            leases.apply(transaction, lease, now_us)
        return allowed

    def scan_counters(self, prefix: bytes) -> Iterator[tuple[bytes, State]]:
        now_us = self._clock_ns() // 1000
        with self._faults():
            for key, stored in self._databases().counters.scan(prefix, self._hurrying):
                state = decode_state(stored)
                if now_us < state[0] + state[1]:
                    yield key, state

    def scan_leases(self, prefix: bytes) -> Iterator[tuple[bytes, int]]:
        now_us = self._clock_ns() // 1000
        with self._faults():
            entries = merge(*(database.scan(LEASE_DEADLINE + prefix) for database in self._files.both()))
            held = (leases.set_key(key) for key, _ in entries if now_us < leases.deadline_us(key))
            for key, holders in groupby(held):
                yield key, sum(1 for _ in holders)

    def scan_records(self, prefix: bytes) -> Iterator[Write]:
        now_us = self._clock_ns() // 1000
        with self._faults():
            for key, stored in self._databases().records.scan(prefix):
                if (value := live_record(stored, now_us)) is not None:
                    yield Write(key, value, record_expiry_us(stored))

    def inspect(self) -> list[Finding]:
        with self._faults():
            counters = self._databases().counters
            with counters.in_use, counters.read() as hot:
                share = bytes_in_use(hot) / CAPACITY_BYTES
        message = f"Embedded store at {self._folder}, format {FORMAT.decode()}, counters {share:.0%} full."
        return [Finding("ok" if share < 0.9 else "warning", message)]

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._checkpointer.flush()
            self._files.release()
            if self._temporary:
                self._temporary()

    def _databases(self) -> Databases:
        return self._files.databases or self._files.open()

    @contextmanager
    def _hurrying(self) -> Iterator[None]:
        """What `apply` does about the GIL, for a scan that holds the same lock."""
        with self._files.deciding:
            usual_switch_s = getswitchinterval()
            setswitchinterval(_HURRIED_SWITCH_S)
            try:
                yield
            finally:
                if usual_switch_s > _ALREADY_HURRIED_S:
                    setswitchinterval(usual_switch_s)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except (lmdb.Error, OSError) as error:
            raise self._fault(error) from error

    def _fault(self, error: Exception) -> StoreFault:
        advice = "Set CAUDAL_STORE to a writable folder on a local disk with free space, or to a Redis URL."
        if isinstance(error, lmdb.LockError):  # LMDB locks one byte for each reader, at its process id
            advice = (
                "A process in another container has it open under the same process id. "
                "Let the containers share a PID namespace, or set CAUDAL_STORE to a Redis URL."
            )
        return StoreFault(f"The store at {self._folder} cannot be used: {error}. {advice}")


def _charge_alone(batch: Batch, hot: Transaction, now_us: int) -> Outcome | None:
    """The commonest batch is one known counter, which has no other steps to wait for. None for any other."""
    if len(batch.charges) == 1 and not (batch.leases or batch.dry_run):
        key, operation, amount = batch.charges[0]
        if not operation.durable and (stored := hot.get(key)):
            room, after = operation.take(state := decode_state(stored), now_us, amount)
            if after and room >= amount:
                hot.put(key, encode_state(after))
                return Outcome(now_us, True, [room], [after])
            if room < amount and operation.refuse(state, now_us, amount) is state:
                return Outcome(now_us, operation.shadow, [room], [state])
    return None


def _changes_records(batch: Batch) -> bool:
    return bool(batch.writes) or any(lease.durable for lease in batch.leases)


def _write(durable: Transaction, batch: Batch, now_us: int) -> None:
    sweep_records(durable, now_us, len(batch.writes))
    for write in batch.writes:
        if write.value is None:
            durable.delete(write.key)
        else:
            durable.put(write.key, encode_record(write.value, write.expires_us))


def _remove_unless_forked(folder: Path, creator_pid: int) -> None:
    if os.getpid() == creator_pid:
        shutil.rmtree(folder, ignore_errors=True)
