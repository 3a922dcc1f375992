"""One function for each kind of client. A library is imported only when its function is called."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, cast

from .courier import Courier, Wait
from .oauth import ClientCredentials
from .pacer import Pacer

if TYPE_CHECKING:
    import aiohttp
    import httpx
    import httpx2
    import requests

_EXTRA = '"caudal[client]"'


class Options(TypedDict, total=False):
    """What every function here takes. Any other keyword goes to the library's own constructor."""

    oauth: ClientCredentials | None
    max_attempts: int
    max_wait: float
    on_wait: Callable[[Wait], object] | None
    pacer: Pacer


def requests_session(**options: Unpack[Options]) -> requests.Session:
    """A `requests.Session` that paces itself and retries refusals."""
    _require("requests", _EXTRA)
    from .for_requests import PacedSession

    return PacedSession(Courier(**options))


def httpx_client(**options: Any) -> httpx.Client:
    """An `httpx.Client` that paces itself and retries refusals. Takes `Options` and its own."""
    return cast("httpx.Client", _httpx(_require("httpx", _EXTRA), options, is_async=False))


def httpx_async_client(**options: Any) -> httpx.AsyncClient:
    """An `httpx.AsyncClient` that paces itself and retries refusals. Takes `Options` and its own."""
    return cast("httpx.AsyncClient", _httpx(_require("httpx", _EXTRA), options, is_async=True))


def httpx2_client(**options: Any) -> httpx2.Client:
    """`httpx_client`, for httpx2."""
    return cast("httpx2.Client", _httpx(_require("httpx2", "httpx2"), options, is_async=False))


def httpx2_async_client(**options: Any) -> httpx2.AsyncClient:
    """`httpx_async_client`, for httpx2."""
    return cast("httpx2.AsyncClient", _httpx(_require("httpx2", "httpx2"), options, is_async=True))


def aiohttp_session(**options: Any) -> aiohttp.ClientSession:
    """An `aiohttp.ClientSession` that paces itself and retries refusals. Takes `Options` and its own."""
    _require("aiohttp", "aiohttp")
    from .for_aiohttp import paced_session

    return paced_session(*_split(options))


def _httpx(library: ModuleType, options: dict[str, Any], *, is_async: bool) -> object:
    from .for_httpx import paced_async_client, paced_client

    return (paced_async_client if is_async else paced_client)(library, *_split(options))


def _split(options: dict[str, Any]) -> tuple[Courier, dict[str, Any]]:
    ours = {name: options.pop(name) for name in Options.__optional_keys__ & options.keys()}
    return Courier(**ours), options


def _require(library: str, package: str) -> ModuleType:
    _import("http_sf", _EXTRA)
    return _import(library, package)


def _import(module: str, package: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        message = f"This client needs {module}. Install it with: pip install {package}"
        raise ModuleNotFoundError(message, name=module) from error
