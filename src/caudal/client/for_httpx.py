"""The adapter for httpx and httpx2, which have the same shape and separate classes.

It wraps the client's private `_send_single_request`, because no public hook will do: `transport=` turns
off environment proxies, and `send` covers a whole chain of redirects, of which only one hop was refused.
It reads `URL._uri_reference` and `Headers._list`, as their public faces copy and re-encode on every use.
"""

from collections.abc import Awaitable, Callable, Sequence
from types import ModuleType
from typing import Any

import anyio

from .call import DEFAULT_PORTS, Call, rewinder, run_blocking, sleep_blocking
from .courier import Courier


def paced_client(library: ModuleType, courier: Courier, settings: dict[str, Any]) -> Any:
    client = library.Client(**settings)
    send = client._send_single_request
    client._send_single_request = lambda request: run_blocking(courier.deliver(_Call(library, send, request)))
    return client


def paced_async_client(library: ModuleType, courier: Courier, settings: dict[str, Any]) -> Any:
    client = library.AsyncClient(**settings)
    send = client._send_single_request
    client._send_single_request = lambda request: courier.deliver(_AsyncCall(library, send, request))
    return client


class _Call(Call[Any]):
    is_async = False
    resendable = True
    _rewinds: Sequence[Callable[[], object] | None] = ()

    def __init__(self, library: ModuleType, send: Callable[[Any], Any], request: Any) -> None:
        self._library, self._send, self._request = library, send, request
        url = request.url._uri_reference
        self.method = request.method
        self.origin = url.scheme, url.host, url.port or DEFAULT_PORTS.get(url.scheme)
        self.path = url.path or "/"
        if not isinstance(request.stream, library.ByteStream):
            self._rewinds = [rewinder(source) for source in _sources(request.stream)]
            self.resendable = None not in self._rewinds

    def has_authorization(self) -> bool:
        return b"authorization" in [name for _, name, _ in self._request.headers._list]

    async def send(self, authorization: str | None) -> None:
        request = self._request
        if authorization:  # On a copy, as other threads or tasks may be sending the same request.
            request = self._library.Request(
                request.method,
                request.url,
                headers=request.headers,
                stream=request.stream,
                extensions=request.extensions,
            )
            request.headers["Authorization"] = authorization
        self.response = response = await self._send(request) if self.is_async else self._send(request)
        self.status = response.status_code
        if authorization:
            response.request = self._request

    def header(self, name: str) -> str:
        wanted, text = name.encode(), ""
        for _, key, value in self.response.headers._list:
            if key == wanted:
                text = f"{text}, {value.decode('latin-1')}" if text else value.decode("latin-1")
        return text

    async def read(self) -> bytes:
        try:
            return bytes(await self.response.aread() if self.is_async else self.response.read())
        finally:
            await self.discard()

    async def discard(self) -> None:
        self.response.close()

    def rewind(self) -> bool:
        for rewind in filter(None, self._rewinds):
            rewind()
        stream = self._request.stream
        if self.resendable and hasattr(stream, "_stream"):
            self._request.stream = type(stream)(stream._stream)  # httpx2 reads a stream only once.
        return self.resendable

    def sleep(self, seconds: float) -> Awaitable[None]:
        return sleep_blocking(seconds)

    def post(self, url: str, headers: dict[str, str], body: bytes) -> "_Call":
        timeout = {"timeout": self._request.extensions.get("timeout", {})}
        request = self._library.Request("POST", url, headers=headers, content=body, extensions=timeout)
        return type(self)(self._library, self._send, request)


class _AsyncCall(_Call):
    is_async = True

    async def discard(self) -> None:
        await self.response.aclose()

    def sleep(self, seconds: float) -> Awaitable[None]:
        return anyio.sleep(seconds)


def _sources(stream: Any) -> list[Any]:
    """The files and iterators that a streamed body reads from."""
    if hasattr(stream, "fields"):
        files = (getattr(field, "file", b"") for field in stream.fields)
        return [file for file in files if not isinstance(file, bytes | str)]
    source = getattr(stream, "_stream", None)
    if hasattr(source, "__aiter__"):
        return [None]  # An async file's `seek` would have to be awaited.
    return [] if isinstance(source, list | tuple) else [source]
