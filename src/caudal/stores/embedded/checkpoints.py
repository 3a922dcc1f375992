"""Long quotas are copied into the record file, so that a reboot costs them only the last few seconds."""

from __future__ import annotations

import atexit
import logging
import threading
from collections.abc import Callable
from itertools import islice

import lmdb

from caudal.engine.steps import LINGER_US
from caudal.stores.embedded.database import Database, Transaction, entries_from
from caudal.stores.embedded.layout import CHECKPOINT, NUMBER, counter_expiry_us, encode_record

logger = logging.getLogger("caudal")

EVERY_S = 2.0
_CHUNK = 256

# Deletes some expired records, in step with the number about to be written.
Sweep = Callable[[Transaction, int], None]


class Checkpointer:
    """Saves soon after a long quota changes, off the caller's thread. While none does, it has no thread."""

    def __init__(self, databases: Callable[[], tuple[Database, Database]], sweep: Sweep) -> None:
        self._databases, self._sweep = databases, sweep
        self._timer: threading.Timer | None = None
        self._saving: threading.Thread | None = None

    def mark(self, hot: Transaction, key: bytes) -> None:
        hot.put(CHECKPOINT + key, b"")
        if not (self._timer and self._timer.is_alive()):  # a forked child has the timer but not its thread
            self._timer = threading.Timer(EVERY_S, self._save)
            self._timer.daemon = True
            self._timer.start()
            _unsaved.add(self)

    def flush(self) -> None:
        if timer := self._timer:
            timer.cancel()
            timer.join()
        if self._saving and self._saving is not threading.current_thread() and self._saving.is_alive():
            self._saving.join()
        if self in _unsaved:
            self._save()
            self._saving = None

    def _save(self) -> None:
        self._saving, self._timer = threading.current_thread(), None
        _unsaved.discard(self)
        try:
            _save_marked(*self._databases(), self._sweep)
        except (lmdb.Error, OSError) as error:
            logger.error("Long quotas were not checkpointed: %s. Check the disk under CAUDAL_STORE.", error)


def _save_marked(records: Database, counters: Database, sweep: Sweep) -> None:
    """Checkpoint every counter that is marked, whichever process marked it."""
    start = CHECKPOINT
    while True:
        # The record lock comes first, so that an older copy can never overwrite a newer one.
        with records.in_use, records.write() as durable:
            with counters.read() as hot:
                marks = [mark for mark, _ in islice(entries_from(hot, start, CHECKPOINT), _CHUNK)]
                states = [hot.get(mark.removeprefix(CHECKPOINT)) for mark in marks]
            sweep(durable, len(marks))
            for mark, state in zip(marks, states, strict=True):
                if state is None:
                    durable.delete(mark)
                else:
                    durable.put(mark, encode_record(state, counter_expiry_us(state) + LINGER_US))
        with counters.in_use, counters.write() as hot:
            for mark, state in zip(marks, states, strict=True):
                if hot.get(mark.removeprefix(CHECKPOINT)) == state:
                    hot.delete(mark)
        if len(marks) < _CHUNK:
            return
        start = marks[-1] + b"\x00"


def size(records: Database) -> int:
    return sum(len(key) + len(stored) for key, stored in records.scan(CHECKPOINT))


def restore(records: Database, counters: Database) -> None:
    with counters.write() as hot:
        for key, stored in records.scan(CHECKPOINT):
            hot.put(key.removeprefix(CHECKPOINT), stored[NUMBER.size :])


_unsaved: set[Checkpointer] = set()


@atexit.register
def _flush_before_exit() -> None:
    for checkpointer in list(_unsaved):
        checkpointer.flush()
