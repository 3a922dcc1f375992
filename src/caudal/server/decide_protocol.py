"""The decision service's connections. Nearly every answer is a yes that has no body and waited for nothing.

That one is written without a task or ASGI messages, and any other goes uvicorn's usual way. A turn of the loop
reads every connection, then decides, then writes: with system calls in between, deciding takes twice as long.
"""

from __future__ import annotations

import asyncio
from functools import partial

from caudal.asgi import encoded_headers
from caudal.http.visit import Visit
from caudal.server.decide import DecisionService
from caudal.server.protocol import HttpProtocol

_YES = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n%b\r\n\r\n"


class DecisionProtocol(HttpProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._service: DecisionService = self.app
        self._answer_is_due = False

    def on_message_begin(self) -> None:
        if self._answer_is_due:  # a pipelined question is about to take its place in the parser
            self._answer()
        if self.scope:  # the rest since the last question is over, and this head gets its own time
            self._head_due_s = 0
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        usual = (
            self.parser.should_keep_alive() and self.parser.get_http_version() == "1.1" and self.url[:1] == b"/"
        )
        if not usual or self.parser.should_upgrade() or self.flow.write_paused or self._is_busy():
            return self._leave_to_uvicorn(self._service)
        self._answer_is_due = True
        self._expect_another()
        self.loop.call_soon(self._answer)
        return None

    def on_body(self, body: bytes) -> None:
        self._make_room()  # and nobody reads it

    def on_message_complete(self) -> None:
        pass

    def shutdown(self) -> None:
        self._answer()
        super().shutdown()

    def _answer(self) -> None:
        is_due, self._answer_is_due = self._answer_is_due, False
        if not is_due or self.transport.is_closing():
            return None
        try:
            # Any method of ours leads to the socket, as uvicorn's `receive` does.
            asked = self._service.ask(self.scope, self.on_body)  # type: ignore[arg-type]
        except Exception as error:
            return self._leave_to_uvicorn(partial(_fail, error))
        if not isinstance(asked, Visit) or asked.pending or asked.refusal:
            return self._leave_to_uvicorn(partial(self._service.reply, asked))
        lines = encoded_headers(self._service.gate.headers(asked), self.server_state.default_headers)
        return self._new_outbox().write(_YES % b"\r\n".join(map(b": ".join, lines)))

    def _leave_to_uvicorn(self, app: object) -> None:
        self.app = app
        try:
            super().on_headers_complete()
        except Exception:  # a URL that it cannot read, which the parser is no longer there to catch
            self._close_with(400)


async def _fail(error: Exception, *_: object) -> None:
    raise error
