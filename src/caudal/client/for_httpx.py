"""The adapter for httpx and httpx2, which have the same shape and separate classes.

It wraps the client's private `_send_single_request`, because no public hook will do: `transport=` turns
off environment proxies, and `send` covers a whole chain of redirects, of which only one hop was refused.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from types import ModuleType
from typing import Any

import anyio

from .call import DEFAULT_PORTS, Call, rewinder, run_blocking, sleep_blocking
from .courier import Courier
from .hints import Header


def paced_client(library: ModuleType, courier: Courier, settings: dict[str, Any]) -> Any:
    client = library.Client(**settings)
    send = client._send_single_request

    async def send_once(request: Any) -> Any:
        return send(request)

    def deliver(request: Any) -> Any:
        return run_blocking(courier.deliver(_Call(library, send_once, request)))[0]

    client._send_single_request = deliver
    return client


def paced_async_client(library: ModuleType, courier: Courier, settings: dict[str, Any]) -> Any:
    client = library.AsyncClient(**settings)
    send_once = client._send_single_request

    async def deliver(request: Any) -> Any:
        return (await courier.deliver(_AsyncCall(library, send_once, request)))[0]

    client._send_single_request = deliver
    return client


class _Call(Call[Any]):
    def __init__(self, library: ModuleType, send_once: Callable[[Any], Awaitable[Any]], request: Any) -> None:
        self._library, self._send_once, self._request = library, send_once, request
        url = request.url
        self.method = request.method
        self.origin = url.scheme, url.raw_host.decode("ascii"), url.port or DEFAULT_PORTS.get(url.scheme)
        self.path = url.raw_path.partition(b"?")[0].decode("ascii")
        in_memory = isinstance(request.stream, library.ByteStream)
        self._rewinds = [] if in_memory else [rewinder(source) for source in _sources(request.stream)]
        self.resendable = in_memory or None not in self._rewinds

    def has_authorization(self) -> bool:
        return "Authorization" in self._request.headers

    async def send(self, authorization: str | None) -> tuple[Any, int, Header]:
        if authorization:
            self._request.headers["Authorization"] = authorization
        try:
            response = await self._send_once(self._request)
        finally:
            if authorization:
                self._request.headers.pop("Authorization", None)
        return response, response.status_code, partial(_header, response.headers.raw)

    async def rewind(self) -> bool:
        for rewind in filter(None, self._rewinds):
            rewind()
        stream = self._request.stream
        if self.resendable and hasattr(stream, "_stream"):
            self._request.stream = type(stream)(stream._stream)  # httpx2 reads a stream only once.
        return self.resendable

    def post(self, url: str, headers: dict[str, str], body: bytes) -> "_Call":
        timeout = {"timeout": self._request.extensions.get("timeout", {})}
        request = self._library.Request("POST", url, headers=headers, content=body, extensions=timeout)
        return type(self)(self._library, self._send_once, request)

    async def read(self, response: Any) -> bytes:
        try:
            return bytes(response.read())
        finally:
            response.close()

    async def discard(self, response: Any) -> None:
        response.close()

    def sleep(self, seconds: float) -> Awaitable[None]:
        return sleep_blocking(seconds)


class _AsyncCall(_Call):
    async def read(self, response: Any) -> bytes:
        try:
            return bytes(await response.aread())
        finally:
            await response.aclose()

    async def discard(self, response: Any) -> None:
        await response.aclose()

    def sleep(self, seconds: float) -> Awaitable[None]:
        return anyio.sleep(seconds)


def _header(lines: list[tuple[bytes, bytes]], name: str) -> str:
    """Cheaper than httpx's own lookup, which first decodes every header to guess their encoding."""
    wanted = name.encode()
    return b", ".join([value for key, value in lines if key.lower() == wanted]).decode("latin-1")


def _sources(stream: Any) -> list[Any]:
    """The files and iterators that a streamed body reads from."""
    if hasattr(stream, "fields"):
        files = (getattr(field, "file", b"") for field in stream.fields)
        return [file for file in files if not isinstance(file, bytes | str)]
    source = getattr(stream, "_stream", None)
    if hasattr(source, "__aiter__"):
        return [None]  # An async file's `seek` would have to be awaited.
    return [] if isinstance(source, list | tuple) else [source]
