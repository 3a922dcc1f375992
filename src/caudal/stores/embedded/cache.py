"""Records as this process last read them, with no delay on a change.

Before a writer commits, it puts its transaction's number in a file that every process maps. A copy read
at or after that transaction is current, and checking costs one read of memory. A writer that is killed in
between leaves a number that no copy reaches, so readers go to the record file until the next commit.
"""

from __future__ import annotations

import mmap
import sys
from pathlib import Path

from caudal.stores.embedded.database import Database, Transaction

_MOST_KEPT = 32_768
_LARGEST_KEPT = 1024


class RecordCache(dict[bytes, bytes | None]):
    __slots__ = ("_records", "last_write", "read_at")

    def __init__(self, records: Database, path: Path) -> None:
        self._records = records
        self.read_at = sys.maxsize  # the oldest transaction that a copy comes from
        with path.open("a+b") as file:
            if not file.tell():
                file.write(bytes(8))
                file.flush()
            self.last_write = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")

    def __missing__(self, key: bytes) -> bytes | None:
        if len(self) >= _MOST_KEPT:
            self.forget()
        with self._records.read() as transaction:
            stored = transaction.get(key)
            if stored is None or len(stored) <= _LARGEST_KEPT:
                self[key] = stored
                if self.read_at == sys.maxsize:
                    self.read_at = transaction.id()
        return stored

    def forget(self) -> None:
        self.clear()
        self.read_at = sys.maxsize

    def announce(self, writing: Transaction) -> None:
        self.last_write[0] = writing.id()
