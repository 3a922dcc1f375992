"""What each `on_store_failure` answers."""

import asyncio

import pytest

from caudal import Refused, StoreUnavailable
from caudal.testing import exhaust
from tests.support.processes import wait_until

POLICY = """
[limits.standard]
rate = "5/minute"
per = "client"
[limits.exports]
concurrent = 1
per = "client"
[jobs.assembly]
running = 2
per = "client"
phases = [{ name = "work", within = "1h" }]
"""


@pytest.fixture
def worker(server, limiter_on, clock):
    def make(mode="local", **options):
        return limiter_on(server.url, f'on_store_failure = "{mode}"\n{POLICY}', clock=clock, **options)

    return make


def admitted(limiter, client="acme"):
    """Of twenty calls, sync and async by turns."""
    decisions = [limiter.admit("standard", client=client) for _ in range(10)]
    decisions += [asyncio.run(limiter.admit_async("standard", client=client)) for _ in range(10)]
    assert all(decision.degraded for decision in decisions)
    return sum(map(bool, decisions))


def recover(server, limiter):
    server.start()
    wait_until(lambda: not limiter.store.degraded)


def test_local_counts_per_host_even_for_workers_that_start_during_the_outage(server, worker):
    server.kill()
    assert [admitted(worker(host=host)) for host in "aab"] == [5, 0, 5]


def test_nothing_is_put_on_the_host_until_there_is_a_reason(worker, tmp_path):
    assert worker().admit("standard", client="acme")
    assert not (tmp_path / "host").exists()


def test_a_host_folder_that_cannot_be_made_still_counts(server, worker, tmp_path, caplog):
    (tmp_path / "file").touch()
    server.kill()
    assert admitted(worker(host="file/host")) == 5
    assert "CAUDAL_HOST_STORE" in caplog.text


def test_the_grants_and_bans_that_one_worker_saw_serve_its_host(server, worker):
    elsewhere, witness, other = worker(host="elsewhere"), worker(), worker()
    other.admit("standard", client="acme")  # its plan is now older than the grant
    elsewhere.grant("standard", 8, client="acme")
    elsewhere.ban(client="thief")
    witness.admit("standard", client="acme")
    asyncio.run(witness.admit_async("standard", client="thief"))
    witness.close()
    server.kill()
    assert admitted(other) == 8
    assert other.admit("standard", client="thief").refused_by == ("ban",)


def test_a_grant_made_on_this_host_counts_as_seen(server, worker):
    worker().grant("standard", 8, client="acme")
    server.kill()
    assert admitted(worker()) == 8


def test_a_ban_seen_lifted_by_any_worker_stays_lifted(server, worker, clock):
    elsewhere, witness, other = worker(host="elsewhere"), worker(), worker()
    assert other.admit("standard", client="acme")
    elsewhere.ban(client="acme")
    assert not witness.admit("standard", client="acme")
    elsewhere.unban(client="acme")
    clock.advance(5)
    assert other.admit("standard", client="acme")
    server.kill()
    assert admitted(witness) == 5


@pytest.mark.parametrize("mode", ["local", "allow"])
def test_grants_and_bans_run_out_during_an_outage(server, worker, clock, mode):
    limiter = worker(mode)
    limiter.grant("standard", 8, duration="10m", client="acme")
    limiter.ban(duration="5m", client="acme")
    assert not limiter.admit("standard", client="acme")
    server.kill()
    clock.advance(299)
    assert limiter.admit("standard", client="acme").refused_by == ("ban",)
    clock.advance(1)
    assert limiter.admit("standard", client="acme").remaining == {"standard": 7}
    clock.advance(300)
    assert limiter.admit("standard", client="acme").remaining == {"standard": 4}


def test_a_caller_last_seen_exhausted_stays_refused_until_its_reset(server, worker, clock):
    witness, other = worker(), worker()
    exhaust(witness, "standard", client="acme")
    server.kill()
    assert other.admit("standard", client="acme").retry_after == 60
    clock.advance(59)
    assert admitted(other) == 0
    clock.advance(1)
    assert admitted(other) == 5


def test_a_caller_seen_reset_or_refunded_is_no_longer_exhausted(server, worker):
    limiter = worker()
    exhaust(limiter, "standard", client="acme")
    worker(host="elsewhere").reset("standard", client="acme")
    assert limiter.admit("standard", client="acme")
    limiter.settle(limiter.admit("standard", cost=5, client="refunded"), 0)
    server.kill()
    assert (admitted(limiter), admitted(limiter, "refunded")) == (4, 5)


def test_following_up_a_shared_decision_leaves_the_local_count_alone(server, worker):
    limiter = worker()
    with limiter.hold("standard", "exports", cost=2, client="acme") as shared:
        server.kill()
        assert admitted(limiter) == 5
        limiter.settle(shared, 0)
    assert admitted(limiter) == 0


def test_following_up_a_degraded_decision_goes_to_the_host_even_after_recovery(server, worker):
    limiter = worker()
    server.kill()
    with limiter.hold("standard", "exports", cost=2, client="acme") as degraded:
        with pytest.raises(Refused), limiter.hold("exports", client="acme"):
            pass
        recover(server, limiter)
        limiter.admit("standard", cost=2, client="acme")
        limiter.settle(degraded, 0)
    assert limiter.usage(client="acme")["standard"].used == 2
    server.kill()
    assert {name: usage.used for name, usage in limiter.usage(client="acme").items()} == dict.fromkeys(
        ["standard", "exports", "assembly"], 0
    )


def test_allow_admits_everyone(server, worker):
    limiter = worker("allow")
    exhaust(limiter, "standard", client="acme")
    server.kill()
    assert admitted(limiter) == 20
    with limiter.hold("standard", "exports", client="acme") as decision:
        assert decision.remaining == {"standard": 4, "exports": 0}
        limiter.settle(decision, 3)


def test_deny_refuses_everyone_and_blames_no_limit(server, worker):
    limiter = worker("deny")
    server.kill()
    assert admitted(limiter) == 0
    with pytest.raises(Refused, match="store is unavailable") as refusal:
        limiter.require("standard", client="acme")
    assert (refusal.value.refused_by, refusal.value.retry_after) == ((), 1)
    recover(server, limiter)
    assert limiter.admit("standard", client="acme")


@pytest.mark.parametrize("mode", ["local", "allow", "deny"])
def test_jobs_and_changes_to_records_raise(server, worker, mode):
    limiter = worker(mode)
    job = limiter.jobs.start("assembly", client="acme")
    server.kill()
    for call in (
        lambda: limiter.jobs.start("assembly", client="acme"),
        lambda: asyncio.run(limiter.jobs.finish_async(job.id)),
        lambda: limiter.grant("standard", 9, client="acme"),
        lambda: limiter.reset("standard", client="acme"),
        lambda: list(limiter.changes()),
    ):
        with pytest.raises(StoreUnavailable):
            call()
