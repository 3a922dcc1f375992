"""The evidence API's policy behind real proxies, configured by the files in examples/proxies.

Traefik joins in when CAUDAL_TEST_TRAEFIK is the path of its program.
"""

import os
import socket
from pathlib import Path
from types import SimpleNamespace

import httpx
import jwt
import pytest

from caudal import Limiter, Policy
from caudal.server.connections import Ticket
from caudal.server.decide import DecisionService
from caudal.server.decide_protocol import DecisionProtocol
from tests.support.processes import free_port, program, running, wait_until
from tests.support.threads import serving_asgi

EXAMPLES = Path(__file__).parents[2] / "examples"
SECRET = "the secret that this test signs its tokens with"
EVIDENCE = "/api/v1/evidence/7"
PAGE = "https://app.example"
TRAEFIK = os.environ.get("CAUDAL_TEST_TRAEFIK")

NGINX_MAIN = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    include nginx.conf;
}
"""
NGINX_EXTRAS = """
    location /api/redirected { try_files /no-such-file @again; }
    location @again { try_files /no-such-file /api/at-last; }
    location /api/closed { deny all; }
    location / {
"""


def command_for(name, folder):
    if name == "nginx":
        site = folder / "nginx.conf"
        site.write_text(site.read_text().replace("    location / {\n", NGINX_EXTRAS))
        (folder / "main.conf").write_text(NGINX_MAIN)
        return [program("nginx", "apt install nginx"), "-e", "stderr", "-p", folder, "-c", folder / "main.conf"]
    if name == "caddy":
        return [program("caddy", "apt install caddy"), "run", "--config", "Caddyfile"]
    return [TRAEFIK, "--configFile", "traefik.toml"]


@pytest.fixture(scope="module", params=["nginx", "caddy", *(["traefik"] if TRAEFIK else [])])
def site(request, tmp_path_factory):
    """A proxy, an API behind it, and whichever decision service a test puts in `site.service`."""
    unlimited = Limiter(Policy(trusted_proxies=["127.0.0.1"]), store="memory://")
    site = SimpleNamespace(proxy=request.param, service=DecisionService(unlimited), served=[])

    async def api(scope, receive, send):
        site.served.append((scope["method"], scope["path"], (await receive())["body"]))
        status = 403 if scope["path"] == "/api/forbidden" else 200
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body", "body": b"from the API"})

    folder, port = tmp_path_factory.mktemp(site.proxy), free_port()
    site.url = f"http://127.0.0.1:{port}"

    class CurrentService:
        def __getattr__(self, name):
            return getattr(site.service, name)

        def __call__(self, *call):
            return site.service(*call)

    def protocol(config, server_state, app_state, _loop):
        return DecisionProtocol(config, server_state, app_state, 10, CurrentService(), Ticket())

    with unlimited, serving_asgi(api) as api_port, serving_asgi(api, http=protocol) as caudal_port:
        for example in (EXAMPLES / "proxies").iterdir():
            text = example.read_text()
            for theirs, ours in {8080: port, 8000: api_port, 9000: caudal_port}.items():
                text = text.replace(f":{theirs}", f":{ours}")
            (folder / example.name).write_text(text)
        homes = dict.fromkeys(["XDG_CONFIG_HOME", "XDG_DATA_HOME"], str(folder))
        with running(command_for(site.proxy, folder), port, homes, folder):
            wait_until(lambda: httpx.get(site.url, trust_env=False).is_success, what="the proxy's routes")
            yield site


@pytest.fixture
def limiter(site, tmp_path, clock, monkeypatch):
    monkeypatch.setenv("EVIDENCE_TOKEN_SECRET", SECRET)
    monkeypatch.setenv("CAUDAL_HOST_STORE", str(tmp_path))
    toml = (EXAMPLES / "evidence_api" / "caudal.toml").read_text()
    policy = Policy.parse(f'trusted_proxies = ["127.0.0.1"]\ncors_origins = ["{PAGE}"]\n{toml}')
    with Limiter(policy, store=tmp_path, clock=clock) as limiter:
        site.service, site.served = DecisionService(limiter), []
        yield limiter


@pytest.fixture
def caller(site, limiter, clock):
    """The client acme, on an address that is not the proxy's."""
    token = jwt.encode({"client_id": "acme", "aud": "evidence-api", "exp": clock() + 3600}, SECRET)
    transport = httpx.HTTPTransport(local_address="127.0.0.2")
    with httpx.Client(base_url=site.url, transport=transport, headers={"authorization": f"Bearer {token}"}) as it:
        yield it


def used(limiter, name, **subject):
    return limiter.usage(**subject)[name].used


def test_the_refusal_arrives_whole(site, caller, clock):
    clock.advance(19)
    assert {caller.get(EVIDENCE).status_code for _ in range(60)} == {200}
    refusal = caller.get(f"{EVIDENCE}?page=2", headers={"origin": PAGE})

    assert refusal.status_code == 429
    assert refusal.json() == {
        "type": "https://docs.example/problems/rate-limit",
        "title": "Too many requests",
        "status": 429,
        "detail": "Limit reached: evidence. Retry in 41 seconds.",
        "instance": EVIDENCE,
        "violated-policies": ["evidence"],
    }
    expected = {
        "retry-after": "41",
        "content-type": "application/problem+json",
        "cache-control": "no-store",
        "ratelimit": '"standard";r=540;t=41, "evidence";r=0;t=41',
        "ratelimit-policy": '"standard";q=600;w=60, "evidence";q=60;w=60',
        "access-control-allow-origin": PAGE,
    }
    assert {name: refusal.headers.get(name) for name in expected} == expected
    assert len(site.served) == 60
    clock.advance(41)
    assert caller.get(EVIDENCE).status_code == 200


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", EVIDENCE),
        ("HEAD", EVIDENCE),
        ("GET", f"{EVIDENCE}.html"),
        ("GET", f"{EVIDENCE}/{'%C3%A9' * 1200}"),
    ],
    ids=["post", "head", "extension", "long path"],
)
def test_any_request_can_be_refused(caller, limiter, method, path):
    limiter.require("evidence", cost=60, client="acme")
    refusal = caller.request(method, path, content=b"x" * 1000 if method == "POST" else None)
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "60")
    assert refusal.headers["content-type"] == "application/problem+json"
    assert method == "HEAD" or refusal.json()["instance"] == path


