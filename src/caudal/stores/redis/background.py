"""Threads that run only while there is work, and state that a forked child must not inherit."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from weakref import WeakSet

logger = logging.getLogger("caudal")


class PerProcess:
    """`_start_afresh` runs when the object is made, and again in each forked child."""

    def __init__(self) -> None:
        self._start_afresh()
        _everything.add(self)

    def _start_afresh(self) -> None:
        raise NotImplementedError


class Background(PerProcess):
    def __init__(self, name: str) -> None:
        self._name = name
        super().__init__()

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._running = self._wanted = False

    def keep_running(self, step: Callable[[], bool]) -> None:
        """Have a thread call `step` at least once more, and then for as long as it returns true."""
        self._wanted = True
        if not self._running:
            with self._lock:
                if not self._running:
                    threading.Thread(target=self._run, args=(step,), name=self._name, daemon=True).start()
                    self._running = True

    def _run(self, step: Callable[[], bool]) -> None:
        while True:
            self._wanted = False
            try:
                if step():
                    continue
            except Exception:
                logger.exception("%s failed. The next call starts it again.", self._name)
            with self._lock:
                self._running = False  # before the last look, so that no request falls between the two
                if not self._wanted:
                    return
                self._running = True


def _after_fork() -> None:
    for each in _everything:
        each._start_afresh()


_everything: WeakSet[PerProcess] = WeakSet()
os.register_at_fork(after_in_child=_after_fork)
