"""Async calls. One thread does their I/O, and takes all who are waiting on each trip.

Waking it costs half as much as a trip, so a caller with nobody to share one uses an open connection from its own
loop if it can. Either way nothing blocks a loop, not even DNS or TLS; a stalled loop cannot pass for a stalled
Redis; a cancelled caller cancels nobody else; and no connection is tied to a loop that may close.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from caudal.engine.steps import Batch, Outcome
from caudal.stores.redis.background import Background, PerProcess
from caudal.stores.redis.script import Result

BATCHES_PER_TRIP = 1024
_IDLE_S = 1.0

_Answer = tuple[asyncio.Future[Result], Result]


class Batcher(PerProcess):
    def __init__(
        self,
        apply_all: Callable[[Sequence[Batch]], list[Result]],
        apply_on_loop: Callable[[Batch], Awaitable[Result | None]],
    ) -> None:
        self._apply_all, self._apply_on_loop = apply_all, apply_on_loop
        self._thread = Background("caudal-redis")
        super().__init__()

    def _start_afresh(self) -> None:
        self._waiting: SimpleQueue[tuple[Batch, asyncio.Future[Result]]] = SimpleQueue()
        self._callers, self._last_was_alone = 0, False  # only hints, so threads may race for them

    async def apply(self, batch: Batch, may_use_loop: bool) -> Outcome:
        # The first of a burst is alone too, and does better to wait for the rest.
        alone, self._last_was_alone = self._last_was_alone and not self._callers, not self._callers
        self._callers += 1
        try:
            result = await self._apply_on_loop(batch) if alone and may_use_loop else None
            if result is None:
                future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
                self._waiting.put((batch, future))
                self._thread.keep_running(self._make_trip)
                result = await future
        finally:
            self._callers -= 1
        if isinstance(result, Outcome):
            return result
        raise result

    def _make_trip(self) -> bool:
        try:
            calls = [self._waiting.get(timeout=_IDLE_S)]
        except Empty:
            return False
        calls += [self._waiting.get() for _ in range(min(self._waiting.qsize(), BATCHES_PER_TRIP - 1))]
        batches, futures = zip(*calls, strict=True)
        try:
            results = self._apply_all(batches)
        except Exception as error:  # or its callers would wait for ever
            results = [error] * len(batches)
        by_loop: defaultdict[asyncio.AbstractEventLoop, list[_Answer]] = defaultdict(list)
        for answer in zip(futures, results, strict=True):
            by_loop[answer[0].get_loop()].append(answer)
        for loop, answers in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_deliver, answers)
        return True


def _deliver(answers: list[_Answer]) -> None:
    for future, result in answers:
        if not future.done():  # or it was cancelled
            future.set_result(result)
