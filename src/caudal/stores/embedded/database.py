"""One LMDB file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import TypeAlias

import lmdb

from caudal.stores.embedded import locks
from caudal.stores.embedded.layout import FIRST_ENGINE_KEY

Transaction: TypeAlias = "lmdb.Transaction[bytes]"
Begin = Callable[[], Transaction]

_LOCK_FILE_BYTES = 256 << 10  # room for some 4,000 readers at once
_SCAN_CHUNK = 256


class Database:
    def __init__(self, path: Path, map_bytes: int, in_use: locks.Lock, *, synced: bool) -> None:
        self.path = path
        self.in_use = in_use  # held around any transaction but a decision's
        self.writes_through_map = locks.LMDB_LOCKS_RECOVER and not synced
        if locks.LMDB_LOCKS_RECOVER:
            allocate(lock_path(path), _LOCK_FILE_BYTES)
        self.env = env = lmdb.open(
            str(path),
            map_size=map_bytes,
            subdir=False,
            mode=0o660,
            sync=synced,
            metasync=synced,
            writemap=self.writes_through_map,
            readahead=False,
            lock=locks.LMDB_LOCKS_RECOVER,
            lib_version=0,  # two file formats are bundled
        )
        self.write: Begin = partial(env.begin, None, None, True)
        # Readers pin old pages, which a file that changes with every request cannot afford.
        self.read: Begin = env.begin if synced else self.write

    def scan(
        self, prefix: bytes, each_chunk: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> Iterator[tuple[bytes, bytes]]:
        """In short transactions, so that decisions go on meanwhile."""
        start = prefix or FIRST_ENGINE_KEY
        while True:
            with self.in_use, each_chunk(), self.read() as transaction:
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


def bytes_in_use(transaction: Transaction) -> int:
    pages = transaction.stat()
    return (pages["branch_pages"] + pages["leaf_pages"]) * pages["psize"]


def lock_path(path: Path) -> Path:
    return path.with_name(f"{path.name}-lock")


def allocate(path: Path, size: int) -> None:
    """Claim real blocks: writing through a sparse map to a full disk kills the process with SIGBUS."""
    with path.open("ab") as file:
        os.posix_fallocate(file.fileno(), 0, size)
