"""Grants, plans and bans. Changes come from one limiter and are felt by another, as across workers."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from caudal import CallError
from caudal.testing import exhaust

POLICY = """
[identity]
key = { api_key_header = "X-Api-Key" }
[limits.standard]
rate = "600/minute"
per = "client"
[limits.regional]
rate = "10/minute"
per = ["client", "region"]
[limits.keyed]
rate = "10/minute"
per = "key"
[limits.bursty]
rate = "10/second"
per = "client"
algorithm = "token-bucket"
burst = 50
[plans.enterprise]
standard = 6000
regional = 100
"""


@pytest.fixture
def operator(limiter_for):
    return limiter_for(POLICY)


@pytest.fixture
def worker(limiter_for):
    return limiter_for(POLICY)


def ceiling(limiter, limit="standard", **subject):
    return limiter.admit(limit, cost=0, client="acme", **subject).ceilings[limit]


def test_a_raise_holds_on_the_next_request_and_keeps_the_usage(operator, worker):
    assert sum(worker.admit("standard", client="acme").allowed for _ in range(610)) == 600
    operator.grant("standard", 700, client="acme")
    assert sum(worker.admit("standard", client="acme").allowed for _ in range(110)) == 100
    operator.revoke("standard", client="acme")
    usage = worker.usage(client="acme")["standard"]
    assert (usage.used, usage.ceiling, usage.remaining, usage.source) == (700, 600, 0, "default")


def test_a_grant_beats_a_plan_which_beats_the_default(operator, worker):
    assert ceiling(worker) == 600
    assert operator.set_plan("enterprise", client="acme").overridden_by == {}
    assert ceiling(worker) == 6000
    operator.grant("standard", 5, client="acme")
    assert ceiling(worker) == 5
    assert operator.set_plan("enterprise", client="acme").overridden_by["standard"]["ceiling"] == 5
    operator.revoke("standard", client="acme")
    assert worker.usage(client="acme")["standard"].source == "plan enterprise"
    operator.set_plan(None, client="acme")
    assert ceiling(worker) == 600


@pytest.mark.parametrize("duration", ["7d", " 1 Week ", "6d 24h", 7 * 86400, timedelta(days=7)])
def test_a_grant_expires_on_time(operator, worker, clock, duration):
    operator.set_plan("enterprise", client="acme")
    operator.grant("standard", 900, client="acme", duration=duration)
    clock.advance(7 * 86400 - 1)
    assert ceiling(worker) == 900
    clock.advance(1)
    assert ceiling(worker) == 6000


def test_retry_after_allows_for_a_grant_that_runs_out(operator, worker, clock):
    operator.grant("standard", 0, client="acme", duration="20s")
    assert worker.admit("standard", client="acme").retry_after == 20
    operator.grant("standard", 900, client="acme", duration="20s")
    assert worker.admit("standard", client="acme", cost=700)
    assert worker.admit("standard", client="acme", cost=700).retry_after is None


def test_terms_on_the_first_dimension_cover_the_others(operator, worker):
    operator.set_plan("enterprise", region="us", client="acme")
    assert [ceiling(worker, "regional", region=region) for region in ("eu", "us")] == [10, 100]
    operator.grant("regional", 20, client="acme")
    operator.grant("regional", 30, region="eu", client="acme")
    assert [ceiling(worker, "regional", region=region) for region in ("eu", "us", "ap")] == [30, 20, 20]


def test_a_plan_reports_the_grants_on_narrower_subjects_too(operator):
    operator.grant("regional", 30, client="acme", region="eu")
    operator.grant("regional", 40, client="acme-two", region="us")
    operator.grant("bursty", 5, client="acme")
    change = asyncio.run(operator.set_plan_async("enterprise", client="acme"))
    assert change.overridden_by == {"regional region=eu": {"ceiling": 30, "expires_at": None}}


def test_a_burst_grows_with_its_rate(operator, worker):
    operator.grant("bursty", 20, client="acme")
    assert sum(worker.admit("bursty", client="acme").allowed for _ in range(110)) == 100


def test_an_api_key_is_named_by_itself_or_its_digest_and_never_stored(operator, worker):
    shown = operator.grant("keyed", 20, key="sk-live-123").subject["key"]
    worker.admit("keyed", key="sk-live-123")
    assert worker.usage(key=shown)["keyed"].remaining == 19
    stored = repr([*worker.store.scan_records(b""), *worker.store.scan_counters(b"")])
    assert shown in stored
    assert "sk-live" not in stored


def test_a_ban_refuses_for_free_until_it_ends(operator, worker, clock):
    assert worker.admit("standard", client="acme", ip="203.0.113.9")
    operator.ban(ip="::ffff:203.0.113.9", duration="30s")
    refusal = worker.admit("standard", client="acme", ip="203.0.113.9")
    assert (refusal.refused_by, refusal.retry_after) == (("ban",), 30)
    assert worker.admit("standard", client="acme", ip="203.0.113.10").remaining["standard"] == 598
    clock.advance(30)
    assert worker.admit("standard", client="acme", ip="203.0.113.9")


def test_a_ban_with_no_end_lasts_until_it_is_lifted(operator, worker):
    operator.ban(client="acme")
    assert worker.admit("regional", client="acme", region="eu").retry_after is None
    assert worker.usage(client="acme")["standard"].banned
    operator.unban(client="acme")
    assert worker.admit("regional", client="acme", region="eu")


def test_reset_forgets_one_counter(operator, worker):
    exhaust(worker, "standard", client="acme")
    exhaust(worker, "standard", client="other")
    assert operator.reset("standard", client="acme").old == {"used": 600}
    assert worker.admit("standard", client="acme")
    assert not worker.admit("standard", client="other")


def test_racing_changes_to_one_subject_are_all_kept(operator, worker):
    changes = [
        lambda: operator.grant("standard", 1, client="acme"),
        lambda: worker.grant("regional", 2, client="acme"),
        lambda: operator.grant("bursty", 3, client="acme"),
        lambda: worker.ban(client="acme"),
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda change: change(), changes))
    usage = worker.usage(client="acme", region="eu")
    assert [(row.ceiling, row.banned) for row in usage.values()] == [(1, True), (2, True), (15, True)]


def test_each_change_is_in_the_audit_trail_with_its_old_value(operator, clock):
    operator.grant("standard", 700, client="acme")
    clock.advance(1)
    operator.grant("standard", 800, client="acme")
    first, second = sorted(operator.changes(), key=lambda change: change.at)
    assert (first.old, second.old["ceiling"], second.new["ceiling"], second.at) == (None, 700, 800, clock())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda limiter: limiter.grant("regional", 5, region="eu"), "would apply to nothing"),
        (lambda limiter: limiter.grant("standard", 5), "would apply to nothing"),
        (lambda limiter: limiter.grant("standard", -5, client="a"), "whole number"),
        (lambda limiter: limiter.grant("standard", client="a"), "whole number"),
        (lambda limiter: limiter.grant("standard", 5, client="a", duration="soon"), "not a duration"),
        (lambda limiter: limiter.grant("standard", 5, client="a", duration=0), "longer than zero"),
        (lambda limiter: limiter.ban(client="a", duration=["1h"]), "not a duration"),
        (lambda limiter: limiter.set_plan("enterprize", client="a"), 'Did you mean "enterprise"'),
        (lambda limiter: limiter.ban(), "needs a subject"),
        (lambda limiter: limiter.ban(ip="10.0.0.0/8"), "not one IP address"),
        (lambda limiter: limiter.usage(region="eu"), "No limit is counted by just region"),
    ],
)
def test_a_mistaken_change_says_why_and_stores_nothing(operator, change, message):
    with pytest.raises(CallError, match=message):
        change(operator)
    assert not list(operator.store.scan_records(b""))
