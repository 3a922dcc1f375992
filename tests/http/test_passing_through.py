"""Streams, WebSockets, lifespan and frameworks' own error pages, under the raw middleware."""

import asyncio
import io
from contextlib import asynccontextmanager
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import flask
import pytest
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.testclient import TestClient, WebSocketDenialResponse

from caudal import Limiter, Policy, asgi, wsgi
from caudal.http.named import NamedLimits
from tests.support.processes import wait_until

POLICY = """
[limits.standard]
rate = "2/minute"
per = "ip"
match = ["/api/**"]
[limits.streams]
concurrent = 1
per = "ip"
match = ["/stream"]
[limits.logins]
rate = "2/minute"
per = "ip"
match = ["/login"]
count_statuses = [401]
[limits.never]
rate = "0/minute"
per = []
"""


@pytest.fixture
def limiter(limiter_for):
    return limiter_for(POLICY)


def used(limiter, name):
    return limiter.usage(ip="127.0.0.1")[name].used


@pytest.mark.parametrize("way", ["wrapped", "added", "both", "around other middleware"])
def test_starlette_keeps_its_lifespan_and_its_mounts_and_404s_are_covered(limiter, way):
    events = []

    @asynccontextmanager
    async def lifespan(app):
        events.append("started")
        yield

    inner = Starlette(routes=[Route("/x", lambda request: PlainTextResponse("x"))])
    app = Starlette(
        routes=[Mount("/api", inner), Route("/never", lambda request: limiter.require("never"))], lifespan=lifespan
    )
    if way == "around other middleware":
        app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    if way != "wrapped":
        app.add_middleware(asgi.RateLimitMiddleware, limiter=limiter)
    if way in ("wrapped", "both"):
        app = asgi.RateLimitMiddleware(app, limiter=limiter)
    with TestClient(app) as client:
        assert [client.get(path).status_code for path in ("/api/x", "/api/missing", "/api/x")] == [200, 404, 429]
        refusal = client.get("/never")
    assert (refusal.status_code, refusal.json()["violated-policies"], events) == (429, ["never"], ["started"])
    assert "retry-after" not in refusal.headers


def test_a_websocket_holds_its_slot_and_another_is_refused_with_the_429(limiter):
    async def echo(socket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(text)

    client = TestClient(
        asgi.RateLimitMiddleware(Starlette(routes=[WebSocketRoute("/stream", echo)]), limiter=limiter)
    )
    with client.websocket_connect("/stream") as socket:
        socket.send_text("hello")
        assert socket.receive_text() == "hello"
        with pytest.raises(WebSocketDenialResponse) as denial, client.websocket_connect("/stream"):
            pass
        assert (denial.value.status_code, denial.value.headers["retry-after"]) == (429, "5")
    assert used(limiter, "streams") == 0


def test_an_asgi_stream_is_not_buffered_and_holds_its_slot_to_the_last_chunk(limiter):
    seen = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for more in (True, True, False):
            await send({"type": "http.response.body", "body": b"x", "more_body": more})
            seen.append("made")

    async def send(message):
        seen.append(used(limiter, "streams"))

    scope = {"type": "http", "path": "/stream", "headers": [], "client": ("127.0.0.1", 9)}
    asyncio.run(asgi.RateLimitMiddleware(app, limiter=limiter)(scope, None, send))
    assert seen == [1, 1, "made", 1, "made", 0, "made"]


def test_a_caller_who_hangs_up_is_given_nothing_back(limiter):
    async def app(scope, receive, send):
        await receive()
        await send({"type": "http.response.start", "status": 400})

    async def receive():
        return {"type": "http.disconnect"}

    scope = {"type": "http", "path": "/login", "headers": [], "client": ("127.0.0.1", 9)}
    asyncio.run(asgi.RateLimitMiddleware(app, limiter=limiter)(scope, receive, lambda message: asyncio.sleep(0)))
    assert used(limiter, "logins") == 1


def start_wsgi(app, limiter, path):
    environ = {
        "PATH_INFO": path,
        "SCRIPT_NAME": "",
        "QUERY_STRING": "",
        "REMOTE_ADDR": "127.0.0.1",
        "wsgi.errors": io.StringIO(),
    }
    setup_testing_defaults(environ)
    statuses = []
    return validator(wsgi.RateLimitMiddleware(app, limiter=limiter))(
        environ, lambda status, *_: statuses.append(status)
    ), statuses


def test_a_wsgi_stream_holds_its_slot_until_it_is_closed_even_half_read(limiter):
    closed = []

    def app(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/plain")])
        try:
            yield from [b"one", b"two"]
        finally:
            closed.append(True)

    body, _ = start_wsgi(app, limiter, "/stream")
    assert (next(body), used(limiter, "streams")) == (b"one", 1)
    body.close()
    assert (closed, used(limiter, "streams")) == ([True], 0)


def test_refused_in_a_wsgi_generator_becomes_the_429(limiter):
    def app(environ, start_response):
        yield limiter.require("never")

    body, statuses = start_wsgi(app, limiter, "/")
    assert b"never" in b"".join(body)
    body.close()
    assert statuses == ["429 Too Many Requests"]


def test_refused_in_a_flask_view_becomes_the_429(limiter):
    app = flask.Flask(__name__)
    app.get("/never")(lambda: limiter.require("never"))
    app.wsgi_app = wsgi.RateLimitMiddleware(app.wsgi_app, limiter=limiter)
    reply = app.test_client().get("/never")
    assert (reply.status_code, reply.json["violated-policies"]) == (429, ["never"])


def test_two_policies_can_be_stacked_under_wsgi(limiter):
    def app(environ, start_response):
        start_response("200 OK", [], exc_info=None)  # PEP 3333 says by position, but servers take this too
        return [b"ok"]

    policy = Policy(limits={"all": {"rate": "5/minute", "per": "ip", "match": "/**"}})
    with Limiter(policy, store="memory://") as other:
        stacked = wsgi.RateLimitMiddleware(wsgi.RateLimitMiddleware(app, limiter), other)
        environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/api/x", "REMOTE_ADDR": "127.0.0.1"}
        assert stacked(environ, lambda *_: None) == [b"ok"]
        assert (used(limiter, "standard"), used(other, "all")) == (1, 1)


def test_a_scope_of_an_unknown_type_is_left_to_the_app(limiter):
    seen = []

    async def app(scope, receive, send):
        seen.append(scope)

    asyncio.run(asgi.RateLimitMiddleware(app, limiter)({"type": "channel"}, None, None))
    assert seen == [{"type": "channel"}]


def test_a_request_that_is_cancelled_while_it_releases_one_slot_frees_the_others_too(limiter_for, monkeypatch):
    limiter = limiter_for(POLICY + '[limits.named]\nconcurrent = 1\nper = "ip"')

    async def cancelled(batch):
        raise asyncio.CancelledError

    async def app(scope, receive, send):
        await NamedLimits(limiter, ("named",), {}).require_async(scope, {})
        assert (used(limiter, "streams"), used(limiter, "named")) == (1, 1)
        monkeypatch.setattr(limiter.store, "apply_async", cancelled)

    scope = {"type": "http", "method": "GET", "path": "/stream", "headers": [], "client": ("127.0.0.1", 1)}
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(asgi.RateLimitMiddleware(app, limiter)(scope, None, None))
    wait_until(lambda: (used(limiter, "streams"), used(limiter, "named")) == (0, 0), seconds=5)
