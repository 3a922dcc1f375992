"""One small API on each framework. Its work is in `Api`; a builder only does the wiring.

A builder's `named` says which limits each path names in code, for the user in the X-User header.
"""

import asyncio
import threading
import time
from functools import partial
from typing import Annotated

import fastapi
import flask
import litestar
from django.http import HttpResponse, StreamingHttpResponse
from litestar.response import Stream
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

import caudal.django
import caudal.fastapi
import caudal.flask
from caudal import StoreUnavailable, asgi, wsgi
from tests.frameworks import django_project

PATHS = ["/api/items", "/search", "/login", "/charges", "/outage", "/crash", "/export", "/broken-export"]
METHODS = ["GET", "OPTIONS"]


class Api:
    def __init__(self, limiter):
        self.limiter = limiter
        self.served = []
        self.streams_may_end = threading.Event()

    def handle(self, path, headers):
        """Returns the status."""
        if path == "/charges":
            self.limiter.require("by-hand", user="ann")
        if path == "/outage":
            raise StoreUnavailable("The store did not answer.")
        if path == "/crash":
            raise RuntimeError("a bug in the handler")
        self.served.append(path)
        return 401 if headers.get("x-password") == "wrong" else 200

    def chunks(self, path):
        while not self.streams_may_end.is_set():
            yield b"."
            time.sleep(0.005)
        yield self._last_chunk(path)

    async def chunks_async(self, path):
        while not self.streams_may_end.is_set():
            yield b"."
            await asyncio.sleep(0.005)
        yield self._last_chunk(path)

    @staticmethod
    def _last_chunk(path):
        if path == "/broken-export":
            raise RuntimeError("a bug in the stream")
        return b"end"


def _starlette_endpoint(api):
    async def endpoint(request: fastapi.Request):
        path = request.url.path
        status = api.handle(path, request.headers)
        return StreamingResponse(api.chunks_async(path)) if path.endswith("export") else Response("ok", status)

    return endpoint


def on_starlette(api, named):
    app = Starlette(routes=[Route(path, _starlette_endpoint(api), methods=METHODS) for path in PATHS])
    app.add_middleware(asgi.RateLimitMiddleware, limiter=api.limiter)
    return app


def on_fastapi(api, named):
    def current_user(x_user: Annotated[str | None, fastapi.Header()] = None):
        return x_user

    app, limits = fastapi.FastAPI(), caudal.fastapi.RateLimits(api.limiter)
    limits.init_app(app)
    for path in PATHS:
        dependencies = [limits.limit(*names, user=current_user) for names in named.get(path, ())]
        app.add_api_route(path, _starlette_endpoint(api), methods=METHODS, dependencies=dependencies)
    return app


def on_litestar(api, named):
    @litestar.get(PATHS)
    async def endpoint(request: litestar.Request) -> litestar.Response:
        path = request.url.path
        status = api.handle(path, request.headers)
        return (
            Stream(api.chunks_async(path))
            if path.endswith("export")
            else litestar.Response("ok", status_code=status)
        )

    app = litestar.Litestar([endpoint], logging_config=None, openapi_config=None)
    return asgi.RateLimitMiddleware(app, api.limiter)


def _flask_view(api):
    def view():
        path = flask.request.path
        status = api.handle(path, flask.request.headers)
        return api.chunks(path) if path.endswith("export") else ("ok", status)

    return view


def on_flask(api, named):
    app, limits = flask.Flask(__name__), caudal.flask.RateLimits(api.limiter)
    limits.init_app(app)

    def limit(*names):
        return limits.limit(*names, user=lambda: flask.request.headers.get("x-user"))

    for path, limited in _decorated(partial(_flask_view, api), limit, named).items():
        app.add_url_rule(path, path, limited, methods=METHODS)
    return app


def _django_view(api, is_async):
    def view(request):
        status = api.handle(request.path, request.headers)
        if request.path.endswith("export"):
            return StreamingHttpResponse((api.chunks_async if is_async else api.chunks)(request.path))
        return HttpResponse("ok", status=status)

    async def view_async(request):
        return view(request)

    return view_async if is_async else view


def on_django(api, named, is_async=False):
    django_project.configure(api.limiter)
    views = _decorated(partial(_django_view, api, is_async), caudal.django.limit, named)
    return django_project.application(views, is_async)


def on_async_django(api, named):
    return on_django(api, named, is_async=True)


def on_django_in_raw_middleware(api, named, is_async=False):
    django_project.configure(api.limiter, middleware=())
    app = django_project.application(dict.fromkeys(PATHS, _django_view(api, is_async)), is_async)
    return (asgi if is_async else wsgi).RateLimitMiddleware(app, api.limiter)


def on_async_django_in_raw_middleware(api, named):
    return on_django_in_raw_middleware(api, named, is_async=True)


def on_drf(api, named):
    from rest_framework.authentication import BaseAuthentication
    from rest_framework.views import APIView

    from caudal.django.drf import throttle

    class ByHeader(BaseAuthentication):
        def authenticate(self, request):
            return django_project.user_in_header(request), None

    class View(APIView):
        authentication_classes = (ByHeader,)
        get = options = staticmethod(_django_view(api, is_async=False))

    django_project.configure(api.limiter, middleware=[django_project.CAUDAL])
    throttles = {path: [throttle(*names) for names in named.get(path, ())] for path in PATHS}
    return django_project.application({path: View.as_view(throttle_classes=throttles[path]) for path in PATHS})


def _decorated(make_view, limit, named):
    views = {path: make_view() for path in PATHS}
    for path, calls in named.items():
        for names in reversed(calls):
            views[path] = limit(*names)(views[path])
    return views


WITH_ADAPTERS = [on_fastapi, on_flask, on_django, on_async_django, on_drf]
ALL = [*WITH_ADAPTERS, on_starlette, on_litestar, on_django_in_raw_middleware, on_async_django_in_raw_middleware]
