"""Applications for `caudal serve` to run, or to stand in front of."""

import asyncio
import json
import os


async def plain(scope, receive, send):
    if scope["type"] == "websocket":
        await _websocket(scope, receive, send)
    elif scope["type"] == "http":
        await _http(scope, receive, send)


async def _http(scope, receive, send):
    action = scope["path"].rpartition("/")[2]
    if action == "raise":
        raise RuntimeError("as asked")
    if action == "cancel":
        asyncio.current_task().cancel()
        await asyncio.sleep(0)
    if action != "hang":
        await send({"type": "http.response.start", "status": 404 if action == "missing" else 200})
    if action in ("stream", "slow"):
        await send({"type": "http.response.body", "body": b"pid %d;" % os.getpid(), "more_body": True})
    if action in ("stream", "hang"):
        while (await receive())["type"] != "http.disconnect":
            pass
        return
    while action == "slow" and (await receive()).get("more_body"):
        pass
    about = {"pid": os.getpid(), "client": scope["client"][0], "scheme": scope["scheme"]}
    await send({"type": "http.response.body", "body": json.dumps(about).encode()})


async def _websocket(scope, receive, send):
    action = scope["path"].rpartition("/")[2]
    await receive()
    if action == "raise":
        raise RuntimeError("as asked")
    if action == "deny":
        return await send({"type": "websocket.close"})
    if action != "hang":
        await send({"type": "websocket.accept"})
    while (message := await receive())["type"] == "websocket.receive":
        await send({**message, "type": "websocket.send"})
    return None


class _Body(list):
    def close(self):
        print("The body was closed.", flush=True)


def wsgi(environ, start_response):
    start_response("200 OK", [("content-type", "text/plain")])
    return _Body([b"from wsgi"])


async def failing_startup(scope, receive, send):
    await receive()
    await send({"type": "lifespan.startup.failed", "message": "no database"})
