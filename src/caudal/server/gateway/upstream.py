"""Where the upstream is, connections to it, and what it means when they fail.

aiohttp's pool and parser are used without its session, which would add headers, resend a PUT and halve the speed.
"""

from __future__ import annotations

import asyncio
import ssl
from contextlib import suppress
from http import HTTPStatus

from aiohttp import ClientRequest, ClientTimeout, TCPConnector
from aiohttp.connector import Connection
from yarl import URL

from caudal.errors import CallError

# Shorter than servers keep an idle connection (gunicorn: 2 s), as a request lost to that race is not sent again.
_KEEP_IDLE_S = 1.0
_MOST_CONNECT_S = 10.0


class Failure(Exception):
    """The gateway must answer by itself, unless the upstream's answer has begun."""

    too_late = False

    def __init__(self, status: HTTPStatus, detail: str) -> None:
        self.status, self.detail = status, detail

    @classmethod
    def of_upstream(cls, error: Exception) -> Failure:
        if isinstance(error, TimeoutError):
            failure = cls(HTTPStatus.GATEWAY_TIMEOUT, "The upstream did not answer in time.")
        else:
            failure = cls(HTTPStatus.BAD_GATEWAY, "The upstream gave no complete answer.")
        failure.__cause__ = error
        return failure


class Upstream:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url = _parse(url)
        self.authority = (self._url.host_port_subcomponent or "").encode()
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        self.timeout_s = timeout_s
        self._pool = TCPConnector(limit=0, keepalive_timeout=_KEEP_IDLE_S, ssl=self._tls or True)
        self.loop = asyncio.get_running_loop()  # kept, as asking for it is a system call on Python 3.11
        self._destination = ClientRequest("GET", self._url, loop=self.loop)
        self._connect_timeout = ClientTimeout(connect=min(timeout_s, _MOST_CONNECT_S))

    async def connect(self) -> Connection:
        while True:
            connection = await self._pool.connect(self._destination, [], self._connect_timeout)
            self._forbid_reading_ahead(connection.transport)
            if not (connection.protocol and connection.protocol.should_close and not connection.closed):
                return connection
            connection.close()  # it spoke while idle, and that is no answer to this caller

    async def connect_unpooled(self, protocol: asyncio.Protocol) -> asyncio.Transport:
        async with asyncio.timeout(self.timeout_s):
            transport, _ = await self.loop.create_connection(
                lambda: protocol, self._url.raw_host or "", self._url.port or 0, ssl=self._tls
            )
        self._forbid_reading_ahead(transport)
        return transport

    async def close(self) -> None:
        await self._pool.close()

    def _forbid_reading_ahead(self, transport: asyncio.Transport | None) -> None:
        """uvloop drops what it has not decrypted when the upstream hangs up."""
        if self._tls and transport:
            transport.set_read_buffer_limits(1, 0)  # type: ignore[attr-defined]


def _parse(text: str) -> URL:
    with suppress(ValueError):
        url = URL(text)
        if url.scheme in ("http", "https") and url.host and url.path_qs == "/" and "@" not in text:
            return url
    # The URL is not repeated, as it may hold a password.
    raise CallError("--upstream takes a scheme, a host and a port and no more, like http://127.0.0.1:3000.")
