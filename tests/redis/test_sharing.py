"""Many hosts, threads, tasks and forks on one healthy Redis."""

import asyncio
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from caudal import Limiter, Policy
from caudal.stores.redis.script import BATCHES_PER_CALL
from tests.support.redis_faults import counters_without_expiry, relay

POLICY = """
[limits.standard]
rate = "300/10y"
per = "client"
[limits.search]
rate = "300/30d"
algorithm = "token-bucket"
per = "client"
[limits.everyone]
rate = "100000/10y"
algorithm = "sliding-window"
per = []
[limits.exports]
concurrent = 2
per = "client"
[plans.big]
standard = 400
"""

SKEWED_HOST = """
import sys, time
real, skew = time.time, int(sys.argv[3])
time.time, time.time_ns = lambda: real() + skew, lambda: int((real() + skew) * 1e9)
from caudal import Limiter
limiter = Limiter(sys.argv[1], store=sys.argv[2], clock=time.time)
print(flush=True)
input()
print(sum(limiter.admit("standard", client="acme").allowed for _ in range(150)))
"""


def test_hosts_whose_clocks_are_30_seconds_apart_admit_exactly_the_limit(shared_redis, policy_file):
    # By their own clocks the three would be in different windows, and each would have all 100.
    policy = policy_file('store_timeout = "10s"\n[limits.standard]\nrate = "100/30s"\nper = "client"')
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", SKEWED_HOST, policy, shared_redis.url, str(skew)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for skew in (-30, 0, 30)
    ]
    for host in hosts:
        host.stdout.readline()
    if (left_s := 30 - time.time() % 30) < 4:
        time.sleep(left_s)
    for host in hosts:
        host.stdin.write(b"\n")
        host.stdin.flush()
    assert sum(int(host.communicate()[0]) for host in hosts) == 100


def test_threads_and_tasks_together_admit_exactly_the_limit(shared_redis, limiter_on):
    limiter = limiter_on(shared_redis.url, POLICY)

    async def in_tasks():
        calls = [limiter.admit_async("standard", "everyone", client="acme") for _ in range(100)]
        return await asyncio.gather(*calls)

    def work(worker):
        if worker % 2:
            return asyncio.run(in_tasks())
        return [limiter.admit("standard", "everyone", client="acme") for _ in range(100)]

    with ThreadPoolExecutor(6) as threads:
        decisions = [decision for some in threads.map(work, range(6)) for decision in some]
    assert sorted(decision.remaining["standard"] for decision in decisions if decision) == list(range(300))
    assert limiter.usage()["everyone"].used == 300


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_children_use_their_own_connections_and_threads(shared_redis, limiter_on):
    limiter = limiter_on(shared_redis.url, POLICY)

    def spend(client):
        for left in range(299, 200, -2):
            assert limiter.admit("standard", client=client).remaining == {"standard": left}
            assert asyncio.run(limiter.admit_async("standard", client=client)).remaining == {"standard": left - 1}

    spend("before")
    children = [multiprocessing.get_context("fork").Process(target=spend, args=(f"c{n}",)) for n in range(3)]
    for child in children:
        child.start()
    spend("parent")
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0, 0]


def test_a_grant_plan_or_ban_made_on_one_host_holds_on_anothers_next_request(shared_redis, limiter_on):
    here, there = (limiter_on(shared_redis.url, POLICY, host=host) for host in "ab")
    assert here.admit("standard", cost=300, client="acme")
    assert not here.admit("standard", client="acme")
    there.set_plan("big", client="acme")
    assert here.admit("standard", client="acme").remaining == {"standard": 99}
    there.grant("standard", 500, client="acme")
    assert here.admit("standard", client="acme").remaining == {"standard": 198}
    there.ban(client="acme")
    assert here.admit("standard", client="acme").refused_by == ("ban",)
    there.unban(client="acme")
    assert here.admit("standard", client="acme").remaining == {"standard": 197}


def test_a_decision_is_one_round_trip_however_many_limits(shared_redis, limiter_on):
    with relay(shared_redis) as middle:
        limiter = limiter_on(middle.url, POLICY)
        limiter.grant("standard", 900, client="acme")
        limiter.admit("standard", client="acme")
        before = middle.trips
        for client in ("acme", "never-seen"):
            assert limiter.admit("standard", "search", "everyone", client=client)
        assert middle.trips - before == 2


def test_async_calls_that_arrive_together_share_trips_in_scripts_of_bounded_size(server, limiter_on):
    async def burst():
        return await asyncio.gather(*(limiter.admit_async("standard", client=f"c{n}") for n in range(640)))

    with relay(server) as middle:
        limiter = limiter_on(middle.url, POLICY)
        limiter.admit("standard", client="first")
        server.client.config_resetstat()
        before = middle.trips
        assert [decision.remaining["standard"] for decision in asyncio.run(burst())] == [299] * 640
        assert middle.trips - before <= 64
    assert server.client.info("commandstats")["cmdstat_evalsha"]["calls"] >= 640 // BATCHES_PER_CALL


def test_waiting_blocks_no_loop_and_cancelling_one_caller_cancels_no_other(server, limiter_on):
    limiter = limiter_on(server.url, POLICY)

    async def story():
        with server.frozen():
            calls = [asyncio.create_task(limiter.admit_async("standard", client=f"c{n}")) for n in range(5)]
            await asyncio.sleep(0.1)
            assert not any(call.done() for call in calls)
            calls[0].cancel()
        return await asyncio.gather(*calls[1:])

    assert [(each.allowed, each.degraded) for each in asyncio.run(story())] == [(True, False)] * 4


def test_a_stalled_event_loop_is_not_taken_for_an_outage(shared_redis, limiter_on):
    limiter = limiter_on(shared_redis.url, POLICY, timeout="500ms")

    async def story():
        call = asyncio.create_task(limiter.admit_async("standard", client="acme"))
        await asyncio.sleep(0)
        time.sleep(0.7)
        return await call

    assert not asyncio.run(story()).degraded


def test_namespaces_keep_policies_apart(shared_redis, tmp_path):
    def policy(namespace):
        return Policy.parse(f'namespace = "{namespace}"\nstore_timeout = "10s"\n{POLICY}')

    with (
        Limiter(policy(tmp_path.name), store=shared_redis.url) as shop,
        Limiter(policy(tmp_path.name + "-2"), store=shared_redis.url) as blog,
    ):
        shop.admit("standard", cost=7, client="acme")
        assert blog.admit("standard", client="acme").remaining == {"standard": 299}
        assert [state[2] for _, state in shop.store.scan_counters(b"")] == [7]


def test_every_counter_and_set_of_slots_expires_but_a_plan_does_not(server, limiter_on):
    limiter = limiter_on(server.url, POLICY + '[limits.brief]\nrate = "5/minute"\nper = "client"')
    limiter.set_plan("big", client="acme")
    limiter.admit("standard", "search", "everyone", "brief", client="acme")  # so that these are rewritten
    with limiter.hold("standard", "search", "everyone", "brief", "exports", client="acme") as decision:
        assert counters_without_expiry(server) == []
        (brief,) = server.client.keys("*:brief/*")
        assert 0 <= decision.reset_after["brief"] + 60 - server.client.pttl(brief) // 1000 < 10
    assert [server.client.ttl(name) for name in server.client.keys(b"*r:\xffclient=acme")] == [-1]
