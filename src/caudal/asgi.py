"""Middleware for any ASGI app: `app = RateLimitMiddleware(app, limiter=limiter)`."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from msgspec import Struct

from caudal.http.gate import Gate
from caudal.http.headers import Headers
from caudal.http.refusals import Response
from caudal.http.request import AsgiRequest
from caudal.http.visit import VISIT, Visit
from caudal.limiter import Limiter
from caudal.wsgi import answer_errors_of

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

# The messages that begin an answer, and the status of those that carry none.
_OPENERS = {
    "http.response.start": 0,
    "websocket.http.response.start": 0,
    "websocket.accept": 101,
    "websocket.close": 403,
}


class RateLimitMiddleware:
    def __init__(self, app: App, limiter: Limiter | None = None) -> None:
        self.app = app
        self.gate = Gate(limiter or Limiter())
        answer_errors_of(app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gate = self.gate
        if scope["type"] not in ("http", "websocket") or (VISIT in scope and gate.has_seen(scope)):
            return await self.app(scope, receive, send)
        visit = gate.check(AsgiRequest(scope, receive))
        if visit.pending:
            await visit.pending
        exchange = _Exchange(visit, receive, send)
        try:
            if visit.refusal:
                await exchange.refuse(visit.refusal)
            else:
                await self.app(scope, exchange.receive if visit.wants_status else receive, exchange.send)
        except Exception as error:
            if error is not exchange.answered_error:
                if exchange.opened or not (refusal := gate.answer_for(visit, error)):
                    raise
                await exchange.refuse(refusal)
        finally:
            if visit.holds_slots:
                await gate.leave_async(visit)
            scope.pop(VISIT, None)  # the visit holds the scope, and a cycle would wait for the collector


class _Exchange(Struct):
    """Stands between the app and the server for one request."""

    _visit: Visit
    _receive: Receive
    _send: Send
    opened: bool = False
    answered_error: BaseException | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._visit.wants_status = False  # a caller who hangs up is given nothing back
        return message

    async def send(self, message: Message) -> None:
        visit = self._visit
        if not self.opened and message["type"] in _OPENERS:
            self.opened = True
            status = message.get("status") or _OPENERS[message["type"]]
            # A framework sends its 500 while it is still handling the exception, and only then lets it go.
            if status == 500 and (refusal := visit.gate.answer_for(visit, sys.exception())):
                self.answered_error = sys.exception()
                return await self.refuse(refusal)
            if visit.wants_status:
                await visit.gate.answered_async(visit, status)
            if visit.decisions and not visit.refusal:
                message = {
                    **message,
                    "headers": encoded_headers(visit.gate.headers(visit), message.get("headers", ())),
                }
        elif self.answered_error:
            return None
        elif visit.holds_slots and message["type"] == "http.response.body" and not message.get("more_body"):
            # Before the last bytes, so that the caller's next request finds the slot free.
            await visit.gate.leave_async(visit)
        return await self._send(message)

    async def refuse(self, refusal: Response) -> None:
        if self._visit.wants_status:
            await self._visit.gate.answered_async(self._visit, refusal.status)
        await send_response(self._visit.request.raw, self._send, refusal)


async def send_response(scope: Scope, send: Send, response: Response) -> None:
    kind = "http.response"
    if scope["type"] == "websocket":
        kind = "websocket.http.response"
        if kind not in (scope.get("extensions") or ()):  # the server will answer 403
            return await send({"type": "websocket.close", "code": 1013})
    await send({"type": f"{kind}.start", "status": response.status, "headers": encoded_headers(response.headers)})
    return await send({"type": f"{kind}.body", "body": response.body})


def encoded_headers(headers: Headers, after: Iterable[tuple[bytes, bytes]] = ()) -> list[tuple[bytes, bytes]]:
    lines = list(after)
    for name, value in headers:
        lines.append((name.encode(), value.encode()))
    return lines
