import asyncio
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client import CollectorRegistry, generate_latest

from caudal import Limiter, Refused, metrics
from caudal.asgi import RateLimitMiddleware
from caudal.metrics.history import history
from caudal.metrics.rationing import Rationed
from tests.support.processes import running, wait_until

POLICY = """
[limits.standard]
rate = "1000000/hour"
per = "client"

[limits.evidence]
rate = "2/hour"
per = "client"

[limits.trial]
rate = "1/hour"
per = "client"
shadow = true

[jobs.assembly]
running = 3
per = "workspace"
phases = [{ name = "upload", within = "1h" }]
"""


@pytest.fixture
def limiter(limiter_for):
    return limiter_for(POLICY)


def registry_of(limiter):
    registry = CollectorRegistry()
    registry.register(metrics.collector(limiter))
    return registry


def decisions(registry):
    return {
        (sample.labels["limit"], sample.labels["outcome"]): sample.value
        for family in registry.collect()
        for sample in family.samples
        if sample.name == "caudal_decisions_total" and sample.value
    }


def test_each_limit_counts_its_own_outcome_and_no_label_names_a_caller(limiter):
    registry = registry_of(limiter)
    metrics.enable(limiter)
    assert registry.get_sample_value("caudal_decisions_total", {"limit": "evidence", "outcome": "refused"}) == 0
    for _ in range(5):
        limiter.admit("standard", "evidence", "trial", client="acme")
    limiter.peek("standard", client="acme")
    limiter.ban(client="acme")
    limiter.admit("standard", client="acme")
    assert decisions(registry) == {
        ("standard", "allowed"): 2,
        ("standard", "banned"): 1,
        ("evidence", "allowed"): 2,
        ("evidence", "refused"): 3,
        ("trial", "shadow_allowed"): 1,
        ("trial", "shadow_refused"): 4,
    }
    assert b"acme" not in generate_latest(registry)


def test_threads_lose_no_count(limiter):
    registry, decision = registry_of(limiter), limiter.peek("standard", client="acme")
    together = threading.Barrier(4)

    def conclude(times):
        together.wait()
        for _ in range(times):
            limiter.admission.conclude(decision.plan, decision.outcome)

    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(conclude, [25_000] * 4))
    finally:
        sys.setswitchinterval(usual_s)
    assert decisions(registry) == {("standard", "allowed"): 100_000}


WORKERS = """
import multiprocessing, sys, time
import caudal

limiter = caudal.Limiter(sys.argv[1], store=sys.argv[2])
caudal.metrics.enable(limiter)

def decide(times):
    for _ in range(times):
        limiter.require("standard", client="acme")

if __name__ == "__main__":
    decide(1)  # still unpublished at the fork, and not the children's to publish
    for method in ("fork", "fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=decide, args=[100])
        worker.start()
        worker.join()
    decide(10)
    print("done", flush=True)
    time.sleep(120)
"""


def test_totals_cover_forked_and_spawned_workers_and_outlive_them(policy_file, store, tmp_path):
    policy, script = policy_file(POLICY), tmp_path / "workers.py"
    script.write_text(WORKERS)
    expected = {("standard", "allowed"): 311}
    with Limiter(policy, store=store) as limiter, running([sys.executable, script, policy, store]) as process:
        registry = registry_of(limiter)
        wait_until(lambda: "done" in process.output() and decisions(registry) == expected)
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
        assert decisions(registry) == expected


def test_closing_publishes_the_last_counts(limiter_for):
    first = limiter_for(POLICY)
    metrics.enable(first)
    first.require("standard", client="acme")
    first.close()
    assert decisions(registry_of(limiter_for(POLICY))) == {("standard", "allowed"): 1}


def test_guard_trips_are_counted_by_trigger(limiter_for):
    limiter = limiter_for('[guard]\nrequest_rate = "2/10s"\nerror_rate = "100/10s"')
    registry = registry_of(limiter)

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    async def flood():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(RateLimitMiddleware(app, limiter))) as client:
            return [(await client.get("http://api/")).status_code for _ in range(5)]

    assert asyncio.run(flood()) == [200, 200, 429, 429, 429]
    assert registry.get_sample_value("caudal_guard_trips_total", {"trigger": "request_rate"}) == 3
    assert registry.get_sample_value("caudal_guard_trips_total", {"trigger": "error_rate"}) == 0


def test_jobs_are_running_until_they_end_or_expire(limiter, clock):
    registry = registry_of(limiter)

    def jobs():
        names = ["caudal_jobs_running", "caudal_jobs_expired"]
        return [registry.get_sample_value(name, {"kind": "assembly"}) for name in names]

    first, *_ = (limiter.jobs.start("assembly", workspace=workspace) for workspace in "aab")
    assert jobs() == [3, 0]
    limiter.jobs.finish(first.id)
    clock.advance(3600)
    assert jobs() == [0, 2]


def test_store_latency_is_sampled_again_and_again_from_sync_and_async_calls(limiter):
    registry = registry_of(limiter)

    def samples():
        return registry.get_sample_value("caudal_store_latency_seconds_count")

    assert samples() == 0
    assert asyncio.run(limiter.admit_async("standard", client="acme"))
    assert samples() == 1
    wait_until(lambda: limiter.require("standard", client="acme") and samples() >= 3)
    assert registry.get_sample_value("caudal_store_latency_seconds_sum") > 0


def test_history_puts_decisions_in_their_step_and_forgets_them_after_an_hour(limiter, clock):
    metrics.enable(limiter)
    for calls in (1, 0, 3):
        clock.advance(10)
        for _ in range(calls):
            limiter.admit("evidence", client="acme")
        found = history(limiter)
    evidence = found.limits["evidence"]
    assert (evidence.admitted[-4:], evidence.refused[-4:]) == ([0, 1, 0, 1], [0, 0, 0, 2])
    assert found.start + found.step * (len(evidence.admitted) - 1) == clock()
    clock.advance(3590)
    assert sum(history(limiter).limits["evidence"].admitted) == 1
    clock.advance(10)
    assert sum(history(limiter).limits["evidence"].admitted) == 0
    assert decisions(registry_of(limiter))["evidence", "allowed"] == 2


def test_only_a_slow_scan_is_reused(clock):
    lengths = iter([0.1, 2, 0.1])

    def scan():
        clock.advance(length := next(lengths))
        return length

    rationed = Rationed(scan, clock)
    assert [rationed(), rationed()] == [0.1, 2]
    clock.advance(17)
    assert rationed() == 2
    clock.advance(2)
    assert rationed() == 0.1


def test_on_refusal_hears_of_each_refusal_and_of_nothing_else(limiter_for):
    heard = []
    limiter = limiter_for(POLICY, on_refusal=heard.append)
    for _ in range(3):
        limiter.admit("evidence", "trial", client="acme")
        limiter.jobs.start("assembly", workspace="w")
    limiter.peek("evidence", client="acme")
    with pytest.raises(Refused):
        limiter.jobs.start("assembly", workspace="w")
    assert [(refusal.refused_by, refusal.subject) for refusal in heard] == [
        (("evidence",), {"client": "acme"}),
        (("assembly",), {"workspace": "w"}),
    ]


def test_a_broken_hook_costs_neither_the_decision_nor_its_count(limiter_for, caplog):
    limiter = limiter_for(POLICY, on_refusal=lambda decision: 1 / 0)
    registry = registry_of(limiter)
    assert limiter.admit("evidence", client="acme", cost=3).refused_by == ("evidence",)
    assert decisions(registry) == {("evidence", "refused"): 1}
    assert "ZeroDivisionError" in caplog.text
