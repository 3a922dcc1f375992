"""A log of live traffic, simulated, gives the same refusals as the live limiter gave."""

import json
import random
from base64 import b64encode
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import unquote
from wsgiref.util import setup_testing_defaults

import pytest

from caudal import Limiter, Policy
from caudal.simulate import ledger
from caudal.wsgi import RateLimitMiddleware
from tests.conftest import START
from tests.simulate.lines import nginx_json, refusals
from tests.support.processes import free_port, program, running, wait_until
from tests.support.threads import serving_wsgi

POLICY = """
trusted_proxies = ["127.0.0.1"]
exempt = ["127.0.0.5"]
identity.client = { header = "X-Client-Id" }
[limits]
standard = { rate = "12/PERIOD", per = "client", match = "/api/**", exclude = "/api/health" }
evidence = { rate = "4/PERIOD", per = "client", match = "/api/evidence/**", penalize_retries = true }
search = { rate = "4/PERIOD", per = [], match = "GET /api/search", algorithm = "token-bucket", cost = 2 }
teams = { rate = "2/PERIOD", per = ["team", "ip"], match = "/teams/{team}", algorithm = "sliding-window" }
logins = { rate = "2/PERIOD", per = "ip", match = "POST /login", count_statuses = [401] }
trial = { rate = "1/PERIOD", per = "client", match = "/api/**", shadow = true }
"""
GUARD = '[guard]\nrequest_rate = "44/PERIOD"\nerror_rate = "22/PERIOD"'
TARGETS = ["/api/items/7", "/api/health", "/api/evidence/9", "/API//%65vidence/9", "/api/search?q=1"]
TARGETS += ["/teams/1", "/teams/caf%C3%A9", "/login", "/login?status=401", "/login?status=503", "/?status=404"]


def application(environ, start_response):
    start_response(f"{environ['QUERY_STRING'].partition('status=')[2] or 200} Whatever", [])
    return [b"{}"]


def traffic(seed, length):
    dice = random.Random(seed)
    for _ in range(length):
        address, client = f"127.0.0.{dice.randint(2, 5)}", dice.choice(["acme", "acme", "zenith", ""])
        yield address, client, dice.choice(["GET", "POST"]), dice.choice(TARGETS)


@pytest.mark.parametrize("guard", ["", GUARD], ids=["limits", "limits and guard"])
@pytest.mark.parametrize("seed", range(3))
def test_the_middleware_over_many_windows(seed, guard, clock, monkeypatch):
    monkeypatch.setattr(ledger, "_FIRST_SWEEP_AT", 1)
    policy, dice, log, live, statuses = (POLICY + guard).replace("PERIOD", "5s"), random.Random(seed), [], {}, []
    with Limiter(Policy.parse(policy), store="memory://", clock=clock) as limiter:
        app = RateLimitMiddleware(application, limiter=limiter)
        for line, (address, client, method, target) in enumerate(traffic(seed, 3000), start=1):
            clock.advance(dice.randrange(60) / 1000 + 7 * (dice.random() < 0.005))
            path, _, query = target.partition("?")
            environ = {"REQUEST_METHOD": method, "PATH_INFO": unquote(path, "latin-1"), "QUERY_STRING": query}
            environ |= {"REMOTE_ADDR": "127.0.0.1", "HTTP_X_FORWARDED_FOR": address, "HTTP_X_CLIENT_ID": client}
            setup_testing_defaults(environ)
            body = json.loads(b"".join(app(environ, lambda status, *_: statuses.append(int(status[:3])))))
            if statuses[-1] == 429:
                live[line] = tuple(body.get("violated-policies", ["guard"]))
            log.append(nginx_json(clock() - START, target, address, method, statuses[-1], client=client))

    replayed = refusals(policy, log)
    assert {line: ("guard",) if "." in names[0] else names for line, names in replayed.items()} == live
    refusing = {name for names in replayed.values() for name in names}
    assert refusing >= {"standard", "evidence", "search", "teams", "logins"}
    assert not guard or refusing >= {"guard.request_rate", "guard.error_rate"}


def nginx(folder, port, upstream_port, log_format):
    temporary = "".join(
        f"{use}_temp_path {folder};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
        http {{
            {temporary}
            log_format json escape=json '{{"msec":"$now","remote_addr":"$remote_addr","request":"$request",'
                '"status":$status,"http_x_client_id":"$http_x_client_id"}}';
            access_log {folder}/access.log {log_format};
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    set $now $msec;
                    proxy_set_header X-Now $now;
                    proxy_set_header X-Forwarded-For $remote_addr;
                    proxy_pass http://127.0.0.1:{upstream_port};
                }}
            }}
        }}""")
    return [program("nginx", "apt install nginx"), "-e", "stderr", "-c", folder / "nginx.conf"]


def caddy(folder, port, upstream_port, log_format):
    lines = [
        "{",
        "admin off",
        "}",
        f"http://:{port} {{",
        "bind 127.0.0.1",
        f"reverse_proxy 127.0.0.1:{upstream_port}",
    ]
    lines += ["log {", f"output file {folder}/access.log", f"format {log_format}", "}", "}"]
    (folder / "Caddyfile").write_text("\n".join(lines))
    return [program("caddy", "apt install caddy"), "run", "--config", folder / "Caddyfile"]


def status_of(port, address, client, method, target):
    headers = {"X-Client-Id": client, "Authorization": f"Basic {b64encode(f'{client}:x'.encode()).decode()}"}
    with closing(HTTPConnection("127.0.0.1", port, source_address=(address, 0))) as connection:
        connection.request(method, target, headers=headers if client else {})
        response = connection.getresponse()
        response.read()
        return response.status


@pytest.mark.parametrize(
    ("proxy", "log_format", "period"),
    [(nginx, "combined", "3000d"), (caddy, "json", "3000d"), (nginx, "json", "100ms")],
)
def test_a_real_proxys_log(proxy, log_format, period, tmp_path):
    """Proxy and limiter read the time moments apart, so for short windows nginx tells the limiter its own."""
    policy, port, log, times = POLICY.replace("PERIOD", period), free_port(), tmp_path / "access.log", [START]
    with Limiter(
        Policy.parse(policy), store="memory://", clock=(lambda: times[-1]) if "ms" in period else None
    ) as live:
        limited = RateLimitMiddleware(application, limiter=live)

        def app(environ, start_response):
            times.append(float(environ.get("HTTP_X_NOW", 0)))
            return limited(environ, start_response)

        homes = dict.fromkeys(["XDG_DATA_HOME", "XDG_CONFIG_HOME"], str(tmp_path))
        with serving_wsgi(app) as upstream, running(proxy(tmp_path, port, upstream, log_format), port, homes):
            statuses = []
            for request in traffic(1, 300):
                statuses.append(status_of(port, *request))
                wait_until(lambda: log.read_bytes().count(b"\n") == len(statuses), what="the log line")

    refused = [line for line, status in enumerate(statuses, start=1) if status == 429]
    assert list(refusals(policy, log.read_bytes())) == refused
    assert len(refused) < 250
    assert len(refused) > 50 or "ms" in period  # how many a short window refuses depends on the machine
