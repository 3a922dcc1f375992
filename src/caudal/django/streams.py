"""A streaming response keeps its slots until it ends, however it ends."""

from __future__ import annotations

import weakref
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from functools import partial
from threading import Thread
from typing import Any

from caudal.http.visit import Visit


def leave_after(response: Any, visit: Visit) -> None:
    chunks = response._iterator  # `streaming_content` refers to the response, which would delay the finalizer
    response.streaming_content = _relayed_async(chunks, visit) if response.is_async else _relayed(chunks, visit)
    response._resource_closers.append(partial(visit.gate.leave, visit))  # for a stream that is cut short
    # Django never closes a response that other middleware replaces, or whose caller hangs up on its way out.
    weakref.finalize(response, _leave_in_a_thread, visit).atexit = False


def _relayed(chunks: Iterable[bytes], visit: Visit) -> Iterator[bytes]:
    try:
        yield from chunks
    except Exception:
        visit.gate.leave(visit)
        raise
    visit.gate.leave(visit)


async def _relayed_async(chunks: AsyncIterable[bytes], visit: Visit) -> AsyncIterator[bytes]:
    try:
        async for chunk in chunks:
            yield chunk
    except Exception:
        await visit.gate.leave_async(visit)
        raise
    await visit.gate.leave_async(visit)


def _leave_in_a_thread(visit: Visit) -> None:
    """The collector may run while its own thread is inside the store. That is why the relays have no `finally`."""
    if visit.holds_slots:
        Thread(target=visit.gate.leave, args=[visit], name="caudal-leave", daemon=True).start()
