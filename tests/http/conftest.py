"""`call` sends one request, spelled exactly as given, through the ASGI and the WSGI middleware alike."""

import asyncio
from typing import NamedTuple
from urllib.parse import unquote

import pytest

from caudal import asgi, wsgi


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes


def over_asgi(limiter, handle):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": handle(scope["path"]), "headers": []})
        await send({"type": "http.response.body", "body": b"from the app"})

    middleware = asgi.RateLimitMiddleware(app, limiter=limiter)

    def call(target, headers=(), method="GET", peer="198.51.100.1", mount=""):
        sent = []

        async def send(message):
            sent.append(message)

        lines = [(name.lower().encode(), value.encode("latin-1")) for name, value in pairs(headers)]
        scope = {"type": "http", "method": method, "path": unquote(target), "raw_path": target.encode()}
        asyncio.run(
            middleware(scope | {"headers": lines, "client": (peer, 50000), "root_path": mount}, None, send)
        )
        start, body = sent
        return Reply(start["status"], {k.decode(): v.decode() for k, v in start["headers"]}, body["body"])

    return call


def over_wsgi(limiter, handle):
    def app(environ, start_response):
        start_response(f"{handle(environ['PATH_INFO'])} Status", [])
        return [b"from the app"]

    middleware = wsgi.RateLimitMiddleware(app, limiter=limiter)

    def call(target, headers=(), method="GET", peer="198.51.100.1", mount=""):
        path = unquote(target, "latin-1").removeprefix(mount)
        environ = {"REQUEST_METHOD": method, "PATH_INFO": path, "RAW_URI": target, "REMOTE_ADDR": peer}
        for name, value in pairs(headers):
            key = ("" if name == "Content-Length" else "HTTP_") + name.upper().replace("-", "_")
            environ[key] = f"{environ[key]},{value}" if key in environ else value
        started = []
        result = middleware(
            environ | {"SCRIPT_NAME": mount}, lambda status, lines, *_: started.append((status, lines))
        )
        body = b"".join(result)
        getattr(result, "close", lambda: None)()
        return Reply(int(started[-1][0][:3]), dict(started[-1][1]), body)

    return call


def pairs(headers):
    return headers.items() if isinstance(headers, dict) else headers


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture(params=[over_asgi, over_wsgi])
def serve(request, limiter_for):
    def make(toml, handle=lambda path: 200, **options):
        limiter = limiter_for(toml, **options)
        call = request.param(limiter, handle)
        call.limiter = limiter
        return call

    return make
