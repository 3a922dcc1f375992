"""The least that any limiter on LMDB could add inside a framework: `python -m bench.floor`.

The stand-in is no limiter. It adds 1 to the caller's count in one transaction, with no policy, window or ceiling,
and sends two headers only where it is middleware. It runs beside the same apps as in bench/frameworks.py.
"""

import asyncio
import tempfile
from typing import Annotated, Any

import lmdb
from fastapi import Depends

from bench import frameworks
from bench.frameworks import Setting
from bench.turns import print_table


def count(env: lmdb.Environment, caller: str) -> int:
    key, transaction = caller.encode(), env.begin(None, None, True)
    used = int.from_bytes(transaction.get(key, b"")) + 1
    transaction.put(key, used.to_bytes(8))
    transaction.commit()
    return used


class Middleware:
    def __init__(self, app: Any, env: lmdb.Environment) -> None:
        self.app, self.env = app, env


class OverAsgi(Middleware):
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        ours = [
            (b"ratelimit", b'"standard";r=%d' % count(self.env, scope["client"][0])),
            (b"ratelimit-policy", b"-"),
        ]

        async def send_with_headers(message: Any) -> None:
            await send({**message, "headers": message["headers"] + ours} if "headers" in message else message)

        await self.app(scope, receive, send_with_headers)


class OverWsgi(Middleware):
    def __call__(self, environ: Any, start_response: Any) -> Any:
        ours = [
            ("ratelimit", f'"standard";r={count(self.env, environ["REMOTE_ADDR"])}'),
            ("ratelimit-policy", "-"),
        ]
        return self.app(environ, lambda status, headers: start_response(status, headers + ours))


def over_asgi(setting: Setting, env: lmdb.Environment) -> Any:
    app = frameworks.asgi_middleware(setting)[0]
    app.add_middleware(OverAsgi, env=env)
    return app


def over_wsgi(setting: Setting, env: lmdb.Environment) -> Any:
    return OverWsgi(frameworks.on_flask(), env)


def as_dependency(_: Setting, env: lmdb.Environment) -> Any:
    async def charge(user: Annotated[str, Depends(frameworks.current_user)]) -> None:
        count(env, user)

    return frameworks.on_fastapi(frameworks.users_items, dependencies=[Depends(charge)])


def as_throttle(_: Setting, env: lmdb.Environment) -> Any:
    from rest_framework.views import APIView  # it reads Django's settings as it loads

    class Throttle:
        def allow_request(self, request: Any, view: Any) -> int:
            return count(env, request.user.pk)

    class Items(APIView):
        get, throttle_classes = staticmethod(frameworks.django_items), (Throttle,)

    return frameworks.on_django(Items.as_view)


STAND_INS = {
    frameworks.asgi_middleware: over_asgi,
    frameworks.wsgi_middleware: over_wsgi,
    frameworks.fastapi_dependency: as_dependency,
    frameworks.drf_throttle: as_throttle,
}


def contest(build: Any, setting: Setting, env: lmdb.Environment) -> list[str]:
    apps = *build(setting), STAND_INS[build](setting, env)
    bare, *others = (percentiles[49] for percentiles in asyncio.run(frameworks.race(apps)))
    peer, ours, floor = (time - bare for time in others)
    goal = peer / frameworks.CONTESTS[build][1]
    return [build.__name__.replace("_", " "), *(f"{figure:.1f}" for figure in (peer, ours, floor, goal))]


def main() -> None:
    frameworks.configure_django(None)
    with tempfile.TemporaryDirectory() as folder, lmdb.open(folder, sync=False, writemap=True) as env:
        print_table(
            "Median µs added to a request.",
            ["", "Peer", "Caudal", "The stand-in", "Caudal's goal"],
            (contest(build, Setting(frameworks.AMPLE, None, folder), env) for build in STAND_INS),
        )


if __name__ == "__main__":
    main()
