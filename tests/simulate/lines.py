"""Logs made up for a test, and their simulation."""

import io
import json
from datetime import UTC, datetime

from caudal import Policy
from caudal.simulate.simulation import simulate
from tests.conftest import START


def combined(second=0, path="/", ip="203.0.113.9", user="-", method="GET", status=200, zone=UTC):
    time = f"{datetime.fromtimestamp(START + second, zone):%d/%b/%Y:%H:%M:%S %z}"
    return f'{ip} - {user} [{time}] "{method} {path} HTTP/1.1" {status} 512 "-" "curl/8.5"\n'


def nginx_json(second=0, path="/", ip="203.0.113.9", method="GET", status=200, **more):
    line = {"msec": f"{START + second:.3f}", "remote_addr": ip, "request_method": method, "request_uri": path}
    return json.dumps(line | {"status": str(status)} | more) + "\n"


def simulated(policy, *logs, **options):
    """Each log is bytes, or a list of lines."""
    contents = [log if isinstance(log, bytes) else "".join(log).encode() for log in logs]
    files = [(f"log{n}", io.BufferedReader(io.BytesIO(content))) for n, content in enumerate(contents, start=1)]
    return simulate(Policy.parse(policy), files, **options)


def refusals(policy, log, **options):
    """The limits that refuse, by line number."""
    found = []
    simulated(policy, log, on_refusal=found.append, **options)
    return {refusal.line: refusal.refused_by for refusal in found}
