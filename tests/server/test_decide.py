"""The decision service by itself, asked as a proxy would ask."""

import asyncio
import json

import httpx
import pytest

from caudal import PolicyError
from caudal.server.decide import DecisionService

TRUST = 'trusted_proxies = ["10.0.0.1"]\n'
POLICY = f"""{TRUST}
exempt = ["192.0.2.99"]
[limits.tokens]
rate = "1/minute"
per = "ip"
match = ["POST /connect/token", "GET /files/**"]
"""
DESCRIPTION = {"x-forwarded-method": "POST", "x-forwarded-uri": "/connect/token", "x-forwarded-for": "192.0.2.1"}


def ask(service, path="/", peer="10.0.0.1", **changes):
    described = DESCRIPTION | {f"x-forwarded-{name.rstrip('_')}": value for name, value in changes.items()}

    async def call():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(service, client=(peer, 4000))) as proxy:
            return await proxy.get(f"http://caudal{path}", headers={k: v for k, v in described.items() if v})

    return asyncio.run(call())


@pytest.fixture
def service(limiter_for):
    return DecisionService(limiter_for(POLICY))


def test_it_decides_on_the_described_request(service, clock):
    allowed, refused = ask(service), ask(service)
    assert (allowed.status_code, allowed.headers["ratelimit"]) == (200, '"tokens";r=0;t=60')
    assert (refused.status_code, refused.json()["instance"]) == (429, "/connect/token")
    assert ask(service, for_="192.0.2.2").status_code == 200
    assert ask(service, method="GET").status_code == 200
    assert ask(service, "/connect/token", uri="/other").status_code == 200
    clock.advance(60)
    assert ask(service).status_code == 200


@pytest.mark.parametrize(
    "uri", ["/connect/token?a=/b", "/connect/%74oken", "//connect/x/../token/", "/Connect/Token"]
)
def test_no_spelling_escapes(service, uri):
    assert [ask(service, uri=uri).status_code, ask(service).status_code] == [200, 429]


def test_an_exempt_caller_is_not_limited(service):
    assert [ask(service, for_="192.0.2.99").status_code for _ in range(2)] == [200, 200]


def test_a_stranger_can_neither_ask_nor_spend(service):
    assert ask(service, peer="10.0.0.2").status_code == 403
    assert "caudal-status" not in ask(service, "/nginx", peer="10.0.0.2").headers
    assert ask(service).status_code == 200


@pytest.mark.parametrize("missing", ["method", "uri", "for_"])
def test_half_a_description_lets_nobody_in(service, missing):
    answer = ask(service, **{missing: None})
    assert answer.status_code == 400
    assert f"x-forwarded-{missing.rstrip('_')}" in answer.text


def test_nginx_gets_any_body_on_one_line(limiter_for):
    body = {"error": "größer"}
    rendered = json.dumps(body, indent=2, ensure_ascii=False).encode() + b"\r\n"
    service = DecisionService(limiter_for(POLICY, renderer=lambda _: ("application/json", rendered)))
    ask(service)
    answer = ask(service, "/nginx")
    assert (answer.status_code, answer.headers["caudal-status"], answer.content) == (403, "429", b"")
    assert "\n" not in answer.headers["caudal-body"]
    assert json.loads(answer.headers["caudal-body"]) == body


def test_an_identity_function_sees_the_described_request(limiter_for):
    toml = f'{TRUST}[limits.a]\nrate = "1/minute"\nper = "client"\nmatch = ["/**"]'
    service = DecisionService(limiter_for(toml, identity={"client": lambda r: r.raw["query_string"].decode()}))
    assert [ask(service, uri=f"/x?{client}").status_code for client in "aba"] == [200, 200, 429]


def test_the_guard_counts_the_callers_requests(limiter_for):
    service = DecisionService(limiter_for(f'{TRUST}[guard]\nrequest_rate = "1/10s"'))
    assert [ask(service, for_=f"192.0.2.{n}").status_code for n in (1, 2, 1)] == [200, 200, 429]


@pytest.mark.parametrize(
    ("toml", "key"),
    [
        (f'{TRUST}[limits.a]\nconcurrent = 1\nper = "ip"\nmatch = ["/x"]', "limits.a.concurrent"),
        (
            f'{TRUST}[limits.a]\nrate = "1/minute"\nper = "ip"\nmatch = ["/x"]\ncount_statuses = [401]',
            "limits.a.count_statuses",
        ),
        (f'{TRUST}[guard]\nerror_rate = "1/10s"', "guard.error_rate"),
        (f'{TRUST}[guard]\nconnection_rate = "1/10s"', "guard.connection_rate"),
        (f"{TRUST}[guard]\nconnections = 1", "guard.connections"),
        ("", "trusted_proxies"),
    ],
)
def test_what_it_cannot_enforce_fails_at_load(limiter_for, toml, key):
    with pytest.raises(PolicyError, match=f"caudal.toml: {key}: .*(decision service|no proxy)"):
        DecisionService(limiter_for(toml))


def test_a_cap_that_the_application_holds_by_name_is_no_obstacle(limiter_for):
    service = DecisionService(limiter_for(f'{POLICY}[limits.a]\nconcurrent = 1\nper = "ip"'))
    assert ask(service).status_code == 200
