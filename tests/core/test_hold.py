import asyncio
import sys

import pytest

from caudal import CallError, Refused
from tests.support.processes import running, wait_until

POLICY = """
[limits.exports]
concurrent = 2
per = "client"
[limits.standard]
rate = "600/minute"
per = "client"
"""


@pytest.fixture
def limiter(limiter_for):
    return limiter_for(POLICY)


def in_flight(limiter):
    return limiter.usage(client="acme")["exports"].used


def test_a_full_cap_refuses_with_a_short_wait_and_charges_no_rate(limiter):
    with limiter.hold("exports", client="acme"), limiter.hold("exports", "standard", client="acme") as second:
        assert second.remaining == {"standard": 599, "exports": 0}
        with pytest.raises(Refused) as refusal, limiter.hold("exports", "standard", client="acme"):
            pass
        assert (refusal.value.retry_after, refusal.value.decision.remaining["standard"]) == (5, 599)
        limiter.grant("exports", 3, client="acme")
        with limiter.hold("exports", client="acme"):
            assert in_flight(limiter) == 3
    assert in_flight(limiter) == 0


def test_an_exception_frees_the_slot(limiter):
    with pytest.raises(ZeroDivisionError), limiter.hold("exports", client="acme"):
        raise ZeroDivisionError
    assert in_flight(limiter) == 0


@pytest.mark.parametrize("turns", range(6))
def test_a_task_cancelled_at_any_moment_frees_the_slot(limiter, turns):
    async def work():
        async with limiter.hold("exports", client="acme"):
            await asyncio.sleep(60)

    async def cancel_it():
        task = asyncio.create_task(work())
        for turn in range(turns):
            await asyncio.sleep(0.05 if turn > 3 else 0)
        while not task.done():
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.sleep(0.05)

    asyncio.run(cancel_it())
    wait_until(lambda: in_flight(limiter) == 0, 10)


def test_a_slot_is_renewed_for_as_long_as_the_work_lives(limiter, clock):
    with limiter.hold("exports", client="acme"):
        clock.advance(3600)
        assert in_flight(limiter) == 1


def test_a_killed_holders_slot_is_freed_by_expiry(limiter, store, clock):
    holder = f"""
import time, caudal
limiter = caudal.Limiter({str(limiter.policy.path)!r}, clock=caudal.testing.ManualClock({clock()}))
with limiter.hold("exports", client="acme"):
    time.sleep(60)
"""
    with running([sys.executable, "-c", holder], env={"CAUDAL_STORE": store}):
        wait_until(lambda: in_flight(limiter) == 1)
    clock.advance(14)
    assert in_flight(limiter) == 1
    clock.advance(1)
    assert in_flight(limiter) == 0


def test_admit_will_not_take_a_slot_that_nobody_would_free(limiter):
    with pytest.raises(CallError, match=r"limiter\.hold"):
        limiter.admit("exports", client="acme")


def test_a_cap_of_zero_that_is_granted_for_a_while_says_when_it_lifts(limiter, clock):
    limiter.grant("exports", 0, client="acme", duration="1h")
    assert limiter.peek("exports", client="acme").retry_after == 3600
    clock.advance(3599)
    assert not limiter.peek("exports", client="acme")
    clock.advance(1)
    assert limiter.peek("exports", client="acme")
    limiter.grant("exports", 0, client="acme")
    assert limiter.peek("exports", client="acme").retry_after is None
