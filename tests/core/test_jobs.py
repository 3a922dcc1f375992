import asyncio
import json
import multiprocessing

import pytest

from caudal import CallError, JobNotFound, Limiter, Refused
from caudal.testing import ManualClock

HOUR = 3600
POLICY = """
[limits.creations]
rate = "{creations}/minute"
per = "workspace"
[jobs.assembly]
running = {running}
per = ["workspace", "region"]
charges = ["creations"]
phases = [{{ name = "upload", within = "8h" }}, {{ name = "execution", within = "8h" }}]
[plans.enterprise]
assembly = {{ running = 4, within = {{ upload = "12h" }} }}
"""


@pytest.fixture
def limiter(limiter_for):
    return limiter_for(POLICY.format(creations=5, running=2))


def start(limiter, region="eu", **options):
    return limiter.jobs.start("assembly", workspace="acme", region=region, **options)


def used(limiter):
    usage = limiter.usage(workspace="acme", region="eu")
    return usage["creations"].used, usage["assembly"].used


def test_the_rate_and_the_cap_are_taken_together_or_not_at_all(limiter):
    start(limiter), start(limiter)
    with pytest.raises(Refused) as at_cap:
        start(limiter)
    assert (at_cap.value.refused_by, at_cap.value.retry_after, used(limiter)) == (("assembly",), 5, (2, 2))
    start(limiter, "us"), start(limiter, "us"), start(limiter, "ap")
    with pytest.raises(Refused) as at_rate:
        start(limiter, "ap")
    assert (at_rate.value.refused_by, at_rate.value.retry_after) == (("creations",), 60)
    assert limiter.usage(workspace="acme", region="ap")["assembly"].used == 1
    assert len(list(limiter.jobs.list())) == 5


@pytest.mark.parametrize(
    ("first", "second", "state"), [("finish", "cancel", "finished"), ("cancel", "finish", "cancelled")]
)
def test_the_first_ending_stands_and_frees_one_slot(limiter, first, second, state):
    job, _ = start(limiter), start(limiter)
    for ending in (first, first, second):
        assert getattr(limiter.jobs, ending)(job.id).state == state
    assert used(limiter) == (2, 1)


def test_each_phase_has_its_own_deadline_and_repeating_gains_no_time(limiter, clock):
    job = start(limiter)
    assert (job.state, job.phase, job.deadline) == ("running", "upload", clock() + 8 * HOUR)
    clock.advance(8 * HOUR - 1)
    limiter.jobs.advance(job.id, to="execution")
    clock.advance(8 * HOUR - 1)
    for phase in ("execution", "upload"):
        assert limiter.jobs.advance(job.id, to=phase).phase == "execution"
    assert (limiter.jobs.get(job.id).state, used(limiter)[1]) == ("running", 1)
    clock.advance(1)
    assert (limiter.jobs.get(job.id).state, used(limiter)[1]) == ("expired", 0)


def test_an_expired_job_frees_its_slot_and_nothing_revives_it(limiter, clock):
    job, _ = start(limiter), start(limiter)
    clock.advance(8 * HOUR)
    start(limiter), start(limiter)
    assert limiter.jobs.advance(job.id, to="execution").state == "expired"
    assert limiter.jobs.finish(job.id).state == "expired"
    assert used(limiter) == (2, 2)


def test_a_replay_is_a_new_job_with_the_old_data_and_is_charged(limiter, clock):
    job = start(limiter, data={"files": ["a.png"]})
    with pytest.raises(CallError, match="still running"):
        limiter.jobs.replay(job.id)
    clock.advance(8 * HOUR)
    again = limiter.jobs.replay(job.id)
    assert again.id != job.id
    assert (again.state, again.data, again.replay_of, used(limiter)) == ("running", job.data, job.id, (1, 1))


def test_an_ended_job_is_kept_for_seven_days(limiter, clock):
    job = limiter.jobs.finish(start(limiter).id)
    clock.advance(7 * 24 * HOUR - 1)
    assert limiter.jobs.get(job.id) == job
    clock.advance(1)
    for unknown in (job.id, "", "x" * 10**5):
        with pytest.raises(JobNotFound):
            limiter.jobs.get(unknown)


