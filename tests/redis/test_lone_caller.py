"""An async caller with nobody to share a trip does its I/O on its own loop, and keeps every promise there."""

import asyncio
import time

import pytest
import uvloop

from tests.support.processes import wait_until
from tests.support.redis_faults import relay

POLICY = '[limits.standard]\nrate = "100/10y"\nper = "client"'


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


@pytest.fixture
def alone_on(limiter_on, run):
    """Makes a limiter whose caller "acme" has 99 left."""

    def make(url, timeout="10s"):
        limiter = limiter_on(url, POLICY, timeout)
        assert run(left_after_call(limiter)) == 99
        return limiter

    return make


async def left_after_call(limiter, client="acme"):
    decision = await limiter.admit_async("standard", client=client)
    return "degraded" if decision.degraded else decision.remaining["standard"]


async def sent(call):
    task = asyncio.create_task(call)
    await asyncio.sleep(0)
    return task


def test_it_needs_no_thread_on_any_loop_and_a_burst_still_does(server, alone_on, run, monkeypatch):
    limiter, by_thread = alone_on(server.url), []
    batcher = limiter.store._redis._batcher
    apply_all = batcher._apply_all
    monkeypatch.setattr(batcher, "_apply_all", lambda batches: by_thread.extend(batches) or apply_all(batches))

    async def burst():
        return await asyncio.gather(*(left_after_call(limiter) for _ in range(10)))

    assert [run(left_after_call(limiter)) for _ in range(3)] == [98, 97, 96]
    assert by_thread == []
    assert sorted(run(burst()) + run(burst())) == list(range(76, 96))
    assert len(by_thread) == 19


def test_once_cancelled_its_reply_goes_to_nobody_else(server, alone_on, run):
    limiter = alone_on(server.url)

    async def story():
        with server.frozen():
            cancelled = await sent(left_after_call(limiter))
            cancelled.cancel()
            await asyncio.wait([cancelled])
            other = await sent(left_after_call(limiter, "other"))
        return await other

    assert run(story()) == 99


def test_a_frozen_server_is_an_outage_that_blocks_no_loop(server, alone_on, run):
    limiter = alone_on(server.url, "500ms")

    async def story():
        call = await sent(left_after_call(limiter))
        assert not call.done()
        return await call

    with server.frozen():
        assert run(story()) == "degraded"
        assert limiter.store.degraded
    wait_until(lambda: not limiter.store.degraded)


def test_a_stalled_loop_is_no_outage(server, alone_on, run):
    limiter = alone_on(server.url, "500ms")

    async def story():
        call = await sent(left_after_call(limiter))
        time.sleep(0.7)
        return await call

    assert run(story()) == 98


def test_a_connection_that_redis_closed_during_a_stall_is_not_used_again(server, alone_on, run):
    limiter = alone_on(server.url)

    async def twice():
        return [await left_after_call(limiter) for _ in range(2)]

    async def story():
        calls = await sent(twice())
        time.sleep(0.05)
        server.client.client_kill_filter(_type="normal")
        return await calls

    assert run(story()) == [98, 97]


def test_a_stall_just_before_the_call_does_not_shorten_its_timeout(server, alone_on, run):
    limiter = alone_on(server.url, "1s")

    async def after_a_stall():
        time.sleep(1.1)  # uvloop's clock stands still within a turn
        return await left_after_call(limiter)

    async def story():
        with server.frozen():
            call = await sent(after_a_stall())
            await asyncio.sleep(0.05)
        return await call

    assert run(story()) == 98


def test_a_lost_reply_is_not_sent_for_again(server, alone_on, run):
    with relay(server) as middle:
        limiter = alone_on(middle.url)
        middle.lose_replies = 1
        assert run(left_after_call(limiter)) == "degraded"
        wait_until(lambda: not limiter.store.degraded)
        assert run(left_after_call(limiter)) == 97


def test_a_call_that_redis_turns_away_is_charged_once(server, alone_on, run):
    limiter = alone_on(server.url)
    server.client.script_flush()
    assert run(left_after_call(limiter)) == 98
    server.client.config_set("maxmemory", 1)
    assert run(left_after_call(limiter)) == 97
