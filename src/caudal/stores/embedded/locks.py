"""The locks around LMDB's transactions. A killed process never leaves one taken."""

from __future__ import annotations

import fcntl
import sys
import threading
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

Lock = AbstractContextManager[object, None]

# Linux frees LMDB's own lock when its holder dies. Elsewhere LMDB uses semaphores, which stay taken.
LMDB_LOCKS_RECOVER = sys.platform == "linux"


class FileLock:
    """Excludes threads and processes alike. Its holder may take it again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._threads = threading.RLock()
        self._held: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as taking:
            taking.enter_context(self._threads)
            if not self._held:
                file = taking.enter_context(self._path.open("ab"))
                fcntl.flock(file, fcntl.LOCK_EX)
                taking.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a child may hold the descriptor open
            self._held.append(taking.pop_all())

    def __exit__(self, *_: object) -> None:
        self._held.pop().close()


def transaction_locks(folder: Path) -> tuple[Lock, Lock]:
    """One to hold around a decision, and one around any other transaction.

    A child that is forked in the middle of a transaction could never close its copy of the handle, so a fork
    takes both. They are two so that no decision waits for a disk. Off Linux they stand in for LMDB's lock.
    """
    if LMDB_LOCKS_RECOVER:
        return threading.RLock(), threading.RLock()
    both = FileLock(folder / "use.lock")
    return both, both
