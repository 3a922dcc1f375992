"""Answering by `on_store_failure` while Redis is down."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from caudal.engine.meters import Meter, State
from caudal.engine.steps import Batch, LeaseAction, Outcome, Write
from caudal.errors import StoreUnavailable
from caudal.limiter.standby import Standby
from caudal.policy.model import FailureMode
from caudal.stores import ClockNs, Finding

if TYPE_CHECKING:
    from caudal.stores.redis import RedisStore


class ResilientStore:
    """Redis, with an answer for each decision that it cannot make. All else raises `StoreUnavailable`."""

    def __init__(self, redis: RedisStore, mode: FailureMode, standby: Standby, clock_ns: ClockNs) -> None:
        self._redis = redis
        self._mode = mode
        self._standby = standby
        self._clock_ns = clock_ns

    @property
    def degraded(self) -> bool:
        """Whether Redis, or one of its shards, is down. Asking does no I/O."""
        return self._redis.degraded

    def apply(self, batch: Batch) -> Outcome:
        if not batch.degraded:
            try:
                outcome = self._redis.apply(batch)
            except StoreUnavailable:
                if not batch.degradable:
                    raise
            else:
                if self._mode == "local" and (news := self._standby.news_in(batch, outcome)):
                    self._standby.take_note(news)
                return outcome
        return self._without_redis(batch)

    async def apply_async(self, batch: Batch) -> Outcome:
        if not batch.degraded:
            try:
                outcome = await self._redis.apply_async(batch)
            except StoreUnavailable:
                if not batch.degradable:
                    raise
            else:
                if self._mode == "local" and (news := self._standby.news_in(batch, outcome)):
                    await self._standby.take_note_async(news)
                return outcome
        if self._mode == "local":
            await self._standby.open_async()
        return self._without_redis(batch)

    def scan_counters(self, prefix: bytes) -> Iterator[tuple[bytes, State]]:
        return self._redis.scan_counters(prefix)

    def scan_leases(self, prefix: bytes) -> Iterator[tuple[bytes, int]]:
        return self._redis.scan_leases(prefix)

    def scan_records(self, prefix: bytes) -> Iterator[Write]:
        return self._redis.scan_records(prefix)

    def inspect(self) -> list[Finding]:
        return self._redis.inspect()

    def close(self) -> None:
        self._redis.close()
        self._standby.close()

    def _without_redis(self, batch: Batch) -> Outcome:
        now_us = self._clock_ns() // 1000
        if self._mode == "deny":
            outcome = _nothing_done(batch, now_us)
            outcome.unavailable = True
        elif _follows_up(batch) and not (batch.degraded and self._mode == "local"):
            outcome = _nothing_done(batch, now_us)  # what it follows was not counted on this host
        elif self._mode == "local":
            outcome = self._standby.apply(batch)
        else:
            outcome = _as_if_fresh(batch, now_us)
        outcome.degraded = True
        return outcome


def _follows_up(batch: Batch) -> bool:
    corrects = any(not isinstance(operation, Meter) for _, operation, _ in batch.charges)
    return corrects or any(lease.action in (LeaseAction.RENEW, LeaseAction.RELEASE) for lease in batch.leases)


def _nothing_done(batch: Batch, now_us: int) -> Outcome:
    return Outcome(now_us, False, [0] * (len(batch.charges) + len(batch.leases)), [None] * len(batch.charges))


def _as_if_fresh(batch: Batch, now_us: int) -> Outcome:
    if any(now_us >= until_us for _, _, until_us in batch.checks):  # a ban or grant in the plan has run out
        return Outcome(now_us, False, [], [], [value for _, value, _ in batch.checks])
    taken = [operation.take(None, now_us, amount) for _, operation, amount in batch.charges]
    rooms = [room for room, _ in taken] + [lease.ceiling for lease in batch.leases]
    return Outcome(now_us, True, rooms, [None if batch.dry_run else state for _, state in taken])
