"""One WebSocket, relayed message by message. The caller is accepted only once the upstream has accepted."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from websockets import ConnectionClosed, InvalidStatus, Request, Response, WebSocketException
from websockets.asyncio.client import ClientConnection
from websockets.client import ClientProtocol
from websockets.frames import CloseCode
from websockets.uri import WebSocketURI

from caudal.asgi import Receive, Send
from caudal.server.gateway.headers import Head, Lines, for_caller
from caudal.server.gateway.upstream import Failure, Upstream

MAX_MESSAGE_BYTES = 16 * 1024 * 1024  # uvicorn's limit too
# These two describe a close, but may not be sent in one.
_SENDABLE: dict[int, int] = {
    CloseCode.NO_STATUS_RCVD: CloseCode.NORMAL_CLOSURE,
    CloseCode.ABNORMAL_CLOSURE: CloseCode.GOING_AWAY,
}


class _Handshake(ClientProtocol):
    """Asks with the caller's own target and headers."""

    def __init__(self, head: Head, subprotocols: list[Any]) -> None:
        target = WebSocketURI(secure=False, host="", port=80, path=head.target.decode(), query="")
        super().__init__(target, subprotocols=subprotocols or None, max_size=MAX_MESSAGE_BYTES)
        self._headers = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]

    def connect(self) -> Request:
        request = super().connect()
        del request.headers["Host"]
        request.headers.update(self._headers)
        return request


async def relay_websocket(
    upstream: Upstream, head: Head, subprotocols: list[str], receive: Receive, send: Send
) -> None:
    await receive()  # websocket.connect
    line = ClientConnection(_Handshake(head, subprotocols), ping_interval=None, max_queue=1)
    try:
        transport = await upstream.connect_unpooled(line)
    except OSError as error:
        raise Failure.of_upstream(error) from error
    try:
        if denial := await _shake_hands(line, receive, upstream.timeout_s):
            await _pass_denial(denial, send)
        else:
            await _converse(line, receive, send, upstream.timeout_s)
    finally:
        transport.abort()


async def _shake_hands(line: ClientConnection, receive: Receive, timeout_s: float) -> Response | None:
    async def hang_up_with_caller() -> None:
        await receive()
        line.transport.abort()

    watch = asyncio.create_task(hang_up_with_caller())
    try:
        async with asyncio.timeout(timeout_s):
            await line.handshake(user_agent_header=None)
    except InvalidStatus as denial:
        return denial.response
    except (OSError, WebSocketException) as error:
        raise Failure.of_upstream(error) from error
    finally:
        watch.cancel()
    return None


async def _pass_denial(response: Response, send: Send) -> None:
    status = response.status_code
    await send({"type": "websocket.http.response.start", "status": status, "headers": _headers_of(response)})
    await send({"type": "websocket.http.response.body", "body": bytes(response.body)})


async def _converse(line: ClientConnection, receive: Receive, send: Send, timeout_s: float) -> None:
    assert line.response
    await send(
        {"type": "websocket.accept", "subprotocol": line.subprotocol, "headers": _headers_of(line.response)}
    )
    to_caller = asyncio.create_task(_pass_to_caller(line, send))
    try:
        while (message := await receive())["type"] == "websocket.receive":
            with suppress(ConnectionClosed):  # the other direction tells the caller
                async with asyncio.timeout(timeout_s):
                    await line.send(message["text"] if "text" in message else message["bytes"])
    except TimeoutError:  # the upstream has stopped reading
        return await send({"type": "websocket.close", "code": CloseCode.GOING_AWAY})
    finally:
        to_caller.cancel()
    code: int = message["code"]
    return await line.close(_SENDABLE.get(code, code), message.get("reason") or "")


async def _pass_to_caller(line: ClientConnection, send: Send) -> None:
    with suppress(OSError):  # the caller has left
        with suppress(ConnectionClosed):
            async for message in line:
                await send({"type": "websocket.send", "text" if isinstance(message, str) else "bytes": message})
        code = line.close_code or CloseCode.ABNORMAL_CLOSURE
        await send({"type": "websocket.close", "code": _SENDABLE.get(code, code), "reason": line.close_reason})


def _headers_of(response: Response) -> Lines:
    lines = [(name.encode(), value.encode("latin-1")) for name, value in response.headers.raw_items()]
    return for_caller(response.status_code, lines)
