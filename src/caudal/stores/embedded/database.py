"""One LMDB file, opened so that a killed process never leaves it locked."""

from __future__ import annotations

import fcntl
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from threading import RLock
from typing import TypeAlias

import lmdb

from caudal.stores.embedded.layout import FIRST_ENGINE_KEY

Transaction: TypeAlias = "lmdb.Transaction[bytes]"
Begin = Callable[[], AbstractContextManager[Transaction]]

# Linux frees LMDB's lock when its holder dies. Elsewhere LMDB uses semaphores, which stay taken.
LMDB_LOCKS_RECOVER = sys.platform == "linux"
_LOCK_FILE_BYTES = 256 << 10  # room for some 4,000 readers at once
_SCAN_CHUNK = 256


class Database:
    read: Begin
    write: Begin

    def __init__(self, path: Path, map_bytes: int, in_use: RLock, *, synced: bool) -> None:
        self.path = path
        self.in_use = in_use  # held around any transaction but a decision's
        self.lock_path = lock_path(path)
        self.writes_through_map = LMDB_LOCKS_RECOVER and not synced
        if LMDB_LOCKS_RECOVER:
            allocate(self.lock_path, _LOCK_FILE_BYTES)
        self.env = env = lmdb.open(
            str(path),
            map_size=map_bytes,
            subdir=False,
            mode=0o660,
            sync=synced,
            metasync=synced,
            writemap=self.writes_through_map,
            readahead=False,
            lock=LMDB_LOCKS_RECOVER,
            lib_version=0,  # two file formats are bundled
        )
        if LMDB_LOCKS_RECOVER:
            self.write = partial(env.begin, None, None, True)
            # Readers pin old pages, which a file that changes with every request cannot afford.
            self.read = env.begin if synced else self.write
        else:
            self.read = self.write = partial(_write_under_file_lock, env, self.lock_path)

    def last_commit(self, reading: Transaction) -> int:
        """The number of the commit that a `read` sees. A writer's own number is one more."""
        return reading.id() - (self.read is self.write)

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        """In short transactions, so that decisions go on meanwhile."""
        start = prefix or FIRST_ENGINE_KEY
        while True:
            with self.in_use, self.read() as transaction:
                chunk = list(islice(entries_from(transaction, start, prefix), _SCAN_CHUNK))
            yield from chunk
            if len(chunk) < _SCAN_CHUNK:
                return
            start = chunk[-1][0] + b"\x00"
            os.sched_yield()  # LMDB's lock is not fair: let a waiting process have it


def entries_from(transaction: Transaction, start: bytes, prefix: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
    cursor = transaction.cursor()
    entries = iter(cursor if cursor.set_range(start) else ())
    return takewhile(lambda entry: entry[0].startswith(prefix), entries) if prefix else entries


def lock_path(path: Path) -> Path:
    return path.with_name(f"{path.name}-lock")


def allocate(path: Path, size: int) -> None:
    """Claim real blocks: writing through a sparse map to a full disk kills the process with SIGBUS."""
    with path.open("ab") as file:
        os.posix_fallocate(file.fileno(), 0, size)


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Excludes threads and processes alike. The kernel releases it when the holder dies."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a child has the descriptor too


@contextmanager
def _write_under_file_lock(env: lmdb.Environment, path: Path) -> Iterator[Transaction]:
    with file_lock(path), env.begin(write=True) as transaction:
        yield transaction
