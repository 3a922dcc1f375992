"""`caudal serve --decide` beside an empty ASGI app on uvicorn: `python -m bench.decide [ROUNDS]`.

wrk asks as a proxy would, for a caller with an API key. The two servers share one core and take turns of a second.
On a small machine wrk can hold a server back, so requests per second of the server's CPU time are given too.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from bench.gateway import PROXY_CORE, Result, load, on_cores
from tests.support.processes import free_port, running

TARGET = 0.6
EMPTY, DECIDE = "empty ASGI app", "caudal serve --decide"
POLICY = """
trusted_proxies = ["127.0.0.1"]
identity.client = { api_key_header = "X-Api-Key" }
limits.standard = { rate = "1000000000/minute", per = "client", match = ["/api/**"] }
"""
QUESTION = {
    "X-Forwarded-Method": "GET",
    "X-Forwarded-Uri": "/api/items?page=2",
    "X-Forwarded-For": "192.0.2.1",
    "X-Api-Key": "bench-key",
}


async def empty(scope: Any, receive: Any, send: Any) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body", "body": b""})


def measure(rounds: int = 3) -> dict[str, Result]:
    """For each server, the median of its rounds."""
    python, ports = [sys.executable, "-m"], (free_port(), free_port())
    with tempfile.TemporaryDirectory() as folder:
        policy = Path(folder, "caudal.toml")
        policy.write_text(POLICY)
        lean = ["--no-access-log", "--no-proxy-headers", "--no-server-header", "--lifespan", "off"]
        uvicorn = on_cores([PROXY_CORE], *python, "uvicorn", "bench.decide:empty", "--port", ports[0], *lean)
        caudal = on_cores(
            [PROXY_CORE], *python, "caudal", "serve", "--decide", "--policy", policy, "--port", ports[1]
        )
        with (
            running(uvicorn, ports[0], cwd=Path(__file__).parent.parent) as bare,
            running(caudal, ports[1], {"CAUDAL_STORE": folder}) as deciding,
        ):
            _prove_that_it_counts(ports[1])
            turns = [[_load(bare.pid, ports[0]), _load(deciding.pid, ports[1])] for _ in range(rounds)]
    by_server = zip((EMPTY, DECIDE), zip(*turns, strict=True), strict=True)
    return {name: Result(*map(median, zip(*results, strict=True))) for name, results in by_server}


def _prove_that_it_counts(port: int) -> None:
    with build_opener(ProxyHandler({})).open(Request(f"http://127.0.0.1:{port}", headers=QUESTION)) as answer:
        if '"standard";r=999999999' not in answer.headers.get("ratelimit", ""):
            sys.exit(f"The decision service did not charge the request: {answer.headers}")


def _load(pid: int, port: int) -> Result:
    return load(pid, f"http://127.0.0.1:{port}", QUESTION, seconds=1)


if __name__ == "__main__":
    figures = measure(*map(int, sys.argv[1:]))
    print(f"{'':<24}{'a second':>10}{'a CPU second':>14}{'p99 ms':>9}")
    for server, (rate, cpu_rate, p99_ms) in figures.items():
        print(f"{server:<24}{rate:>10,.0f}{cpu_rate:>14,.0f}{p99_ms:>9.1f}")
    ours, theirs = figures[DECIDE], figures[EMPTY]
    print(
        f"--decide reaches {ours.per_second / theirs.per_second:.2f} of the empty app "
        f"({ours.per_cpu_second / theirs.per_cpu_second:.2f} by CPU time); the target is {TARGET}."
    )
