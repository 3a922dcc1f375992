"""The time that Caudal and each framework's usual limiter add to a request: `python -m bench.frameworks`.

Each contest has three apps: bare, with the peer, and with Caudal. They take turns in this process, one request for
each of 200 callers a turn, so that other load falls on all three. There is one limit, and its headers are on.
django-ratelimit and DRF's throttle have no headers to send.
The peers count in their own process's memory and Caudal in its embedded store; then all in Redis.
"""

import asyncio
import io
import itertools
import logging
import os
import random
import tempfile
from collections.abc import Callable, Sequence
from inspect import iscoroutinefunction
from statistics import quantiles
from time import perf_counter
from types import SimpleNamespace
from typing import Annotated, Any

import django
import fastapi
import flask
import flask_limiter
import slowapi
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler, WSGIRequest
from django.http import HttpResponse
from django.test import override_settings
from django.urls import path
from django_ratelimit.decorators import ratelimit
from slowapi.errors import RateLimitExceeded
from slowapi.middleware import SlowAPIASGIMiddleware
from slowapi.util import get_remote_address

import caudal
from caudal import Limiter, Policy
from tests.support.redis_servers import RedisServer

SECONDS_EACH = 2.0
CALLERS = [f"10.0.0.{number}" for number in range(200)]
AMPLE = 1_000_000

Apps = tuple[Any, Any, Any]  # bare, with the peer, with Caudal


class Setting:
    """The rate and the store that both sides of a contest use."""

    def __init__(self, amount: int, redis: str | None, folder: str) -> None:
        self.amount, self.rate = amount, f"{amount}/minute"
        self.peer_options = {"storage_uri": redis or "memory://", "headers_enabled": True}
        self._store = redis or folder

    def limiter(self, **limit: Any) -> Limiter:
        policy = Policy(namespace="bench-frameworks", limits={"standard": {"rate": self.rate, **limit}})
        return Limiter(policy, store=self._store)


def on_fastapi(endpoint: Any, slow: Any = None, **options: Any) -> fastapi.FastAPI:
    app = fastapi.FastAPI()
    app.get("/items", **options)(endpoint)
    if slow:
        app.state.limiter = slow
        app.add_exception_handler(RateLimitExceeded, slowapi._rate_limit_exceeded_handler)
    return app


def asgi_middleware(setting: Setting) -> Apps:
    async def items() -> fastapi.Response:
        return fastapi.Response("ok")

    slow = slowapi.Limiter(get_remote_address, default_limits=[setting.rate], **setting.peer_options)
    theirs, ours = on_fastapi(items, slow), on_fastapi(items)
    theirs.add_middleware(SlowAPIASGIMiddleware)
    ours.add_middleware(caudal.asgi.RateLimitMiddleware, limiter=setting.limiter(per="ip", match=["/**"]))
    return on_fastapi(items), theirs, ours


async def current_user(request: fastapi.Request) -> str:
    request.state.user = user = request.headers["x-user"]
    return user


async def users_items(
    request: fastapi.Request, user: Annotated[str, fastapi.Depends(current_user)]
) -> fastapi.Response:
    return fastapi.Response("ok")


def fastapi_dependency(setting: Setting) -> Apps:
    slow = slowapi.Limiter(lambda request: request.state.user, **setting.peer_options)
    limits = caudal.fastapi.RateLimits(setting.limiter(per="user"))
    ours = on_fastapi(users_items, dependencies=[limits.limit("standard", user=current_user)])
    limits.init_app(ours)
    return on_fastapi(users_items), on_fastapi(slow.limit(setting.rate)(users_items), slow), ours


def on_flask(extension: Any = None, decorate: Any = lambda view: view) -> flask.Flask:
    def items() -> str:
        return "ok"

    app = flask.Flask(__name__)
    app.get("/items")(decorate(items))
    if extension:
        extension.init_app(app)
        app.extensions["in this contest"] = extension  # Flask-Limiter's decorators hold it only weakly
    return app


