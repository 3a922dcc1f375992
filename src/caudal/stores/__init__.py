"""Stores apply a batch of steps atomically. They know no policy and no HTTP."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Literal, Protocol

from msgspec import Struct

from caudal.engine.meters import State
from caudal.engine.steps import Batch, Outcome, Write

ClockNs = Callable[[], int]


class Finding(Struct, frozen=True):
    """One line of `caudal check` about the live store."""

    level: Literal["ok", "warning", "error"]
    message: str


class Store(Protocol):
    """`caudal.engine.steps` says what applying a batch means.

    Scans give what has not expired, in no set order, and never hold up decisions for long.
    """

    def apply(self, batch: Batch) -> Outcome: ...

    async def apply_async(self, batch: Batch) -> Outcome: ...

    def scan_counters(self, prefix: bytes) -> Iterator[tuple[bytes, State]]: ...

    def scan_leases(self, prefix: bytes) -> Iterator[tuple[bytes, int]]:
        """Each set of slots, with its number of holders."""

    def scan_records(self, prefix: bytes) -> Iterator[Write]: ...

    def inspect(self) -> list[Finding]: ...

    def close(self) -> None: ...
