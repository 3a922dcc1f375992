"""The least that any limiter on LMDB could add inside a framework: `python -m bench.floor`.

The stand-in is no limiter. It adds 1 to the caller's count in one transaction and sends two headers, with no
policy, window, ceiling or identity. It runs beside the same apps as in bench/frameworks.py.
"""

import asyncio
import tempfile
from typing import Any

import lmdb

from bench.frameworks import AMPLE, Setting, asgi_middleware, race, wsgi_middleware
from bench.turns import print_table


class StandIn:
    def __init__(self, app: Any, env: lmdb.Environment) -> None:
        self.app, self.env = app, env

    def count(self, address: str) -> int:
        key, transaction = address.encode(), self.env.begin(None, None, True)
        used = int.from_bytes(transaction.get(key, b"")) + 1
        transaction.put(key, used.to_bytes(8))
        transaction.commit()
        return used


class OverAsgi(StandIn):
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        ours = [(b"ratelimit", b'"standard";r=%d' % self.count(scope["client"][0])), (b"ratelimit-policy", b"-")]

        async def send_with_headers(message: Any) -> None:
            await send({**message, "headers": message["headers"] + ours} if "headers" in message else message)

        await self.app(scope, receive, send_with_headers)


class OverWsgi(StandIn):
    def __call__(self, environ: Any, start_response: Any) -> Any:
        ours = [("ratelimit", f'"standard";r={self.count(environ["REMOTE_ADDR"])}'), ("ratelimit-policy", "-")]
        return self.app(environ, lambda status, headers: start_response(status, headers + ours))


def added(title: str, *apps: Any) -> list[str]:
    bare, *others = (percentiles[49] for percentiles in asyncio.run(race(apps)))
    peer, ours, floor = (time - bare for time in others)
    return [title, *(f"{figure:.1f}" for figure in (peer, ours, floor, peer / floor))]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, lmdb.open(folder, sync=False, writemap=True) as env:
        setting = Setting(AMPLE, None, folder)
        fastapi, flask = asgi_middleware(setting)[0], wsgi_middleware(setting)[0]
        fastapi.add_middleware(OverAsgi, env=env)
        print_table(
            "Median µs added to a request.",
            ["", "Peer", "Caudal", "The stand-in", "Times less than the peer, for the stand-in"],
            [
                added("FastAPI", *asgi_middleware(setting), fastapi),
                added("Flask", *wsgi_middleware(setting), OverWsgi(flask, env)),
            ],
        )


if __name__ == "__main__":
    main()
