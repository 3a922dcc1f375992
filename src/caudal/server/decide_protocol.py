"""The decision service's connections. Nearly every answer is a yes with no body that waited for nothing.

That one is written as soon as the question is parsed, which spares it a task and the ASGI messages.
Any other goes uvicorn's usual way.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from caudal.asgi import encoded_headers
from caudal.http.visit import Visit
from caudal.server.decide import DecisionService
from caudal.server.protocol import HttpProtocol

_YES = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n%b\r\n\r\n"


class DecisionProtocol(HttpProtocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._service: DecisionService = self.app

    def on_headers_complete(self) -> None:
        service, parser = self._service, self.parser
        stays_open = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        if not stays_open or parser.should_upgrade() or self.flow.write_paused or self._is_busy():
            self.app = service
            return super().on_headers_complete()
        try:
            # Any method of ours leads to the socket, as uvicorn's `receive` does.
            asked = service.ask(self.scope, self.on_body)  # type: ignore[arg-type]
        except Exception as error:  # which the parser would pass off as a bad request
            self.app = partial(_fail, error)
            return super().on_headers_complete()
        if not isinstance(asked, Visit) or asked.pending or asked.refusal:
            self.app = partial(service.reply, asked)
            return super().on_headers_complete()
        lines = encoded_headers(service.gate.headers(asked), self.server_state.default_headers)
        self.transport.write(_YES % b"\r\n".join(map(b": ".join, lines)))
        return self._expect_another()

    def on_body(self, body: bytes) -> None:
        self._make_room()  # and nobody reads it

    def on_message_complete(self) -> None:
        pass


async def _fail(error: Exception, *_: object) -> None:
    raise error
