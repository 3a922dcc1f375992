"""uvicorn's protocols, with what a server that faces the internet needs besides.

A request's head must be small and come promptly, and however a connection ends, its ticket is released.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import httptools
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from uvicorn.server import ServerState

from caudal.server.connections import Ticket

MAX_HEAD_BYTES = 64 * 1024
MAX_PIPELINED = 256  # uvicorn would queue any number
_MOST_HELD_BYTES = 16 * 1024


class HttpProtocol(HttpToolsProtocol):
    def __init__(
        self,
        config: Config,
        server: ServerState,
        state: dict[str, Any],
        timeout_s: float,
        app: Any,
        ticket: Ticket,
    ) -> None:
        super().__init__(config, server, state)
        self.app = ticket.refusal or app
        self.ws_protocol_class = self._new_websocket  # type: ignore[assignment]
        self._release = ticket.release
        self._timeout_s = timeout_s
        self._head_due_s = 0.0  # on the loop's clock; 0 while no head is awaited
        self._timer: asyncio.TimerHandle | None = None
        self._room = MAX_HEAD_BYTES  # what may still come before a head ends or a body moves on
        self._answering: RequestResponseCycle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._outbox = _Outbox(transport, self.loop)
        self._hurry_if_idle()

    def eof_received(self) -> None:
        self._outbox.flush()

    def shutdown(self) -> None:
        self._outbox.flush()
        super().shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        self._release()
        if self._timer:
            self._timer.cancel()
        # uvicorn tells only the last of pipelined requests, and the one being answered would keep its slots.
        if self._answering and not self._answering.response_complete:
            self._answering.disconnected = True
            self._answering.message_event.set()
        self._answering = None
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._outbox.flush()
        self._unset_keepalive_if_required()
        while data:
            piece = data[: self._room]
            self._room -= len(piece)
            try:
                self.parser.feed_data(piece)
                data = data[len(piece) :]
            except httptools.HttpParserError:
                return self._close_with(400)
            except httptools.HttpParserUpgrade as upgrade:
                return self._upgrade(data[upgrade.args[0] :])
            if not self._room:
                return self._close_with(431)
            if len(self.pipeline) > MAX_PIPELINED:
                return self.transport.close()
        return self._hurry_if_idle()

    def on_headers_complete(self) -> None:
        self._make_room()
        self._head_due_s = 0
        super().on_headers_complete()
        self.headers = []  # or trailers would join the scope's headers, after the limits have read them

    def on_body(self, body: bytes) -> None:
        self._make_room()
        super().on_body(body)

    def _should_upgrade(self) -> bool:
        return True  # uvicorn then leaves every such request to `_upgrade`

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        cycle.transport = self._outbox = _Outbox(self.transport, self.loop)  # type: ignore[assignment]
        super()._start_asgi_task(cycle, app)

    def _upgrade(self, rest: bytes) -> None:
        headers = list(self.scope["headers"])
        if self.scope["method"] == "CONNECT" or self._is_busy():
            self._close_with(400)
        elif any(name == b"upgrade" and value.lower() == b"websocket" for name, value in headers):
            self.handle_websocket_upgrade()
        else:
            # Java and curl offer h2c, and the parser then skips the body. So it reads them again, without.
            lines = [b"%b: %b\r\n" % header for header in headers if header[0] != b"upgrade"]
            start = b"%b %b HTTP/1.1\r\n" % (self.scope["method"].encode(), self.url)
            self.parser = httptools.HttpRequestParser(self)
            self.data_received(b"".join([start, *lines, b"\r\n", rest]))

    def _new_websocket(self, **arguments: Any) -> WebSocketProtocol:
        protocol = WebSocketProtocol(**arguments)
        protocol.app, protocol.release = self.app, self._release
        return protocol

    def _is_busy(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _make_room(self) -> None:
        self._room = MAX_HEAD_BYTES

    def _hurry_if_idle(self) -> None:
        if not self._head_due_s and not self._is_busy():
            self._head_due_s = self.loop.time() + self._timeout_s
        if self._head_due_s and not self._timer:
            soonest_s = self.loop.time() + min(self._timeout_s, self.timeout_keep_alive)  # of any later deadline
            self._timer = self.loop.call_at(min(self._head_due_s, soonest_s), self._close_if_overdue)

    def _close_if_overdue(self) -> None:
        """The timer is left to run when a head comes, as setting a new one for each would cost more."""
        self._timer = None
        if self._head_due_s > self.loop.time():
            self._hurry_if_idle()
        elif self._head_due_s:
            self.transport.close()

    def _close_with(self, status: int) -> None:
        if not self.transport.is_closing() and not (self._is_busy() and self.cycle.response_started):
            self.transport.write(STATUS_LINE[status] + b"content-length: 0\r\nconnection: close\r\n\r\n")
        self.transport.close()


class _Outbox:
    """Holds an answer's first two writes for one turn of the loop, so that a short answer is one system call."""

    __slots__ = ("_held", "_loop", "_transport", "_writes")

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._held, self._writes = b"", 0

    def write(self, data: bytes) -> None:
        self._writes += 1
        if self._writes > 2 or len(data) > _MOST_HELD_BYTES:
            self.flush()
            self._transport.write(data)
        elif self._held:
            self._held += data
        else:
            self._held = data
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self._transport.is_closing():
            self._transport.write(held)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class WebSocketProtocol(WebSocketsSansIOProtocol):
    """It takes the connection over, so the HTTP protocol never hears of its end."""

    release: Callable[[], None]

    def connection_lost(self, exc: Exception | None) -> None:
        self.release()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        # After the caller's close frame uvicorn would raise, and end the drain.
        if not self.transport.is_closing():
            super().shutdown()
