"""The store itself. Making one does no I/O, so a program can start while Redis is down."""

from __future__ import annotations

import logging
import time
from collections.abc import Awaitable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace
from redis.exceptions import OutOfMemoryError

from caudal.engine.keys import overflow_key
from caudal.engine.meters import Replacement, State
from caudal.engine.steps import NEVER_US, Batch, Outcome, Write
from caudal.errors import CaudalError, StoreFault
from caudal.stores import ClockNs, Finding
from caudal.stores.redis.batcher import Batcher
from caudal.stores.redis.cluster import Cluster
from caudal.stores.redis.health import examine
from caudal.stores.redis.keyspace import COUNTER, FORMAT, FORMAT_KEY, NUMBER, RECORD, SLOTS, STATE, Keyspace
from caudal.stores.redis.script import Result, Script
from caudal.stores.redis.sentinel import Sentinels
from caudal.stores.redis.server import Server
from caudal.stores.redis.url import parse_url

logger = logging.getLogger("caudal")

_KINDS = {"": Server, "sentinel": Sentinels, "cluster": Cluster}
_KEYS_PER_SCAN = 500
_SAY_FULL_EVERY_S = 300


class RedisStore:
    """`clock_ns` takes the place of the server's clock, for tests. A bad URL raises ValueError."""

    def __init__(self, url: str, namespace: str, timeout_s: float, clock_ns: ClockNs | None = None) -> None:
        location = parse_url(url)
        self._keyspace = Keyspace(namespace)
        self._server = _KINDS[location.kind](location, Script(self._keyspace, clock_ns), timeout_s)
        self._batcher = Batcher(self._apply_all, self._server.apply_on_loop)
        self._format_checked = False
        self._say_full_at = 0.0

    @property
    def degraded(self) -> bool:
        """Whether a primary is known to be down."""
        return self._server.degraded

    def apply(self, batch: Batch) -> Outcome:
        (result,) = self._apply_all((batch,))
        if isinstance(result, Outcome):
            return result
        raise result

    def apply_async(self, batch: Batch) -> Awaitable[Outcome]:
        return self._batcher.apply(batch, may_use_loop=self._format_checked)

    def scan_counters(self, prefix: bytes) -> Iterator[tuple[bytes, State]]:
        now_us = self._now_us()
        for key, stored in self._scan(COUNTER, prefix, "GET"):
            state = STATE.unpack(stored)
            if now_us < state[0] + state[1]:
                yield key, state

    def scan_leases(self, prefix: bytes) -> Iterator[tuple[bytes, int]]:
        yield from self._scan(SLOTS, prefix, "ZCOUNT", f"({self._now_us()}", "+inf")

    def scan_records(self, prefix: bytes) -> Iterator[Write]:
        now_us = self._now_us()
        for key, stored in self._scan(RECORD, prefix, "GET"):
            (expires_us,) = NUMBER.unpack_from(stored)
            if now_us < expires_us and key != FORMAT_KEY:
                yield Write(key, stored[NUMBER.size :], expires_us)

    def inspect(self) -> list[Finding]:
        try:
            self._now_us()
            return [finding for node in self._server.primaries(afresh=True) for finding in examine(node)]
        except CaudalError as error:
            return [Finding("error", str(error))]

    def close(self) -> None:
        self._server.close()

    def _apply_all(self, batches: Sequence[Batch]) -> list[Result]:
        if not self._format_checked:
            self._check_format()
        results = self._server.apply_all(batches, False)
        if OutOfMemoryError in map(type, results):
            turned_away = [index for index, result in enumerate(results) if type(result) is OutOfMemoryError]
            again = self._apply_while_full([batches[index] for index in turned_away])
            for index, result in zip(turned_away, again, strict=True):
                results[index] = result
        return results

    def _apply_while_full(self, batches: list[Batch]) -> list[Result]:
        """Known callers keep their counters, which take no more room. New ones share an overflow counter."""
        if time.monotonic() >= self._say_full_at:
            self._say_full_at = time.monotonic() + _SAY_FULL_EVERY_S
            logger.error(
                "Redis is full. New callers share one overflow counter until keys expire. Raise maxmemory."
            )
        looks = self._server.apply_all([Batch(charges=batch.charges, dry_run=True) for batch in batches], True)
        return self._server.apply_all(list(map(_overflowing, batches, looks)), True)

    def _check_format(self) -> None:
        claim = Batch(checks=((FORMAT_KEY, None, NEVER_US),), writes=(Write(FORMAT_KEY, FORMAT),))
        (result,) = self._server.apply_all([claim], True)
        if isinstance(result, Outcome):  # a failure is left for the caller's own batch to meet
            if result.found and (found := result.found[0] or b"") != FORMAT:
                raise StoreFault(
                    f"This namespace has format {found.decode()} in Redis, and this Caudal reads format "
                    f"{FORMAT.decode()}. Upgrade Caudal, or choose another namespace."
                )
            self._format_checked = True

    def _now_us(self) -> int:
        return self.apply(Batch(checks=((FORMAT_KEY, FORMAT, NEVER_US),), dry_run=True)).now_us

    def _scan(self, kind: bytes, prefix: bytes, read: str, *arguments: str) -> Iterator[tuple[bytes, Any]]:
        """Each key, with what the command `read` says of it, unless that is nothing."""
        server, pattern = self._server, self._keyspace.pattern(kind, prefix)
        for node in server.primaries(afresh=True):
            cursor, last_page = None, set[bytes]()
            while cursor != b"0":
                (page,) = server.send(node, [("SCAN", cursor or 0, "MATCH", pattern, "COUNT", _KEYS_PER_SCAN)])
                cursor, names = node.checked(page)
                # When its table shrinks, SCAN goes back over a little of what it has just given.
                names, last_page = list(set(names) - last_page), set(names)
                replies = server.send(node, [(read, name, *arguments) for name in names])
                for name, reply in zip(names, replies, strict=True):
                    if node.checked(reply):
                        yield self._keyspace.key(name), reply


def _overflowing(batch: Batch, look: Result) -> Batch:
    if batch.dry_run or isinstance(look, Exception):
        return batch
    charges = [
        (key if state or isinstance(operation, Replacement) else overflow_key(key), operation, amount)
        for (key, operation, amount), state in zip(batch.charges, look.states, strict=True)
    ]
    return replace(batch, charges=tuple(charges))
