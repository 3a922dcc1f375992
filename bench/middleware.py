"""The raw middleware around an empty app, under each kind of traffic: `python -m bench.middleware`."""

import os
import random
import secrets
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import cycle
from urllib.parse import unquote

import jwt

from bench.turns import print_table, take_turns
from caudal import Limiter, Policy, asgi, wsgi
from tests.support.redis_servers import RedisServer

SCENARIOS = {
    "One caller": {},
    "10,000 callers": {"callers": 10_000},
    "200,000 callers, mostly new": {"callers": 200_000},
    "A new path each time, 2 limits": {"paths": 100_000},
    "A new path each time, 500 limits": {"paths": 100_000, "count": 500},
    "A new percent-encoded path each time": {"paths": 100_000, "ending": "%40shop.example"},
    "JWT, 1,000 clients": {"callers": 1000, "per": "client"},
    "API key, 1,000 clients": {"callers": 1000, "per": "key"},
    "Guard on": {"guard": True},
    "Nearly all refused": {"ceiling": 5},
}


async def empty_asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b""})


def empty_wsgi(environ, start_response):
    start_response("200 OK", [])
    return [b""]


async def discard(message):
    pass


def policy_for(count=2, per="ip", ceiling=10**9, guard=False) -> Policy:
    """Each request matches two limits, however many there are."""
    patterns = ["/api/**", "/api/items/{item}", *(f"/api/area-{number}/**" for number in range(count - 2))]
    limits = {
        f"limit-{n}": {"rate": f"{ceiling}/hour", "per": per, "match": match} for n, match in enumerate(patterns)
    }
    identity = {
        "client": {"jwt_claim": "client_id", "secret_env": "BENCH_SECRET"},
        "key": {"api_key_header": "X-Api-Key"},
    }
    return Policy(
        namespace=secrets.token_hex(4),
        store_timeout="30s",
        identity={name: how for name, how in identity.items() if name == per},
        limits=limits,
        guard={"request_rate": f"{10**9}/10s", "error_rate": "100/10s"} if guard else None,
    )


def requests(callers: int, paths: int, per: str, ending: str) -> list[tuple[dict, dict]]:
    made = []
    for number in range(max(callers, paths)):
        caller, path = number % callers, f"/api/items/{number % paths}{ending}"
        ip, headers = f"10.{caller >> 16}.{caller >> 8 & 255}.{caller & 255}", {"host": "api", "accept": "*/*"}
        if per == "client":
            claims = {"client_id": f"client-{caller}", "exp": time.time() + 3600}
            headers["authorization"] = f"Bearer {jwt.encode(claims, os.environ['BENCH_SECRET'])}"
        elif per == "key":
            headers["x-api-key"] = f"key-{caller}"
        decoded, lines = unquote(path), [(name.encode(), value.encode()) for name, value in headers.items()]
        scope = {"type": "http", "method": "GET", "path": decoded, "raw_path": path.encode(), "headers": lines}
        environ = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in headers.items()}
        environ |= {"REQUEST_METHOD": "GET", "PATH_INFO": decoded, "RAW_URI": path, "REMOTE_ADDR": ip}
        made.append((scope | {"client": (ip, 50000)}, environ))
    random.Random(1).shuffle(made)
    return made


def scenario(url: str, callers=1, paths=1, ending="", **options) -> list[object]:
    traffic = requests(callers, paths, options.get("per", "ip"), ending)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as limiters:
        os.environ["CAUDAL_HOST_STORE"] = folder

        def limited(interface, app, store: str):
            limiter = limiters.enter_context(Limiter(policy_for(**options), store=store))
            return interface.RateLimitMiddleware(app, limiter)

        over_asgi = limited(asgi, empty_asgi, folder)
        over_wsgi, over_redis = (limited(wsgi, empty_wsgi, store) for store in (folder, url))

        def call_asgi(request) -> None:
            with suppress(StopIteration):  # on the embedded store it never has to wait
                over_asgi(request[0], None, discard).send(None)

        sides = {
            "ASGI": call_asgi,
            "WSGI": lambda request: over_wsgi(request[1], lambda *_: None),
            "WSGI on Redis": lambda request: over_redis(request[1], lambda *_: None),
        }
        for call in sides.values():
            for request in traffic[-10_000:]:
                call(request)
        return list(take_turns(sides, lambda: cycle(traffic)).values())


def main() -> None:
    os.environ["BENCH_SECRET"] = secrets.token_hex(32)
    with RedisServer() as server:
        print_table(
            "A request that matches two limits, headers on, in µs (99th percentile).",
            ["", "ASGI, embedded", "WSGI, embedded", "WSGI, Redis"],
            ([title, *scenario(server.url, **options)] for title, options in SCENARIOS.items()),
        )


if __name__ == "__main__":
    main()
