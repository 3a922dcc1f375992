"""The adapter for aiohttp, as a client middleware."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from aiohttp import ClientHandlerType, ClientRequest, ClientResponse, ClientSession, ClientTimeout
from aiohttp.payload import BytesPayload, Payload

from .call import DEFAULT_TIMEOUT_S, Call, split_url
from .courier import Courier
from .hints import Header

# aiohttp's default is a total of 300 s, which would count the waits too.
TIMEOUT = ClientTimeout(total=None, sock_connect=30, sock_read=300)


def paced_session(courier: Courier, settings: dict[str, Any]) -> ClientSession:
    async def middleware(request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
        return (await courier.deliver(_Call(request, handler)))[0]

    middlewares = (*settings.pop("middlewares", ()), middleware)
    return ClientSession(**{"timeout": TIMEOUT, **settings}, middlewares=middlewares)


class _Call(Call[ClientResponse]):
    def __init__(self, request: ClientRequest, handler: ClientHandlerType) -> None:
        self._request, self._handler = request, handler
        url = request.url
        self.method = request.method
        self.origin = url.scheme, url.raw_host or "", url.port
        self.path = url.raw_path
        self.resendable = type(body := request.body) is bytes or isinstance(body, BytesPayload)

    def has_authorization(self) -> bool:
        return "Authorization" in self._request.headers

    async def send(self, authorization: str | None) -> tuple[ClientResponse, int, Header]:
        if authorization:
            self._request.headers["Authorization"] = authorization
        try:
            response = await self._handler(self._request)
        finally:
            if authorization:
                del self._request.headers["Authorization"]
        return _reply(response)

    async def read(self, response: ClientResponse) -> bytes:
        return await response.read()

    async def rewind(self) -> bool:
        body = self._request.body  # Payloads rewind themselves, and know when they cannot.
        return not (isinstance(body, Payload) and body.consumed)

    async def discard(self, response: ClientResponse) -> None:
        response.release()
        await self._request.close()  # The interrupted upload must let go of the body.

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

    async def send(self, authorization: str | None) -> tuple[ClientResponse, int, Header]:
        response = await self._request.session.post(
            self._url,
            headers=self._headers,
            data=self._body,
            ssl=self._request.ssl,
            timeout=ClientTimeout(total=DEFAULT_TIMEOUT_S),
            allow_redirects=False,
            raise_for_status=False,
            middlewares=(),
        )
        return _reply(response)

    async def rewind(self) -> bool:
        return True

    async def discard(self, response: ClientResponse) -> None:
        response.release()


def _reply(response: ClientResponse) -> tuple[ClientResponse, int, Header]:
    lines = response.headers.getall
    return response, response.status, lambda name: ", ".join(lines(name, ()))
