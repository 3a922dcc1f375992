"""The same HTTP scenarios on every framework, with limits that `match` and with limits named in code."""

from contextlib import suppress

import httpx
import pytest

from tests.frameworks import apps
from tests.support.processes import wait_until

PREFLIGHT = {"origin": "https://app.example", "access-control-request-method": "GET"}

BY_HAND = '[limits.by-hand]\nrate = "1/minute"\nper = "user"\n'
LIMITS = {
    "search": ('rate = "2/minute"', ["/search"]),
    "logins": ('rate = "2/minute"\ncount_statuses = [401]', ["/login"]),
    "exports": ("concurrent = 1", ["/export", "/broken-export", "/crash"]),
}

WAYS = [
    *(pytest.param((build, False), id=f"{build.__name__}-matched") for build in apps.ALL),
    *(pytest.param((build, True), id=f"{build.__name__}-named") for build in apps.WITH_ADAPTERS),
]


@pytest.fixture(params=WAYS)
def start(request, limiter_for, serve):
    """Starts the API, and returns it with a client that calls as ann."""
    build, by_name = request.param
    started = []

    def start(top=""):
        toml = "".join(
            f'[limits.{name}]\n{rule}\nper = "user"\n' + ("" if by_name else f"match = {paths}\n")
            for name, (rule, paths) in LIMITS.items()
        )
        identity = {} if by_name else {"user": lambda request: request.header("x-user")}
        named = {path: [[name]] for name, (_, paths) in LIMITS.items() for path in paths} if by_name else {}
        api = apps.Api(limiter_for(f"{top}\n{toml}{BY_HAND}", identity=identity))
        started.append(api)
        client = serve(build(api, named))
        client.headers["x-user"] = "ann"
        return api, client

    yield start
    for api in started:
        api.streams_may_end.set()


def statuses(client, path, times, **headers):
    headers = {f"x-{name}": value for name, value in headers.items()}
    return [client.get(path, headers=headers).status_code for _ in range(times)]


def is_admitted_to_export(client):
    with client.stream("GET", "/export") as response:
        return response.status_code == 200


def test_a_caller_is_refused_over_its_limit_until_the_window_ends(start, clock):
    api, client = start()
    clock.advance(19)
    first, _, refusal = (client.get("/search") for _ in range(3))

    assert first.headers["ratelimit"] == '"search";r=1;t=41'
    assert first.headers["ratelimit-policy"] == '"search";q=2;w=60'
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "41")
    assert refusal.headers["ratelimit"] == '"search";r=0;t=41'
    assert refusal.headers["content-type"] == "application/problem+json"
    assert (refusal.json()["instance"], refusal.json()["violated-policies"]) == ("/search", ["search"])
    assert api.served == ["/search"] * 2
    assert "ratelimit" not in client.get("/api/items").headers
    clock.advance(40)
    assert statuses(client, "/search", 1) == [429]
    clock.advance(1)
    assert statuses(client, "/search", 1) == [200]


def test_each_user_has_a_count_and_strangers_share_one_by_address(start):
    _, client = start()
    for user in ("ann", "bob", ""):
        assert statuses(client, "/search", 3, user=user) == [200, 200, 429]


def test_exempt_callers_are_not_limited(start):
    _, client = start('exempt = ["127.0.0.1"]')
    assert statuses(client, "/search", 3) == [200] * 3
    assert "ratelimit" not in client.get("/search").headers


def test_preflights_are_free(start):
    _, client = start()
    assert all(client.options("/search", headers=PREFLIGHT).is_success for _ in range(3))
    assert statuses(client, "/search", 3) == [200, 200, 429]


def test_a_handlers_own_refusal_or_outage_gets_the_policys_answer(start):
    _, client = start('[refusal]\nformat = "retry-in"')
    allowed, refusal, outage = map(client.get, ["/charges", "/charges", "/outage"])
    assert (allowed.status_code, refusal.status_code, refusal.headers["retry-after"]) == (200, 429, "60")
    assert refusal.json() == {
        "error": "RATE_LIMIT_REACHED",
        "message": "Request limit reached",
        "info": {"retryIn": 60},
    }
    assert (outage.status_code, outage.json()["status"], outage.headers["retry-after"]) == (503, 503, "1")


def test_only_the_counted_statuses_are_kept(start):
    _, client = start()
    assert statuses(client, "/login", 3) == [200] * 3
    assert statuses(client, "/login", 3, password="wrong") == [401, 401, 429]


def test_a_stream_holds_its_slot_until_it_ends(start):
    api, client = start()
    with client.stream("GET", "/export") as stream:
        assert statuses(client, "/export", 1) == [429]
        api.streams_may_end.set()
        assert stream.read().endswith(b"end")
    assert statuses(client, "/export", 2) == [200, 200]


def test_a_slot_is_freed_by_a_crash_a_hang_up_and_a_broken_stream(start):
    api, client = start()
    assert statuses(client, "/crash", 1) == [500]
    wait_until(lambda: is_admitted_to_export(client), 10, "the crash's slot")
    wait_until(lambda: is_admitted_to_export(client), 10, "the hang-up's slot")

    def break_a_stream():
        with suppress(httpx.RemoteProtocolError), client.stream("GET", "/broken-export") as stream:
            if stream.is_success:
                api.streams_may_end.set()
                stream.read()
        return api.streams_may_end.is_set()

    wait_until(break_a_stream, 10, "the second hang-up's slot")
    wait_until(lambda: is_admitted_to_export(client), 10, "the broken stream's slot")
