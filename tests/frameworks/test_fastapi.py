from typing import Annotated

import pytest
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, WebSocket
from fastapi.responses import PlainTextResponse
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from caudal import Decision, asgi
from caudal.fastapi import RateLimits
from tests.support.processes import wait_until

POLICY = """
[limits.standard]
rate = "100/minute"
per = "ip"
match = ["GET /api/items/*"]

[limits.trial]
rate = "1/minute"
per = "ip"
match = ["/**"]
shadow = true

[limits.search]
rate = "10/minute"
per = "client"
refusal = { format = "retry-in" }

[limits.sockets]
concurrent = 1
per = "client"
"""


async def current_client(x_client: Annotated[str | None, Header()] = None):
    if not x_client:
        raise HTTPException(401)
    return x_client


async def page_size(size: int = 1):
    return size


async def ok():
    return "ok"


@pytest.fixture
def limits(limiter_for):
    return RateLimits(limiter_for(POLICY))


@pytest.fixture
def app(limits):
    router = APIRouter(dependencies=[limits.limit("search", client=current_client, cost=Depends(page_size))])
    router.get("/search")(ok)
    app = FastAPI()
    limits.init_app(app)
    app.include_router(router, prefix="/v1")
    return app


def search(client, size, path="/v1/search"):
    return client.get(path, params={"size": size}, headers={"x-client": "acme"}).status_code


def test_the_caller_and_the_cost_come_from_dependencies(app, serve):
    client = serve(app)
    assert client.get("/v1/search").status_code == 401
    assert [search(client, size) for size in (7, 4, "many", 3, 1)] == [200, 429, 422, 200, 429]


def test_the_decision_can_be_settled(app, limits, serve):
    @app.get("/ask")
    async def ask(decision: Annotated[Decision, limits.limit("search", client="acme", cost=10)]):
        await limits.limiter.settle_async(decision, 3)

    assert serve(app).get("/ask").status_code == 200
    assert limits.limiter.usage(client="acme")["search"].used == 3


def test_a_refusal_gets_past_middleware_that_catches_everything(app, serve):
    @app.middleware("http")
    async def catch_all(request, call_next):
        try:
            return await call_next(request)
        except Exception:
            return PlainTextResponse("Sorry", 500)

    app.user_middleware.reverse()  # as if it had been added before init_app
    client = serve(app)
    assert [search(client, 10), search(client, 10)] == [200, 429]


def test_mounted_and_wrapped_twice_it_charges_once(app, limits, serve):
    outer = FastAPI()
    outer.mount("/inner", app)
    client = serve(asgi.RateLimitMiddleware(outer, limits.limiter))
    assert [search(client, 5, "/inner/v1/search") for _ in range(3)] == [200, 200, 429]


def test_without_init_app_a_limited_route_is_not_served(limits, serve, caplog):
    app = FastAPI()
    app.get("/v1/search", dependencies=[limits.limit("search", client="acme")])(ok)
    assert search(serve(app), 1) == 500
    wait_until(lambda: "Call init_app(app)" in caplog.text, 10, "the server's log")


def test_a_websocket_holds_its_slot(app, limits, serve):
    @app.websocket("/chat", dependencies=[limits.limit("sockets", client="acme")])
    async def chat(socket: WebSocket):
        await socket.accept()
        await socket.receive()

    url = f"ws://127.0.0.1:{serve(app).base_url.port}/chat"
    with connect(url, proxy=None), pytest.raises(InvalidStatus, match="429"), connect(url, proxy=None):
        pass
    wait_until(lambda: limits.limiter.usage(client="acme")["sockets"].used == 0, 10, "the slot")


def test_openapi_shows_the_refusal_of_each_limited_operation(app, limits):
    async def searcher(_: Annotated[Decision, limits.limit("search", client=current_client)]): ...

    app.get("/api/items/{id}", dependencies=[Depends(searcher)])(ok)
    app.delete("/api/items/{id}")(ok)
    app.get("/own", responses={429: {"description": "Ours"}}, dependencies=[Depends(searcher)])(ok)
    paths = app.openapi()["paths"]

    named = paths["/v1/search"]["get"]["responses"]["429"]
    assert list(named["headers"]) == ["Retry-After", "RateLimit", "RateLimit-Policy"]
    assert list(named["content"]["application/json"]["schema"]["properties"]) == ["error", "message", "info"]
    both = paths["/api/items/{id}"]["get"]["responses"]["429"]
    assert both["description"] == "Too many requests. Limits: search, standard."
    assert set(both["content"]) == {"application/json", "application/problem+json"}
    assert "429" not in paths["/api/items/{id}"]["delete"]["responses"]
    assert paths["/own"]["get"]["responses"]["429"] == {"description": "Ours"}
    assert [p["name"] for p in paths["/v1/search"]["get"]["parameters"]] == ["size", "x-client"]
