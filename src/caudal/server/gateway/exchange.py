"""One HTTP request and its answer, streamed both ways at the pace of the slower side."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from http import HTTPStatus

from aiohttp import ClientError, StreamReader
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError, StreamWriter
from aiohttp.streams import EMPTY_PAYLOAD, EofStream

from caudal.asgi import Receive, Send
from caudal.server.gateway.headers import Head, for_caller
from caudal.server.gateway.upstream import Failure, Upstream

_UPSTREAM_ERRORS = (OSError, ClientError, HttpProcessingError, EofStream)
_BUFFER_BYTES = 64 * 1024
_LONGEST_HEADER_BYTES = 64 * 1024
# Most answers come sooner, and then need no second task to look after the caller.
_ATTEND_AFTER_S = 0.05


class Exchange:
    def __init__(self, upstream: Upstream, receive: Receive, send: Send) -> None:
        self._upstream, self._receive, self._send = upstream, receive, send
        self._attendant: asyncio.Task[None] | None = None
        self._failure: Failure | None = None
        self._sent_all = self._answered = self._caller_left = False

    async def relay(self, head: Head) -> None:
        try:
            connection = await self._upstream.connect()
        except _UPSTREAM_ERRORS as error:
            raise Failure.of_upstream(error) from error
        line, timer, reusable = connection.protocol, None, False
        assert line is not None
        try:
            self._send_head(line, head)
            if head.has_body:
                self._attend(line, head)
            else:
                timer = self._upstream.loop.call_later(_ATTEND_AFTER_S, self._attend, line, head)
            await self._pass_answer(line)
            reusable = self._sent_all
        except _UPSTREAM_ERRORS as error:
            if not self._caller_left:
                failure = self._failure or Failure.of_upstream(error)
                failure.too_late = self._answered
                raise failure from failure.__cause__
        finally:
            if timer:
                timer.cancel()
            if self._attendant:
                self._attendant.cancel()
            if reusable:
                connection.release()
            else:
                line.abort()
                connection.close()

    def _send_head(self, line: ResponseHandler, head: Head) -> None:
        line.set_response_params(
            skip_payload=head.method == b"HEAD",
            read_until_eof=True,
            auto_decompress=False,
            read_bufsize=_BUFFER_BYTES,
            max_field_size=_LONGEST_HEADER_BYTES,
        )
        headers = b"\r\n".join(map(b": ".join, head.headers))
        text = b"%b %b HTTP/1.1\r\n%b\r\n\r\n" % (head.method, head.target, headers)
        self._upstream.loop.call_soon(_write, line, text)  # system calls together too; see `Gateway`
        self._sent_all = not head.has_body

    async def _pass_answer(self, line: ResponseHandler) -> None:
        answer, body = await line.read()
        while 100 <= answer.code < 200 and answer.code != 101:
            answer, body = await line.read()
        if not 200 <= answer.code < 600:
            raise HttpProcessingError(code=answer.code)
        headers = for_caller(answer.code, answer.raw_headers)
        self._answered = True
        await self._send({"type": "http.response.start", "status": answer.code, "headers": headers})
        more = True
        while more:
            chunk = body.read_nowait()
            if not chunk and not body.at_eof():
                chunk = await self._wait_for_more(line, body, answer.headers.get("content-type", ""))
            if self._failure:  # our cutting the line is not the end of the body
                raise ConnectionAbortedError
            more = not body.at_eof()
            if not more and isinstance(line.exception(), OSError):
                framed = answer.chunked or "content-length" in answer.headers or body is EMPTY_PAYLOAD
                if not framed:  # aiohttp takes even a reset for the end of such a body
                    raise ConnectionResetError
            await self._send({"type": "http.response.body", "body": chunk, "more_body": more})

    async def _wait_for_more(self, line: ResponseHandler, body: StreamReader, content_type: str) -> bytes:
        if not line.connected:  # at a malformed chunk aiohttp hangs up, and does not tell the body
            raise ConnectionResetError
        try:
            async with asyncio.timeout(self._upstream.timeout_s):
                return await body.readany()
        except TimeoutError:
            if not content_type.lower().startswith("text/event-stream"):
                raise
            return b""  # events may rest for as long as the line is open

    def _attend(self, line: ResponseHandler, head: Head) -> None:
        self._attendant = asyncio.create_task(self._attend_caller(line, head))

    async def _attend_caller(self, line: ResponseHandler, head: Head) -> None:
        """Pass the body on, then wait. If either side gives up, cutting the line is what stops `relay`."""
        try:
            if head.has_body:
                with suppress(ConnectionError):  # the upstream may have answered without reading it all
                    await self._pass_body(line, head.chunked)
            try:
                async with asyncio.timeout(self._upstream.timeout_s):
                    await self._wait_until_caller_leaves()
            except TimeoutError:
                if not self._answered:
                    raise
                await self._wait_until_caller_leaves()
        except TimeoutError as error:
            self._failure = Failure.of_upstream(error)
        except Failure as failure:
            self._failure = failure
        self._sent_all = False
        if line.transport:
            line.transport.abort()

    async def _pass_body(self, line: ResponseHandler, chunked: bool) -> None:
        writer = StreamWriter(line, self._upstream.loop)
        writer.chunked = chunked
        while not self._sent_all:
            try:
                async with asyncio.timeout(self._upstream.timeout_s):
                    message = await self._receive()
            except TimeoutError:
                raise Failure(HTTPStatus.REQUEST_TIMEOUT, "The request's body stopped arriving.") from None
            if message["type"] == "http.disconnect":
                self._caller_left = True
                return
            async with asyncio.timeout(self._upstream.timeout_s):
                await (writer.write if message["more_body"] else writer.write_eof)(message["body"])
            self._sent_all = not message["more_body"]

    async def _wait_until_caller_leaves(self) -> None:
        while not self._caller_left:
            self._caller_left = (await self._receive())["type"] == "http.disconnect"


def _write(line: ResponseHandler, text: bytes) -> None:
    if line.transport and not line.transport.is_closing():  # or whoever reads the answer is told so
        line.transport.write(text)