@pytest.mark.parametrize("claim", ["idempotency_key", "id"])
def test_a_repeated_start_returns_the_first_job_for_free(limiter, claim):
    async def race():
        starts = [
            limiter.jobs.start_async("assembly", workspace="acme", region="eu", **{claim: "k"}) for _ in range(8)
        ]
        return await asyncio.gather(*starts)

    assert len({job.id for job in asyncio.run(race())}) == 1
    assert used(limiter) == (1, 1)


def test_one_workspace_cannot_reach_anothers_job_by_key_or_id(limiter):
    job = start(limiter, idempotency_key="k")
    assert limiter.jobs.start("assembly", workspace="other", region="eu", idempotency_key="k").id != job.id
    with pytest.raises(CallError, match="is taken"):
        limiter.jobs.start("assembly", workspace="other", region="eu", id=job.id)


def test_plans_and_grants_raise_caps_and_deadlines(limiter, clock):
    limiter.set_plan("enterprise", workspace="acme")
    limiter.grant("assembly", within={"execution": "1d"}, workspace="acme")
    jobs = [start(limiter) for _ in range(4)]
    with pytest.raises(Refused):
        start(limiter)
    assert jobs[0].deadline == clock() + 12 * HOUR
    assert limiter.jobs.advance(jobs[0].id, to="execution").deadline == clock() + 24 * HOUR


def test_a_banned_workspace_starts_nothing(limiter):
    limiter.ban(workspace="acme")
    with pytest.raises(Refused, match="ban"):
        start(limiter)
    assert used(limiter) == (0, 0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda limiter: start(limiter, data=object()), "must be JSON"),
        (lambda limiter: start(limiter, data="x" * 70_000), "at most 65536 bytes"),
        (lambda limiter: start(limiter, id="../x"), "A job id is"),
        (lambda limiter: limiter.jobs.start("assemble", workspace="a", region="b"), 'Did you mean "assembly"'),
        (lambda limiter: limiter.jobs.advance(start(limiter).id, to="execute"), 'Did you mean "execution"'),
        (lambda limiter: limiter.admit("assembly", workspace="a", region="b"), "jobs.start"),
    ],
)
def test_mistakes_say_what_is_wrong(limiter, mistake, message):
    with pytest.raises(CallError, match=message):
        mistake(limiter)


def start_many(policy, store, now, attempts):
    started = 0
    with Limiter(policy, store=store, clock=ManualClock(now)) as limiter:
        for _ in range(attempts):
            try:
                start(limiter)
                started += 1
            except Refused:
                pass
    return started


def test_racing_processes_start_exactly_2500_jobs_which_outlive_them(limiter_for, store, clock):
    limiter = limiter_for('store_timeout = "20s"\n' + POLICY.format(creations=2750, running=2500))
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        assert sum(pool.starmap(start_many, [(limiter.policy.path, store, clock(), 700)] * 4)) == 2500
    assert used(limiter) == (2500, 2500)
    for _ in range(250):
        start(limiter, "us")
    with pytest.raises(Refused, match="creations"):
        start(limiter, "us")


def test_a_caller_whose_name_is_not_valid_unicode_can_start_jobs_and_be_banned(limiter):
    caller = {"workspace": "\ud800", "region": "eu"}  # JSON, and so a token's claim, can spell this
    job = limiter.jobs.start("assembly", **caller)
    assert list(limiter.jobs.list(**caller)) == [job]
    limiter.ban(workspace="\ud800")
    with pytest.raises(Refused, match="ban"):
        limiter.jobs.start("assembly", **caller)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"id": 7}, "A job id is"),
        ({"idempotency_key": ""}, "idempotency_key must be 1 to"),
        ({"data": json.loads("[" * 65 + "]" * 65)}, "nested at most 64 deep"),
    ],
)
def test_a_start_that_cannot_be_kept_is_a_call_error_and_is_free(limiter, options, complaint):
    with pytest.raises(CallError, match=complaint):
        start(limiter, **options)
    assert used(limiter) == (0, 0)


def test_listing_by_a_misspelled_state_is_a_call_error(limiter):
    with pytest.raises(CallError, match='Did you mean "cancelled"'):
        limiter.jobs.list("assembly", "canceled")
