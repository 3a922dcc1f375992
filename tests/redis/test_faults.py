"""Breaking one Redis under traffic. `Traffic` itself asserts that all got 200, and none waited long."""

import time

import pytest

from caudal import StoreFault
from tests.support.processes import wait_until
from tests.support.redis_faults import ADDRESSES, POLICY, TIMEOUT, Traffic, counters_without_expiry, relay
from tests.support.redis_servers import RedisServer


def test_killed_and_restarted(limiter_on, caplog):
    with RedisServer("appendonly yes") as server:
        limiter = limiter_on(server.url, POLICY, TIMEOUT)
        with Traffic(limiter) as traffic:
            server.kill()
            traffic.wait_for(traffic.degraded)
            assert limiter.store.degraded
            time.sleep(1.2)  # several probes fail
            server.start()
            restarted_at = time.monotonic()
            traffic.wait_for(traffic.shared)
            assert time.monotonic() - restarted_at < 3
        assert not limiter.store.degraded
        assert traffic.overcharges() <= {0, 1}  # the call in flight may have been counted
        assert counters_without_expiry(server) == []
    down, back = caplog.messages
    assert f"Redis at {server.address} is unavailable" in down
    assert "Redis is back" in back


def test_frozen_only_the_first_calls_wait_and_routes_with_no_limit_never_do(server, limiter_on):
    limiter = limiter_on(server.url, POLICY, TIMEOUT)
    with Traffic(limiter) as traffic:
        with server.frozen():
            free_before = traffic.free_requests
            wait_until(lambda: traffic.degraded)
            assert traffic.free_requests - free_before >= 5
            traffic.wait_for(traffic.degraded)
            start = time.monotonic()
            assert all(limiter.peek("standard", ip=ADDRESSES[0]).degraded for _ in range(20))
            assert time.monotonic() - start < 2  # at the timeout each, it would be 10
        traffic.wait_for(traffic.shared)
    assert traffic.longest_wait_s > 0.45
    assert traffic.overcharges() <= {0, 1}


def test_scripts_flushed_nobody_notices(server, limiter_on):
    with Traffic(limiter_on(server.url, POLICY)) as traffic:
        for _ in range(5):
            server.client.script_flush()
            traffic.wait_for(traffic.shared)
    assert not traffic.degraded
    assert traffic.overcharges() == {0}


def test_a_lost_reply_is_not_sent_for_again(server, limiter_on):
    with relay(server) as middle:
        limiter = limiter_on(middle.url, POLICY)
        with Traffic(limiter) as traffic:
            middle.lose_replies = 1
            wait_until(lambda: traffic.degraded)
            traffic.wait_for(traffic.shared)
        assert traffic.overcharges() in ({0, 1}, {1})

        middle.lose_replies = 1
        assert limiter.admit("standard", ip="192.0.2.99").degraded
        wait_until(lambda: not limiter.store.degraded)
        assert limiter.usage(ip="192.0.2.99")["standard"].used == 1


def test_a_connection_closed_while_idle_is_no_outage(server, limiter_on):
    limiter = limiter_on(server.url, POLICY)
    limiter.admit("standard", ip=ADDRESSES[0])
    assert server.client.client_kill_filter(_type="normal", skipme=True) == 1
    time.sleep(0.05)
    decision = limiter.admit("standard", ip=ADDRESSES[0])
    assert (decision.degraded, decision.remaining) == (False, {"standard": 999_998})


def test_full_known_callers_keep_their_counters_and_new_ones_share_one(server, limiter_on, caplog):
    limiter = limiter_on(server.url, POLICY + '[limits.small]\nrate = "3/10y"\nper = "client"')
    with Traffic(limiter) as traffic:
        server.client.config_set("maxmemory", 1)
        traffic.wait_for(traffic.shared)
    assert not traffic.degraded
    assert traffic.overcharges() == {0}
    keys = server.client.dbsize()
    assert [limiter.admit("small", client=f"new-{n}").allowed for n in range(5)] == [True] * 3 + [False] * 2
    assert server.client.dbsize() == keys + 1
    assert counters_without_expiry(server) == []
    limiter.ban(ip=ADDRESSES[0])
    assert limiter.admit("standard", ip=ADDRESSES[0]).refused_by == ("ban",)
    assert [message[:13] for message in caplog.messages] == ["Redis is full"]

    server.client.config_set("maxmemory", 0)
    assert limiter.admit("small", client="new-4").remaining == {"small": 2}


def test_a_server_that_takes_no_writes_is_one_outage_until_it_does(server, limiter_on, caplog):
    with Traffic(limiter_on(server.url, POLICY)) as traffic:
        server.client.config_set("min-replicas-to-write", 1)
        traffic.wait_for(traffic.degraded)
        time.sleep(1.2)
        server.client.config_set("min-replicas-to-write", 0)
        traffic.wait_for(traffic.shared)
    assert traffic.overcharges() == {0}
    assert len(caplog.messages) == 2


def test_a_server_that_comes_back_with_a_password_is_a_fault_and_no_longer_an_outage(server, limiter_on):
    limiter = limiter_on(server.url, POLICY)
    server.kill()
    assert limiter.admit("standard", ip=ADDRESSES[0]).degraded
    server.require_password("new-password")
    server.start()
    wait_until(lambda: not limiter.store.degraded)
    with pytest.raises(StoreFault, match="refused the login"):
        limiter.admit("standard", ip=ADDRESSES[0])
