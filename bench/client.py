"""What each client adds to a plain loopback request: `python -m bench.client`.

The server is uvicorn in another process, with an application that does nothing but report two limits.
Plain and paced requests alternate one by one, so that other load on the machine falls on both.
"""

import asyncio
import inspect
import itertools
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import aiohttp
import httpx
import httpx2
import requests

from caudal import client

SECONDS_EACH = 2.0
WARM_UP = 50
QUOTA = 10_000_000

PAIRS: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
    "requests": (requests.Session, client.requests_session),
    "httpx": (httpx.Client, client.httpx_client),
    "httpx async": (httpx.AsyncClient, client.httpx_async_client),
    "httpx2": (httpx2.Client, client.httpx2_client),
    "httpx2 async": (httpx2.AsyncClient, client.httpx2_async_client),
    "aiohttp": (aiohttp.ClientSession, client.aiohttp_session),
}

_remaining = itertools.count(QUOTA, -1)


async def app(scope: Any, receive: Any, send: Any) -> None:
    left = next(_remaining)
    headers = [
        (b"content-type", b"application/json"),
        (b"content-length", b"2"),
        (b"ratelimit-policy", b'"standard";q=%d;w=60, "evidence";q=%d;w=60' % (QUOTA, QUOTA)),
        (b"ratelimit", b'"standard";r=%d;t=41, "evidence";r=%d;t=41' % (left, left)),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"{}"})


def measure() -> dict[str, dict[str, float]]:
    """For each library: the median request, plain and paced, and the difference in percent."""
    with _server() as url:
        return {name: asyncio.run(_compare(url, *pair)) for name, pair in PAIRS.items()}


@contextmanager
def _server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-m", "uvicorn", "bench.client:app", "--fd", str(listener.fileno())]
        quiet = ["--log-level", "error", "--lifespan", "off"]
        root = Path(__file__).parent.parent
        with subprocess.Popen([*command, *quiet], pass_fds=[listener.fileno()], cwd=root) as server:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.terminate()


async def _compare(url: str, make_plain: Callable[[], Any], make_paced: Callable[[], Any]) -> dict[str, float]:
    plain, paced = make_plain(), make_paced()
    samples: dict[Any, list[float]] = {plain: [], paced: []}
    await _time_get(plain, url)  # Returns once the server is up.
    deadline = perf_counter() + SECONDS_EACH
    for turn in itertools.count():
        for session in (plain, paced) if turn % 2 else (paced, plain):
            samples[session].append(await _time_get(session, f"{url}/api/v1/evidence/{id(session)}{turn}"))
        if turn > 2 * WARM_UP and perf_counter() > deadline:
            break
    for session in samples:
        if inspect.isawaitable(closing := (getattr(session, "aclose", None) or session.close)()):
            await closing
    plain_us, paced_us = (median(seconds[WARM_UP:]) * 1e6 for seconds in samples.values())
    return {"plain_us": plain_us, "paced_us": paced_us, "overhead_percent": (paced_us / plain_us - 1) * 100}


async def _time_get(session: Any, url: str) -> float:
    began = perf_counter()
    if isinstance(session, aiohttp.ClientSession):
        response = await session.get(url)
        await response.read()
    elif isinstance(session, httpx.AsyncClient | httpx2.AsyncClient):
        response = await session.get(url)
    else:
        response = session.get(url)
    seconds = perf_counter() - began
    response.raise_for_status()
    return seconds


if __name__ == "__main__":
    print(f"{'':14}{'plain':>10}{'paced':>10}{'overhead':>10}   target: under 5%")
    for library, result in measure().items():
        plain_us, paced_us, percent = result.values()
        print(f"{library:14}{plain_us:7.0f} µs{paced_us:7.0f} µs{percent:9.1f}%")
