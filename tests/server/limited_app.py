"""An application with Caudal's middleware, inside a layer that tells it who is calling."""

import os

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from caudal import Limiter
from caudal.asgi import RateLimitMiddleware


def signing_in(inner):
    async def layer(scope, receive, send):
        await inner({**scope, "user": scope.get("query_string", b"").decode()}, receive, send)

    return layer


limiter = Limiter(os.environ.get("APP_POLICY"), identity={"client": lambda request: request.raw["user"]})
app = Starlette(routes=[Route("/", lambda request: PlainTextResponse("hello"))])
app.add_middleware(RateLimitMiddleware, limiter=limiter)
app.add_middleware(signing_in)
