"""The line between the core and an HTTP library.

The core is written once, as coroutines that await only a `Call`. A blocking library's `Call` never
suspends, so `run_blocking` finishes the same coroutines with no event loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache
from time import sleep
from typing import Any, Generic, TypeAlias, TypeVar
from urllib.parse import urlsplit

Origin: TypeAlias = tuple[str, str, int | None]
"""Scheme, host and port."""

Response = TypeVar("Response")
Result = TypeVar("Result")

DEFAULT_PORTS = {"http": 80, "https": 443}
DEFAULT_TIMEOUT_S = 30


class Call(ABC, Generic[Response]):
    """One request to one URL. Each hop of a redirect is a call of its own."""

    method: str
    origin: Origin
    path: str
    resendable: bool
    """The body is known beforehand to survive being sent."""
    response: Response
    """The latest, to which `status`, `header`, `read` and `discard` refer."""
    status: int

    @abstractmethod
    def has_authorization(self) -> bool: ...

    @abstractmethod
    async def send(self, authorization: str | None) -> None:
        """Send once. `authorization` is not left on the request, where a redirect could copy it."""

    @abstractmethod
    def header(self, name: str) -> str:
        """A `hints.Header`."""

    @abstractmethod
    async def read(self) -> bytes:
        """The body, which the caller can still read afterwards."""

    @abstractmethod
    async def discard(self) -> None: ...

    @abstractmethod
    def rewind(self) -> bool:
        """Make the request's body ready to go again, or say that it cannot be."""

    @abstractmethod
    def sleep(self, seconds: float) -> Awaitable[None]: ...

    @abstractmethod
    def post(self, url: str, headers: dict[str, str], body: bytes) -> "Call[Response]":
        """Another call through the same client, which follows no redirects."""


def run_blocking(coroutine: Coroutine[Any, Any, Result]) -> Result:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: Result = finished.value
        return result
    coroutine.close()
    raise RuntimeError("A blocking client's call tried to suspend.")


async def sleep_blocking(seconds: float) -> None:
    sleep(seconds)


def rewinder(file: Any) -> Callable[[], object] | None:
    """A function that puts a file back where it is now. None for a pipe, a generator and the like."""
    try:
        position = file.tell()
        file.seek(position)
    except (AttributeError, OSError, ValueError):
        return None
    return lambda: file.seek(position)


def split_url(url: str) -> tuple[Origin, str]:
    parts = urlsplit(url)
    return _origin(parts.scheme, parts.netloc.rpartition("@")[2]), parts.path


def describe(origin: Origin, path: str) -> str:
    """A URL fit for a log: no query and no userinfo."""
    scheme, host, port = origin
    host = f"[{host}]" if ":" in host else host
    return f"{scheme}://{host}{'' if port == DEFAULT_PORTS.get(scheme) else f':{port}'}{path}"


@lru_cache(maxsize=256)
def _origin(scheme: str, host_and_port: str) -> Origin:
    parts = urlsplit(f"//{host_and_port}")
    return scheme, parts.hostname or "", parts.port or DEFAULT_PORTS.get(scheme)