def test_an_admitted_request_is_served_whole_and_charged_once(site, caller, limiter):
    response = caller.post("/api/items", content=b"a body")
    assert (response.text, site.served) == ("from the API", [("POST", "/api/items", b"a body")])
    assert used(limiter, "standard", client="acme") == 1
    if site.proxy != "traefik":  # which cannot copy headers to an admitted response
        assert response.headers["ratelimit"] == '"standard";r=599;t=60'
        assert response.headers["ratelimit-policy"] == '"standard";q=600;w=60'


def test_an_unlimited_path_gets_no_headers(caller):
    response = caller.get("/about")
    assert response.status_code == 200
    assert not [name for name in response.headers if name.startswith(("ratelimit", "caudal"))]


def test_the_apis_own_403_is_left_alone(caller):
    response = caller.get("/api/forbidden")
    assert (response.status_code, response.text) == (403, "from the API")


@pytest.mark.parametrize(
    "claims",
    [
        {"x-forwarded-uri": "/about", "x-forwarded-method": "OPTIONS", "x-forwarded-for": "192.0.2.1"},
        {"x_forwarded_uri": "/about", "x-original-uri": "/about", "forwarded": "for=192.0.2.1"},
        {"connection": "x-forwarded-uri, x-forwarded-for, x-forwarded-method"},
        {"connection": "upgrade", "upgrade": "websocket"},
    ],
    ids=["description", "lookalikes", "hop-by-hop", "upgrade"],
)
def test_a_caller_cannot_describe_its_own_request(site, caller, limiter, claims):
    limiter.require("tokens", cost=60, ip="127.0.0.2")
    assert caller.get("/connect/token", headers=claims).status_code == 429
    assert not site.served


def test_a_store_outage_can_answer_503(site, caller):
    toml = '[limits.a]\nrate = "1/minute"\nper = "ip"\nmatch = ["/**"]'
    policy = Policy.parse(f'trusted_proxies = ["127.0.0.1"]\non_store_failure = "deny"\n{toml}')
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        with Limiter(policy, store=f"redis://127.0.0.1:{nobody.getsockname()[1]}") as limiter:
            site.service = DecisionService(limiter)
            response = caller.get("/about")
    assert (response.status_code, response.headers["retry-after"], response.json()["status"]) == (503, "1", 503)


@pytest.mark.parametrize("site", ["nginx"], indirect=True)
def test_internal_redirects_are_charged_once(site, caller, limiter):
    response = caller.get("/api/redirected")
    assert site.served == [("GET", "/api/at-last", b"")]
    assert response.headers["ratelimit"] == '"standard";r=599;t=60'
    assert used(limiter, "standard", client="acme") == 1


@pytest.mark.parametrize("site", ["nginx"], indirect=True)
def test_nginxs_own_403_stays_a_403(caller):
    assert caller.get("/api/closed").status_code == 403


def test_the_example_policy_can_be_served():
    with Limiter(EXAMPLES / "proxies" / "caudal.toml", store="memory://") as limiter:
        assert DecisionService(limiter).gate.charger.routes.find("GET", EVIDENCE).names == ("standard", "evidence")