def wsgi_middleware(setting: Setting) -> Apps:
    peer = flask_limiter.Limiter(
        flask_limiter.util.get_remote_address, default_limits=[setting.rate], **setting.peer_options
    )
    ours = caudal.wsgi.RateLimitMiddleware(on_flask(), setting.limiter(per="ip", match=["/**"]))
    return on_flask(), on_flask(peer), ours


def flask_decorator(setting: Setting) -> Apps:
    def current_user() -> str:
        return flask.request.headers["x-user"]

    peer = flask_limiter.Limiter(current_user, **setting.peer_options)
    limits = caudal.flask.RateLimits(setting.limiter(per="user"))
    return (
        on_flask(),
        on_flask(peer, peer.limit(setting.rate)),
        on_flask(limits, limits.limit("standard", user=current_user)),
    )


def on_django(make_view: Callable[[], Any], limiter: Limiter | None = None) -> WSGIHandler:
    settings.CAUDAL_LIMITER = limiter
    settings.MIDDLEWARE = ["caudal.django.RateLimitMiddleware"] if limiter else []

    class Request(WSGIRequest):
        urlconf = type("Urls", (), {"urlpatterns": [path("items", make_view())]})

        def __init__(self, environ: Any) -> None:
            super().__init__(environ)
            self.user = SimpleNamespace(pk=environ["HTTP_X_USER"], is_authenticated=True, is_active=True)

    app = WSGIHandler()
    app.request_class = Request
    return app


def django_items(request: Any) -> HttpResponse:
    return HttpResponse("ok")


def django_decorator(setting: Setting) -> Apps:
    return (
        on_django(lambda: django_items),
        on_django(lambda: ratelimit(key="user", rate=f"{setting.amount}/m")(django_items)),
        on_django(lambda: caudal.django.limit("standard")(django_items), setting.limiter(per="user")),
    )


def drf_throttle(setting: Setting) -> Apps:
    # These read Django's settings as they load.
    from rest_framework.throttling import UserRateThrottle
    from rest_framework.views import APIView

    from caudal.django.drf import throttle

    class Items(APIView):
        get = staticmethod(django_items)

    class Theirs(UserRateThrottle):
        rate = setting.rate

    return (
        on_django(Items.as_view),
        on_django(lambda: Items.as_view(throttle_classes=[Theirs])),
        on_django(lambda: Items.as_view(throttle_classes=[throttle("standard")]), setting.limiter(per="user")),
    )


# Each with its peer, and how many times less than the peer Caudal should add.
CONTESTS = {
    asgi_middleware: ("slowapi", 7),
    wsgi_middleware: ("Flask-Limiter", 12),
    fastapi_dependency: ("slowapi", 3),
    flask_decorator: ("Flask-Limiter", 3),
    django_decorator: ("django-ratelimit", 3),
    drf_throttle: ("UserRateThrottle", 3),
}


def measure(redis: str | None = None) -> dict[str, dict[str, Any]]:
    """For each contest: the bare request, and what each limiter adds to its median and its 99th percentile."""
    configure_django(redis)
    results = {}
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as runner:
        os.environ["CAUDAL_HOST_STORE"] = folder
        for build, (peer, target) in CONTESTS.items():
            runner.run(_prove_that_both_limit(build(Setting(1, redis, folder))))
            bare, theirs, ours = runner.run(race(build(Setting(AMPLE, redis, folder))))
            results[build.__name__] = {
                "peer": peer,
                "bare_us": bare[49],
                "peer_us": theirs[49] - bare[49],
                "peer_p99_us": theirs[98] - bare[98],
                "caudal_us": ours[49] - bare[49],
                "caudal_p99_us": ours[98] - bare[98],
                "times_less": (theirs[49] - bare[49]) / (ours[49] - bare[49]),
                "target": target,
            }
    return results


