"""Checking a batch against the records, and knowing for how long the answer stands.

Before a writer commits, it puts its transaction's number in a file that every process maps. Checks that held
at that transaction hold until the number changes, and asking costs one read of memory. A writer that is
killed in between leaves a number that no reader reaches, so each goes to the records until the next commit.
"""

from __future__ import annotations

import mmap
from pathlib import Path

from caudal.engine.steps import NEVER_US, Batch
from caudal.stores.embedded.database import Database, Transaction
from caudal.stores.embedded.layout import live_record, record_expiry_us


class Checker:
    __slots__ = ("_records", "last_write")

    def __init__(self, records: Database, path: Path) -> None:
        self._records = records
        with path.open("a+b") as file:
            if not file.tell():
                file.write(bytes(8))
                file.flush()
            self.last_write = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")

    def found(self, batch: Batch, now_us: int) -> list[bytes | None] | None:
        """The checked records, if any check fails. Otherwise the batch gets a note that they held."""
        last_write, held_until_us = self.last_write[0], NEVER_US
        with self._records.read() as records:
            for key, expected, until_us in batch.checks:
                if (value := records.get(key)) is not None:
                    expiry_us, value = record_expiry_us(value), live_record(value, now_us)
                    if value is not None and expiry_us < until_us:
                        until_us = expiry_us
                if value != expected or now_us >= until_us:
                    return [live_record(records.get(key, b""), now_us) for key, _, _ in batch.checks]
                if until_us < held_until_us:
                    held_until_us = until_us
            if records.id() >= last_write:
                batch.held_in_transaction, batch.held_until_us = last_write, held_until_us
        return None

    def announce(self, writing: Transaction) -> None:
        self.last_write[0] = writing.id()
