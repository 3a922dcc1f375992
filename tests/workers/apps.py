"""The apps that real servers run. Their clock stands still, so no window ends in the middle of a test."""

import os

import caudal

limiter = caudal.Limiter(clock=caudal.testing.ManualClock(1_800_000_000))


async def plain_asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": str(os.getpid()).encode()})


def plain_wsgi(environ, start_response):
    start_response("200 OK", [])
    return [str(os.getpid()).encode()]


asgi = caudal.asgi.RateLimitMiddleware(plain_asgi, limiter=limiter)
wsgi = caudal.wsgi.RateLimitMiddleware(plain_wsgi, limiter=limiter)
