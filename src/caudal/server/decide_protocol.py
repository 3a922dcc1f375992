"""The decision service's connections. Nearly every answer is a yes that has no body and waited for nothing.

That one is written without a task or ASGI messages, and any other goes uvicorn's usual way. A turn of the loop
reads every connection, then decides, then writes, as Python runs much slower between system calls.
"""

from __future__ import annotations

import asyncio
from functools import partial
from weakref import WeakKeyDictionary

from uvicorn.server import ServerState

from caudal.asgi import encoded_headers
from caudal.http.visit import Visit
from caudal.server.decide import DecisionService
from caudal.server.protocol import HttpProtocol

_YES = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n%b\r\n\r\n"

_due_by_server = WeakKeyDictionary[ServerState, "list[DecisionProtocol]"]()


class DecisionProtocol(HttpProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._service: DecisionService = self.app
        self._due = _due_by_server.setdefault(self.server_state, [])  # the connections to answer in this turn
        self._is_due = False

    def on_message_begin(self) -> None:
        if self._is_due:  # a pipelined question is about to take its place in the parser
            self._answer_all([self])
        if self.scope:  # the rest since the last question is over, and this head gets its own time
            self._head_due_s = 0
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self.parser
        usual = parser.should_keep_alive() and parser.get_http_version() == "1.1" and self.url.startswith(b"/")
        if not usual or parser.should_upgrade() or self.flow.write_paused or self._is_busy():
            return self._leave_to_uvicorn(self._service)
        if not self._due:
            self.loop.call_soon(self._answer_all, self._due)
        self._due.append(self)
        self._is_due = True
        self._make_room()
        self.headers = []  # or trailers would join the question
        self._head_due_s = self.loop.time() + self.timeout_keep_alive  # in place of uvicorn's keep-alive timer
        return None

    def on_body(self, body: bytes) -> None:
        self._make_room()  # and nobody reads it

    def on_message_complete(self) -> None:
        pass

    def shutdown(self) -> None:
        self._answer_all([self])
        super().shutdown()

    @staticmethod
    def _answer_all(due: list[DecisionProtocol]) -> None:
        connections, due[:] = due[:], []
        for transport, yes in [(connection.transport, connection._decide()) for connection in connections]:
            if yes:
                transport.write(yes)

    def _decide(self) -> bytes | None:
        """The yes to write, unless the question is answered in another way."""
        is_due, self._is_due = self._is_due, False
        if not is_due or self.transport.is_closing():
            return None
        try:
            # Any method of ours leads to the socket, as uvicorn's `receive` does.
            asked = self._service.ask(self.scope, self.on_body)  # type: ignore[arg-type]
        except Exception as error:
            self._leave_to_uvicorn(partial(_fail, error))
            return None
        if not isinstance(asked, Visit) or asked.pending or asked.refusal:
            self._leave_to_uvicorn(partial(self._service.reply, asked))
            return None
        lines = encoded_headers(self._service.gate.headers(asked), self.server_state.default_headers)
        return _YES % b"\r\n".join(map(b": ".join, lines))

    def _leave_to_uvicorn(self, app: object) -> None:
        self.app = app
        try:
            super().on_headers_complete()
        except Exception:  # a URL that it cannot read, which the parser is no longer there to catch
            self._close_with(400)


async def _fail(error: Exception, *_: object) -> None:
    raise error
