"""The ASGI app. It checks the token before it looks at anything else."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from functools import lru_cache
from importlib.resources import files
from urllib.parse import quote

from msgspec import to_builtins
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from caudal import metrics
from caudal.asgi import Receive, Scope, Send, send_response
from caudal.errors import CaudalError
from caudal.http.callers import Callers
from caudal.http.refusals import Response
from caudal.http.request import AsgiRequest, Request
from caudal.limiter import Limiter
from caudal.limiter.records import acting_from
from caudal.policy import Policy
from caudal.server.admin import openapi, reading
from caudal.server.admin.access import Access
from caudal.server.admin.api import Api, route, scanning
from caudal.server.admin.problems import Rejected, response_for

_SAFETY_HEADERS = [
    ("cache-control", "no-store"),
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
]
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class AdminApp:
    """Serve it on a port of its own, or mount it under a prefix. `token` defaults to CAUDAL_ADMIN_TOKEN."""

    def __init__(self, limiter: Limiter, token: str | None = None) -> None:
        token = (os.environ.get("CAUDAL_ADMIN_TOKEN", "") if token is None else token).strip()
        if not token:
            raise CaudalError(
                "The admin app needs a token. Set CAUDAL_ADMIN_TOKEN to a long random secret, "
                "such as the output of `openssl rand -hex 32`."
            )
        self._limiter = limiter
        self._access = Access(token)
        self._api = Api(limiter, token)
        self._collector = metrics.collector(limiter)
        self._callers: Callable[[Policy], Callers] = lru_cache(maxsize=1)(Callers)
        self._pages = {**_dashboard_files(), "/openapi.json": _as_json(openapi.describe(route.routes))}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await _live(receive, send)
        request = AsgiRequest(scope, receive)
        try:
            self._access.check(request)
            status, headers, body = await self._answer(request, receive)
        except CaudalError as error:
            status, headers, body = response_for(error)
        headers = [*headers, ("content-length", str(len(body))), *_SAFETY_HEADERS]
        return await send_response(
            scope, send, Response(status, headers, b"" if request.method == "HEAD" else body)
        )

    async def _answer(self, request: Request, receive: Receive) -> Response:
        path = request.path.removeprefix(request.mount.rstrip("/"))
        method = "GET" if request.method == "HEAD" else request.method
        if not path:  # the dashboard's links are relative to the slash
            return Response(308, [("location", f"./{quote(request.path.rpartition('/')[2])}/")], b"")
        if path in self._pages or path == "/metrics":
            if method != "GET":
                raise Rejected(405, "This path takes GET.", [("allow", "GET")])
            return self._pages.get(path) or await scanning(self._metrics)

        found, arguments = route.find(method, path)
        if found.takes and method == "GET":
            arguments["call"] = reading.from_query(request.raw.get("query_string", b""), found.takes)
        elif found.takes:
            arguments["call"] = await reading.from_body(receive, found.takes)
        with acting_from(f"admin {self._callers(self._limiter.policy).address(request).counted}"):
            return _as_json(await found.handler(self._api, **arguments))

    def _metrics(self) -> Response:
        return Response(200, [("content-type", CONTENT_TYPE_LATEST)], generate_latest(self._collector))


def _dashboard_files() -> dict[str, Response]:
    pages = {}
    for file in (files("caudal.server.admin") / "static").iterdir():
        if media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            headers = [("content-type", f"{media_type}; charset=utf-8")]
            pages["/" + file.name.removesuffix("index.html")] = Response(200, headers, file.read_bytes())
    return pages


def _as_json(result: object) -> Response:
    # Not msgspec's encoder, which raises on a caller's id that holds a lone surrogate.
    body = json.dumps(to_builtins(result), separators=(",", ":"))
    return Response(200, [("content-type", "application/json")], body.encode())


async def _live(receive: Receive, send: Send) -> None:
    for stage in ("startup", "shutdown"):
        await receive()
        await send({"type": f"lifespan.{stage}.complete"})
