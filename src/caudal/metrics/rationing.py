"""Keeps a reader that polls from keeping a large store under a constant scan."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

SLOW_S = 0.5
REUSE_TIMES_AS_LONG = 9


class Rationed(Generic[T]):
    """Runs one scan at a time. A slow one's result is reused, so that it takes a tenth of the time at most."""

    _result: T

    def __init__(self, scan: Callable[[], T], timer: Callable[[], float] = time.monotonic) -> None:
        self._scan = scan
        self._timer = timer
        self._lock = threading.Lock()
        self._reuse_until = float("-inf")

    def __call__(self) -> T:
        with self._lock:
            if (started := self._timer()) >= self._reuse_until:
                self._result = self._scan()
                if (took := self._timer() - started) > SLOW_S:
                    self._reuse_until = started + took + took * REUSE_TIMES_AS_LONG
            return self._result
