"""What every adapter promises about limits that are named in code."""

import pytest

from caudal import CallError
from caudal.http.named import NamedLimits
from tests.frameworks import apps

POLICY = """
[limits.standard]
rate = "10/minute"
per = "user"

[limits.search]
rate = "1/minute"
per = "user"

[jobs.render]
running = 1
per = "user"
phases = [{ name = "work", within = "1h" }]
"""
ANN = {"x-user": "ann"}

on_each = pytest.mark.parametrize("build", apps.WITH_ADAPTERS)


@on_each
def test_limits_named_together_are_charged_all_or_none(build, limiter_for, serve):
    client = serve(build(apps.Api(limiter_for(POLICY)), {"/search": [["standard", "search"]]}))
    responses = [client.get("/search", headers=ANN) for _ in range(2)]
    assert [response.status_code for response in responses] == [200, 429]
    assert {response.headers["ratelimit"] for response in responses} == {'"standard";r=9;t=60, "search";r=0;t=60'}


@on_each
def test_a_limit_that_matches_and_is_named_twice_is_charged_once(build, limiter_for, serve):
    toml = POLICY.replace('per = "user"', 'per = "user"\nmatch = ["/**"]', 1)
    limiter = limiter_for(toml, identity={"user": lambda request: request.header("x-user")})
    named = {"/search": [["standard"], ["search", "standard"], ["search"]]}
    response = serve(build(apps.Api(limiter), named)).get("/search", headers=ANN)
    assert (response.status_code, response.headers["ratelimit"]) == (200, '"standard";r=9;t=60, "search";r=0;t=60')


@on_each
def test_a_known_callers_refusals_do_not_lock_out_its_neighbours(build, limiter_for, serve):
    limiter = limiter_for(f'{POLICY}[guard]\nerror_rate = "2/10s"')
    client = serve(build(apps.Api(limiter), {"/search": [["search"]]}))
    assert [client.get("/search", headers=ANN).status_code for _ in range(5)] == [200, 429, 429, 429, 429]
    assert client.get("/search", headers={"x-user": "bob"}).status_code == 200
    assert [client.get("/search").status_code for _ in range(4)] == [200, 429, 429, 429]
    assert "hostname" in client.get("/api/items", headers=ANN).json()


@on_each
def test_an_unknown_name_fails_at_start_up(build, limiter_for):
    with pytest.raises(CallError, match='Did you mean "search"'):
        build(apps.Api(limiter_for(POLICY)), {"/search": [["serach"]]})


@pytest.mark.parametrize(
    ("names", "arguments", "complaint"),
    [
        ((), {}, "names no limit"),
        (("search",), {}, r"counts by user. Pass user=\.\.\."),
        (("search",), {"usr": str}, 'usr is not a dimension of "search". Did you mean "user"'),
        (("search",), {"user": str, "cost": -1}, "cost must be a whole number"),
        (("search",), {"user": str, "cost": {"standard": 1}}, "not in this call"),
        (("search",), {"user": 1.5}, "user must be text"),
        (("render",), {"user": str}, "is a kind of job"),
    ],
)
def test_other_mistakes_fail_at_start_up(limiter_for, names, arguments, complaint):
    with pytest.raises(CallError, match=complaint):
        NamedLimits(limiter_for(POLICY), names, arguments)