def configure_django(redis: str | None) -> None:
    if not settings.configured:
        settings.configure(
            INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
            ROOT_URLCONF=type("Urls", (), {"urlpatterns": []}),
            LOGGING_CONFIG=None,
        )
        logging.getLogger("django.request").disabled = True
        django.setup()
    backend = "redis.RedisCache" if redis else "locmem.LocMemCache"
    options = {} if redis else {"MAX_ENTRIES": AMPLE}
    cache = {"BACKEND": f"django.core.cache.backends.{backend}", "LOCATION": redis or "", "OPTIONS": options}
    override_settings(CACHES={"default": cache}).enable()


async def _prove_that_both_limit(apps: Apps) -> None:
    for app in apps[1:]:
        caller = f"10.1.{random.randrange(256)}.{random.randrange(256)}"
        first, *later = [(await _call(app, caller))[0] for _ in range(3)]  # the minute may end between two
        if first != 200 or not {403, 429}.intersection(later):
            raise RuntimeError(f"{app} answered {first}, {later} under a limit of one")


async def race(apps: Sequence[Any]) -> list[list[float]]:
    """The percentiles of each app's requests, in microseconds."""
    samples: list[list[float]] = [[] for _ in apps]
    orders = itertools.cycle(itertools.permutations(range(len(apps))))
    deadline = perf_counter() + SECONDS_EACH
    while perf_counter() < deadline or len(samples[0]) < 3 * len(CALLERS):
        for index, caller in itertools.product(next(orders), CALLERS):
            status, seconds = await _call(apps[index], caller)
            if status != 200:
                raise RuntimeError(f"{apps[index]} answered {status}")
            samples[index].append(seconds * 1e6)
    return [quantiles(times[len(CALLERS) :], n=100) for times in samples]  # each caller's first is a warm-up


async def _call(app: Any, caller: str) -> tuple[int, float]:
    return await _call_asgi(app, caller) if iscoroutinefunction(type(app).__call__) else _call_wsgi(app, caller)


async def _call_asgi(app: Any, caller: str) -> tuple[int, float]:
    sent = []

    async def receive() -> dict[str, Any]:
        return {"type": "http.request"}

    async def send(message: dict[str, Any]) -> None:
        sent.append(message)

    scope = {
        "type": "http",
        "method": "GET",
        "scheme": "http",
        "path": "/items",
        "raw_path": b"/items",
        "query_string": b"",
        "headers": [(b"host", b"localhost"), (b"accept", b"*/*"), (b"x-user", caller.encode())],
        "client": (caller, 4000),
    }
    began = perf_counter()
    await app(scope, receive, send)
    seconds = perf_counter() - began
    return sent[0]["status"], seconds


def _call_wsgi(app: Any, caller: str) -> tuple[int, float]:
    statuses = []
    environ = {
        "REQUEST_METHOD": "GET",
        "PATH_INFO": "/items",
        "SERVER_NAME": "localhost",
        "SERVER_PORT": "80",
        "REMOTE_ADDR": caller,
        "HTTP_ACCEPT": "*/*",
        "HTTP_X_USER": caller,
        "wsgi.url_scheme": "http",
        "wsgi.input": io.BytesIO(),
    }
    began = perf_counter()
    body = app(environ, lambda status, *_: statuses.append(status))
    b"".join(body)
    if hasattr(body, "close"):
        body.close()
    seconds = perf_counter() - began
    return int(statuses[0][:3]), seconds


def _report(title: str, results: dict[str, dict[str, Any]]) -> None:
    print(f"{title}: µs added, median (p99)")
    print(f"{'':20}{'bare':>6}  {'peer':>31}{'Caudal':>15}{'times less':>12}{'target':>8}")
    for name, result in results.items():
        row = (
            "{bare_us:6.0f}  {peer:17}{peer_us:7.1f} ({peer_p99_us:4.0f})"
            "{caudal_us:8.1f} ({caudal_p99_us:4.0f}){times_less:12.1f}{target:8}"
        )
        print(f"{name.replace('_', ' '):20}{row.format_map(result)}")


if __name__ == "__main__":
    _report("Embedded store", measure())
    with RedisServer() as server:
        _report("Redis", measure(server.url))
