import random
import tracemalloc

import pytest

from caudal import CallError
from caudal.engine.keys import digest
from caudal.limiter.survey import HeavyCaller, heavy_callers

POLICY = """
[limits.standard]
rate = "100/minute"
per = "client"

[limits.smooth]
rate = "100/minute"
algorithm = "sliding-window"
per = "client"

[limits.search]
rate = "1/second"
algorithm = "token-bucket"
burst = 50
per = "client"

[limits.exports]
concurrent = 2
per = "client"

[jobs.assembly]
running = 4
per = ["workspace", "region"]
phases = [{ name = "upload", within = "1h" }]

[plans.large]
standard = 1000
search = 10
assembly = { running = 40 }

[plans.small]
standard = 10
smooth = 10
"""


@pytest.fixture
def limiter(limiter_for):
    return limiter_for(POLICY)


def listed(limiter, top=20):
    return [(*row.subject.values(), row.used, row.ceiling) for row in heavy_callers(limiter, top)]


def test_callers_are_ranked_by_the_share_of_their_own_ceiling(limiter, clock):
    limiter.set_plan("large", client="whale")
    limiter.grant("standard", 4, client="minnow")
    for client, cost in {"whale": 500, "plain": 60, "minnow": 3}.items():
        limiter.require("standard", client=client, cost=cost)
    clock.advance(19)
    assert heavy_callers(limiter) == [
        HeavyCaller("standard", {"client": "minnow"}, 3, 4, 41, "grant", False, False),
        HeavyCaller("standard", {"client": "plain"}, 60, 100, 41, "default", False, False),
        HeavyCaller("standard", {"client": "whale"}, 500, 1000, 41, "plan large", False, False),
    ]
    clock.advance(41)
    assert heavy_callers(limiter) == []


def test_a_caller_over_a_lowered_ceiling_comes_first(limiter):
    for client, cost in {"full": 100, "cut": 20, "stopped": 1}.items():
        limiter.require("standard", client=client, cost=cost)
    limiter.grant("standard", 10, client="cut")
    limiter.grant("standard", 0, client="stopped")
    limiter.ban(client="cut")
    assert listed(limiter) == [("stopped", 1, 0), ("cut", 20, 10), ("full", 100, 100)]
    assert [row.banned for row in heavy_callers(limiter)] == [False, True, False]


def test_slots_and_jobs_count_and_a_plan_covers_every_region(limiter):
    limiter.set_plan("large", workspace="big")
    for workspace in ("big", "big", "small"):
        limiter.jobs.start("assembly", workspace=workspace, region="eu")
    with limiter.hold("exports", client="acme"):
        assert listed(limiter) == [("acme", 1, 2), ("small", "eu", 1, 4), ("big", "eu", 2, 40)]


def test_the_top_is_what_asking_about_every_caller_gives(limiter, clock):
    chance, clients = random.Random(7), [f"c{number}" for number in range(600)]
    for client in chance.sample(clients, 40):
        limiter.set_plan(chance.choice(["large", "small"]), client=client)
    for _ in range(3):
        for client in clients:
            limiter.admit(
                chance.choice(["standard", "smooth", "search"]), client=client, cost=chance.randrange(60)
            )
        clock.advance(23)
    usages = {(name, c): use for c in clients for name, use in limiter.usage(client=c).items()}
    found = heavy_callers(limiter, 50)
    assert [row.share for row in found] == sorted((u.used / u.ceiling for u in usages.values()), reverse=True)[:50]
    for row in found:
        use = usages[row.limit, row.subject["client"]]
        assert (row.used, row.ceiling, row.reset_after) == (use.used, use.ceiling, use.reset_after)


def test_api_keys_show_as_digests_and_caudals_own_counters_do_not_show(limiter_for):
    limiter = limiter_for('[identity]\nclient = { api_key_header = "X-Api-Key" }\n' + POLICY)
    limiter.require("standard", "seen:client", client="secret-key")
    assert listed(limiter) == [(digest("secret-key"), 1, 100)]


def test_memory_does_not_grow_with_the_number_of_callers(limiter):
    def peak_bytes_with(callers):
        for number in callers:
            limiter.admit("standard", client=f"c{number}")
        tracemalloc.start()
        try:
            assert len(heavy_callers(limiter)) == 20
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak_bytes_with(range(2000))
    assert peak_bytes_with(range(2000, 12_000)) < 2 * few


def test_top_must_be_positive(limiter):
    with pytest.raises(CallError, match="top must be at least 1"):
        heavy_callers(limiter, 0)
