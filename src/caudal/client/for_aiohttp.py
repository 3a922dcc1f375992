"""The adapter for aiohttp, as a client middleware."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from aiohttp import ClientHandlerType, ClientRequest, ClientResponse, ClientSession, ClientTimeout
from aiohttp.payload import BytesPayload, Payload

from .call import DEFAULT_TIMEOUT_S, Call, split_url
from .courier import Courier

# aiohttp's default is a total of 300 s, which would count the waits too.
TIMEOUT = ClientTimeout(total=None, sock_connect=30, sock_read=300)

_IN_MEMORY = (bytes, BytesPayload)


def paced_session(courier: Courier, settings: dict[str, Any]) -> ClientSession:
    def middleware(request: ClientRequest, handler: ClientHandlerType) -> Awaitable[ClientResponse]:
        return courier.deliver(_Call(request, handler))

    middlewares = (*settings.pop("middlewares", ()), middleware)
    return ClientSession(**{"timeout": TIMEOUT, **settings}, middlewares=middlewares)


class _Call(Call[ClientResponse]):
    def __init__(self, request: ClientRequest, handler: ClientHandlerType) -> None:
        self._request, self._handler = request, handler
        url = request.url
        self.method = request.method
        self.origin = url.scheme, url.raw_host or "", url.port
        self.path = url.raw_path
        self.resendable = isinstance(request.body, _IN_MEMORY)

    def has_authorization(self) -> bool:
        return "Authorization" in self._request.headers

    async def send(self, authorization: str | None) -> None:
        if authorization:
            self._request.headers["Authorization"] = authorization
        try:
            self.response = await self._handler(self._request)
        finally:
            if authorization:
                del self._request.headers["Authorization"]
        self.status = self.response.status

    def header(self, name: str) -> str:
        return ", ".join(self.response.headers.getall(name, ()))

    async def read(self) -> bytes:
        return await self.response.read()

    async def discard(self) -> None:
        self.response.release()
        await self._request.close()  # The interrupted upload must let go of the body.

    def rewind(self) -> bool:
        body = self._request.body  # Payloads rewind themselves, and know when they cannot.
        return not (isinstance(body, Payload) and body.consumed)

    def sleep(self, seconds: float) -> Awaitable[None]:
        return asyncio.sleep(seconds)

    def post(self, url: str, headers: dict[str, str], body: bytes) -> "_Post":
        return _Post(self._request, url, headers, body)


class _Post(_Call):
    """Goes through the session, as a middleware's handler is bound to its own request's settings."""

    def __init__(self, cause: ClientRequest, url: str, headers: dict[str, str], body: bytes) -> None:
        self._request, self._url, self._headers, self._body = cause, url, headers, body
        self.method, self.resendable = "POST", True
        self.origin, self.path = split_url(url)

    async def send(self, authorization: str | None) -> None:
        self.response = await self._request.session.post(
            self._url,
            headers=self._headers,
            data=self._body,
            ssl=self._request.ssl,
            timeout=ClientTimeout(total=DEFAULT_TIMEOUT_S),
            allow_redirects=False,
            raise_for_status=False,
            middlewares=(),
        )
        self.status = self.response.status

    async def discard(self) -> None:
        self.response.release()

    def rewind(self) -> bool:
        return True
