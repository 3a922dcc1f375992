"""Lines a second and peak memory of `caudal simulate`, for each format of log: `python -m bench.simulate`.

Each run is the whole command in a process of its own, start-up included, timed by its CPU use. The policy is the
evidence API's. Paths hold ids and new addresses keep arriving, so no cache is flattered. Caddy's and Traefik's
lines have all the fields that those servers write by default.
"""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

OPENERS = {"plain": open, "gzip": partial(gzip.open, compresslevel=6)}  # logrotate's level
RUNS = ((200_000, "plain"), (200_000, "gzip"), (800_000, "plain"))
LINES_A_SECOND = 500
POLICY = """
[identity]
client = { jwt_claim = "client_id", secret_env = "JWT_SECRET" }
[limits]
standard = { rate = "600/minute", per = "client", match = "/api/**", penalize_retries = true }
evidence = { rate = "60/minute", per = "client", match = "/api/v1/evidence/**", penalize_retries = true }
tokens = { rate = "60/minute", per = "ip", match = "/connect/token", penalize_retries = true }
"""
AGENT = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0 Safari/537.36"

Request = tuple[float, str, str, str, str]  # time, address, client, method, target


def traffic(length: int) -> Iterator[Request]:
    dice = random.Random(1)
    for index in range(length):
        at = 1_800_000_000 + index / LINES_A_SECOND - dice.random()
        client, kind = int(2000 * dice.random() ** 3), dice.random()
        address = f"10.0.{client // 256}.{client % 256}"
        if kind < 0.05:
            yield at, f"172.{index >> 16 & 255}.{index >> 8 & 255}.{index & 255}", "", "POST", "/connect/token"
        elif kind < 0.15:
            yield at, address, f"client-{client}", "GET", f"/api/v1/evidence/{dice.randrange(10**6)}"
        elif kind < 0.5:
            yield at, address, f"client-{client}", "GET", f"/api/v1/items/{dice.randrange(10**6)}"
        else:
            yield at, address, f"client-{client}", "GET", f"/api/v1/items?page={dice.randrange(100)}"


def combined(at: float, address: str, client: str, method: str, target: str) -> str:
    time = f"{datetime.fromtimestamp(at, UTC):%d/%b/%Y:%H:%M:%S %z}"
    return f'{address} - {client or "-"} [{time}] "{method} {target} HTTP/1.1" 200 512 "-" "{AGENT}"\n'


def nginx_json(at: float, address: str, client: str, method: str, target: str) -> str:
    line = {"msec": f"{at:.3f}", "request_time": "0.004", "remote_addr": address, "client": client}
    line |= {"request_method": method, "request_uri": target, "status": "200", "http_user_agent": AGENT}
    return json.dumps(line) + "\n"


def caddy_json(at: float, address: str, client: str, method: str, target: str) -> str:
    headers = {"User-Agent": [AGENT], "Accept": ["*/*"], "Accept-Encoding": ["gzip, deflate, br"]}
    tls = {"resumed": False, "version": 772, "cipher_suite": 4865, "proto": "h2", "server_name": "api.example"}
    request = {"remote_ip": address, "remote_port": str(port_at(at)), "client_ip": address, "proto": "HTTP/2.0"}
    request |= {"method": method, "host": "api.example", "uri": target, "headers": headers, "tls": tls}
    answer = {"Server": ["Caddy"], "Alt-Svc": ['h3=":443"; ma=2592000'], "Content-Type": ["application/json"]}
    answer |= {"Content-Length": ["512"], "Date": [f"{datetime.fromtimestamp(at, UTC):%a, %d %b %Y %T} GMT"]}
    line = {"level": "info", "ts": at, "logger": "http.log.access.log0", "msg": "handled request"}
    line |= {"request": request, "bytes_read": 0, "user_id": client, "duration": round(at % 0.008, 9)}
    return json.dumps(line | {"size": 512, "status": 200, "resp_headers": answer}, separators=(",", ":")) + "\n"


def traefik_json(at: float, address: str, client: str, method: str, target: str) -> str:
    second, port, duration = f"{datetime.fromtimestamp(at, UTC):%FT%T}", port_at(at), int(at % 0.008 * 1e9)
    start = f"{second}.{int(at % 1 * 1e9):09}Z"
    line = {"ClientAddr": f"{address}:{port}", "ClientHost": address, "ClientPort": str(port)}
    line |= {"ClientUsername": client or "-", "DownstreamContentSize": 512, "DownstreamStatus": 200}
    line |= {"Duration": duration, "OriginContentSize": 512, "OriginDuration": duration, "OriginStatus": 200}
    line |= {"Overhead": duration // 50, "RequestAddr": "api.example", "RequestContentSize": 0}
    line |= {"RequestCount": int(at % 1e4 * LINES_A_SECOND), "RequestHost": "api.example", "RequestMethod": method}
    line |= {"RequestPath": target, "RequestPort": "-", "RequestProtocol": "HTTP/2.0", "RequestScheme": "https"}
    line |= {"RetryAttempts": 0, "RouterName": "api@docker", "ServiceAddr": "172.18.0.3:8000"}
    line |= {"ServiceName": "api@docker", "ServiceURL": "http://172.18.0.3:8000", "StartLocal": start}
    line |= {"StartUTC": start, "TLSCipher": "TLS_AES_128_GCM_SHA256", "TLSVersion": "1.3"}
    line |= {"entryPointName": "websecure", "level": "info", "msg": "", "time": f"{second}Z"}
    return json.dumps(line, separators=(",", ":")) + "\n"


def port_at(at: float) -> int:
    """Each request has a connection of its own."""
    return 32_768 + int(at * 1e6) % 28_000


def measure(policy: Path, log: Path) -> tuple[dict, float, float]:
    """The report, CPU seconds and peak MiB."""
    command = [sys.executable, "-m", "caudal", "simulate", "--json", "--policy", policy, log]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        report = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    return report, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    print(f"{'format':<14}{'file':<6}{'lines':>10}{'refused':>10}{'lines/s':>10}{'peak MiB':>10}")
    with tempfile.TemporaryDirectory() as folder:
        policy, log = Path(folder, "caudal.toml"), Path(folder, "access.log")
        policy.write_text(POLICY)
        for write in (combined, nginx_json, caddy_json, traefik_json):
            for length, kind in RUNS:
                with OPENERS[kind](log, "wt") as file:
                    file.writelines(write(*request) for request in traffic(length))
                report, cpu_s, peak_mib = measure(policy, log)
                figures = (report["requests"], report["refused"], report["requests"] / cpu_s, peak_mib)
                print(f"{write.__name__:<14}{kind:<6}" + "".join(f"{figure:>10,.0f}" for figure in figures))


if __name__ == "__main__":
    main()
