"""The proxy that one would write with FastAPI, slowapi and httpx: the same two limits, in memory, and no guard."""

import os

import httpx
from fastapi import FastAPI, Request, Response
from slowapi import Limiter, _rate_limit_exceeded_handler
from slowapi.errors import RateLimitExceeded

upstream = httpx.AsyncClient(base_url=f"http://127.0.0.1:{os.environ['UPSTREAM_PORT']}", trust_env=False)
app = FastAPI(exception_handlers={RateLimitExceeded: _rate_limit_exceeded_handler})
app.state.limiter = limiter = Limiter(key_func=lambda request: request.headers["x-api-key"], headers_enabled=True)


async def forward(request: Request) -> Response:
    answer = await upstream.get(request.url.path, headers=request.headers.raw)
    return Response(answer.content, answer.status_code, answer.headers)


@app.get("/api/{path:path}")
@limiter.limit("100000000/minute")
async def standard(request: Request) -> Response:
    return await forward(request)


@app.get("/spent")
@limiter.limit("1/day")
async def spent(request: Request) -> Response:
    return await forward(request)
