import json
import socket

import http_sf
import pytest

from caudal import StoreUnavailable

POLICY = """
cors_origins = ["https://app.example"]
[refusal]
type = "https://docs.example/problems/rate-limit"
[limits.standard]
rate = "600/minute"
per = "ip"
match = ["/api/**"]
[limits.evidence]
rate = "1/minute"
per = "ip"
match = ["/api/evidence/**"]
[limits.trial]
rate = "1/minute"
per = "ip"
match = ["/api/**"]
shadow = true
[limits.exports]
concurrent = 3
per = "ip"
match = ["/api/evidence/**"]
[limits.creations]
rate = "1/minute"
per = "workspace"
refusal = { format = "retry-in" }
[limits.logins]
rate = "2/15m"
per = "ip"
match = ["/login/*"]
count_statuses = [401]
"""


def status_in_path(path):
    return int(path[-3:])


def test_responses_carry_each_limit_in_force(serve, clock):
    clock.advance(19)
    headers = serve(POLICY)("/api/evidence/1").headers
    assert headers == {
        "ratelimit": '"standard";r=599;t=41, "evidence";r=0;t=41, "exports";r=2',
        "ratelimit-policy": '"standard";q=600;w=60, "evidence";q=1;w=60, "exports";q=3;qu="concurrent-requests"',
    }
    assert http_sf.parse(headers["ratelimit"].encode(), tltype="list")[0] == ("standard", {"r": 599, "t": 41})


def test_x_ratelimit_headers_are_an_option_and_show_the_tightest_limit(serve, clock):
    headers = serve("x_ratelimit_headers = true\n" + POLICY)("/api/evidence/1").headers
    assert [int(headers[f"x-ratelimit-{name}"]) for name in ("limit", "remaining", "reset")] == [
        1,
        0,
        clock() + 60,
    ]


def test_the_refusal_is_a_problem_with_the_exact_wait(serve, clock):
    call = serve(POLICY)
    call("/api/evidence/1")
    clock.advance(18.2)
    reply = call("/api/evidence/%22%0D%0A<b>")
    assert (reply.status, reply.headers["retry-after"], reply.headers["cache-control"]) == (429, "42", "no-store")
    assert (reply.headers["content-type"], reply.headers["content-length"]) == (
        "application/problem+json",
        str(len(reply.body)),
    )
    assert json.loads(reply.body) == {
        "type": "https://docs.example/problems/rate-limit",
        "title": "Too many requests",
        "status": 429,
        "detail": "Limit reached: evidence. Retry in 42 seconds.",
        "instance": "/api/evidence/%22%0D%0A%3Cb%3E",
        "violated-policies": ["evidence"],
    }
    assert '"standard";r=599' in reply.headers["ratelimit"]


def test_refused_in_a_handler_becomes_that_limits_refusal(serve):
    call = serve(POLICY, handle=lambda path: call.limiter.require("creations", workspace="acme") and 201)
    assert call("/assemblies").status == 201
    reply = call("/assemblies")
    assert (reply.status, reply.headers["retry-after"]) == (429, "60")
    assert json.loads(reply.body) == {
        "error": "RATE_LIMIT_REACHED",
        "message": "Request limit reached",
        "info": {"retryIn": 60},
    }


def test_an_unavailable_store_in_a_handler_is_a_503_and_other_errors_pass_through(serve):
    def handle(path):
        raise StoreUnavailable if path == "/jobs" else KeyError

    call = serve(POLICY, handle=handle)
    assert call("/jobs").status == 503
    with pytest.raises(KeyError):
        call("/api/evidence/1")
    assert call.limiter.usage(ip="198.51.100.1")["exports"].used == 0


def test_python_may_render_the_refusal(serve):
    call = serve(
        POLICY, renderer=lambda refusal: ("text/plain", f"{refusal.refused_by} {refusal.retry_after}".encode())
    )
    call("/api/evidence/1")
    reply = call("/api/evidence/1")
    assert (reply.body, reply.headers["content-type"], reply.headers["retry-after"]) == (
        b"('evidence',) 60",
        "text/plain",
        "60",
    )


def test_only_a_listed_page_may_read_a_refusal(serve):
    call = serve(POLICY)
    call("/api/evidence/1")
    listed, other = (
        call("/api/evidence/1", {"Origin": origin}).headers
        for origin in ("https://app.example", "https://x.example")
    )
    assert listed["access-control-allow-origin"] == "https://app.example"
    assert {"retry-after", "ratelimit"} <= set(listed["access-control-expose-headers"].split(", "))
    assert "access-control-allow-origin" not in other


def test_a_ban_holds_on_every_limited_route(serve):
    call = serve(POLICY)
    call.limiter.ban(ip="198.51.100.1", duration="1h")
    assert (call("/api/x").status, call("/api/x").headers["retry-after"]) == (429, "3600")
    assert call("/api/x", peer="198.51.100.2").status == 200


def test_count_statuses_gives_back_all_but_those_and_server_errors(serve):
    call = serve(POLICY, handle=status_in_path)
    statuses = [200, 302, 400, 200, 401, 200, 500]
    assert [call(f"/login/{status}").status for status in statuses] == statuses
    assert call("/login/200").status == 429


def test_the_guard_counts_what_it_refuses_and_clears_when_the_flood_stops(serve, clock):
    call = serve('[guard]\nrequest_rate = "5/10s"')
    replies = [call("/anything") for _ in range(20)]
    assert [reply.status for reply in replies] == [200] * 5 + [429] * 15
    body = json.loads(replies[-1].body)
    assert (body["error"], body["hostname"], bool(body["message"])) == (
        "429 Too Many Requests",
        socket.gethostname(),
        True,
    )
    assert call("/anything", peer="198.51.100.2").status == 200
    for _ in range(20):
        call("/anything", peer="198.51.100.3")
    clock.advance(int(replies[-1].headers["retry-after"]) - 1)
    assert call("/anything", peer="198.51.100.3").status == 429
    clock.advance(1)
    assert call("/anything").status == 200


def test_guard_errors_are_4xx_but_not_a_named_clients_own_quota(serve):
    toml = '[guard]\nerror_rate = "3/10s"\n[limits.a]\nrate = "1/minute"\nper = "client"\nmatch = "/api/*"'
    call = serve(toml, handle=status_in_path, identity={"client": lambda request: request.header("X-User")})
    assert [call("/api/200", {"X-User": "ann"}).status for _ in range(6)] == [200] + [429] * 5
    assert [call("/500").status for _ in range(5)] == [500] * 5
    assert [call(path).status for path in ("/404", "/api/200", "/api/200", "/200", "/401", "/200")] == [
        404,
        200,
        429,
        200,
        401,
        429,
    ]
