"""The gateway beside HAProxy and a FastAPI, slowapi and httpx proxy: `python -m bench.gateway [SECONDS_EACH]`.

Each proxy has one core, and wrk and the upstream run on the others. On a small machine those two can hold a
fast proxy back, so requests per second of the proxy's own CPU time are given too. Needs Linux, haproxy and wrk.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import free_port, running

SETUP = Path(__file__).with_name("gateway_setup")
CONNECTIONS = 64
API_KEY = "bench-key"
ADMITTED, REFUSED = "/api/items", "/spent"
CAUDAL, HAPROXY, SLOWAPI = "Caudal", "HAProxy", "FastAPI, slowapi, httpx"
TARGETS = {HAPROXY: 0.15, SLOWAPI: 10}

PROXY_CORE, *OTHER_CORES = sorted(os.sched_getaffinity(0))


class Result(NamedTuple):
    per_second: float
    per_cpu_second: float
    p99_ms: float


def program(name: str) -> str:
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or sys.exit(f"Install {name} first.")


def on_cores(cores: list[int], *command: object) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cores or [PROXY_CORE])), *map(str, command)]


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def status_of(port: int, path: str) -> int:
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path, headers={"X-Api-Key": API_KEY})
        return connection.getresponse().status
    finally:
        connection.close()


def load(pid: int, url: str, headers: dict[str, str], seconds: int, refused: bool = False) -> Result:
    options = "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout=30s", "-s", SETUP / "summary.lua"
    wrk = on_cores(OTHER_CORES, program("wrk"), *options, *(f"-H{k}: {v}" for k, v in headers.items()), url)
    cpu_before = cpu_seconds(pid)
    totals = json.loads(subprocess.check_output(wrk).splitlines()[-1])
    cpu, requests = cpu_seconds(pid) - cpu_before, totals["requests"]
    if totals["broken"] or totals["not_ok"] != (requests if refused else 0):
        sys.exit(f"{url} was not answered as expected: {totals}")
    return Result(requests / totals["duration_us"] * 1e6, requests / cpu, totals["p99_us"] / 1000)


def proxies(port: int, upstream_port: int) -> dict[str, list[object]]:
    python, policy, upstream = [sys.executable, "-m"], SETUP / "caudal.toml", f"http://127.0.0.1:{upstream_port}"
    return {
        CAUDAL: [*python, "caudal", "serve", "--policy", policy, "--upstream", upstream, "--port", port],
        HAPROXY: [program("haproxy"), "-f", SETUP / "haproxy.cfg"],
        SLOWAPI: [*python, "uvicorn", "slowapi_proxy:app", "--port", port, "--no-access-log"],
    }


def run_all(seconds: int, store: str) -> dict[str, dict[str, Result]]:
    port, upstream_port = free_port(), free_port()
    env = {"PORT": str(port), "UPSTREAM_PORT": str(upstream_port), "CAUDAL_STORE": store}
    url, results = f"http://127.0.0.1:{port}", {}
    with running(on_cores(OTHER_CORES, program("haproxy"), "-f", SETUP / "upstream.cfg"), upstream_port, env):
        for name, command in proxies(port, upstream_port).items():
            with running(on_cores([PROXY_CORE], *command), port, env, cwd=SETUP) as proxy:
                statuses = [status_of(port, path) for path in (ADMITTED, REFUSED, REFUSED)]
                if statuses != [200, 200, 429]:
                    sys.exit(f"{name} does not enforce the limits: {statuses}")
                results[name] = {
                    path: load(proxy.pid, url + path, {"X-Api-Key": API_KEY}, seconds, refused=path == REFUSED)
                    for path in (REFUSED, ADMITTED)
                }
    return results


def main(seconds: int = 2) -> None:
    with tempfile.TemporaryDirectory() as store:
        results = run_all(seconds, store)
    for title, path in ("Proxied", ADMITTED), ("Refused", REFUSED):
        print(f"{title:<26}{'a second':>10}{'a CPU second':>14}{'p99 ms':>9}")
        for name, by_path in results.items():
            rate, cpu_rate, p99_ms = by_path[path]
            print(f"  {name:<24}{rate:>10,.0f}{cpu_rate:>14,.0f}{p99_ms:>9.1f}")
    ours = results[CAUDAL][ADMITTED]
    for name, target in TARGETS.items():
        theirs = results[name][ADMITTED]
        print(
            f"Caudal proxies {ours.per_second / theirs.per_second:.2f} times as many as {name} "
            f"({ours.per_cpu_second / theirs.per_cpu_second:.2f} by CPU time); the target is {target}."
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
