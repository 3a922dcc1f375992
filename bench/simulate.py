"""Lines a second and peak memory of `caudal simulate`, for two lengths of log: `python -m bench.simulate`.

Each run is the whole command in a process of its own, start-up included, timed by its CPU use. The policy is the
evidence API's. Paths hold ids and new addresses keep arriving, so no cache is flattered.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

LENGTHS = (200_000, 800_000)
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


def measure(policy: Path, log: Path) -> tuple[dict, float, float]:
    """The report, CPU seconds and peak MiB."""
    command = [sys.executable, "-m", "caudal", "simulate", "--json", "--policy", policy, log]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        report = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    return report, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    print(f"{'format':<12}{'lines':>10}{'refused':>10}{'lines/s':>10}{'peak MiB':>10}")
    with tempfile.TemporaryDirectory() as folder:
        policy, log = Path(folder, "caudal.toml"), Path(folder, "access.log")
        policy.write_text(POLICY)
        for write in (combined, nginx_json):
            for length in LENGTHS:
                with log.open("w") as file:
                    file.writelines(write(*request) for request in traffic(length))
                report, cpu_s, peak_mib = measure(policy, log)
                lines, refused = report["requests"], report["refused"]
                print(f"{write.__name__:<12}{lines:>10,}{refused:>10,}{lines / cpu_s:>10,.0f}{peak_mib:>10.0f}")


if __name__ == "__main__":
    main()
