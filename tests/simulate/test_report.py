import random
import tracemalloc

import pytest

from caudal import CallError
from caudal.engine.keys import digest
from caudal.simulate import formats, ledger, logs, tallies
from caudal.simulate.report import Peaks, RefusedCaller
from caudal.simulate.timeline import MOST_STEPS
from tests.conftest import START
from tests.simulate.lines import combined, nginx_json, refusals, simulated


def policy(rate, per="ip", more=""):
    return f'[limits.standard]\nrate = "{rate}"\nper = "{per}"\nmatch = "/**"\n{more}'


def address(number):
    return f"10.{number >> 16}.{number >> 8 & 255}.{number & 255}"


def test_who_is_refused_and_when():
    log = [combined(s, user="acme") for s in range(10)] + [combined(s) for s in (20, 21, 22, 23, 70)]
    report = simulated(policy("3/minute", "client"), log)
    assert (report.requests, report.refused, report.first_at, report.last_at) == (15, 8, START, START + 70)
    assert report.limits[0].refused_callers == [
        RefusedCaller({"client": "acme"}, 7, START + 3, START + 9),
        RefusedCaller({"client@ip": "203.0.113.9"}, 1, START + 23, START + 23),
    ]
    assert [s for s, refused in enumerate(report.refused_over_time) if refused] == [*range(3, 10), 23]


def test_peaks_count_what_was_asked_for_even_over_the_ceiling():
    log = [combined(minute * 60, ip=address(n)) for n in range(1, 101) for minute in (0, 1) for _ in range(n)]
    (limit,) = simulated(policy("10/minute"), log).limits
    assert (limit.callers, limit.peaks, limit.estimated) == (100, Peaks(50, 90, 99, 100), False)


@pytest.fixture(scope="module")
def bursty():
    dice = random.Random(3)
    return [nginx_json(dice.random() * 600, ip=address(int(dice.random() ** 2 * 30))) for _ in range(5000)]


@pytest.mark.parametrize(
    "with_ceiling",
    [
        lambda ceiling: policy(f"{ceiling}/minute"),
        lambda ceiling: policy(f"{ceiling}/minute", more="cost = 3"),
        lambda ceiling: policy(f"{ceiling}/minute", more='algorithm = "sliding-window"'),
        lambda ceiling: policy("90/minute", more=f'algorithm = "token-bucket"\nburst = {ceiling}'),
    ],
    ids=["fixed", "cost", "sliding", "bucket"],
)
def test_the_suggested_ceilings_do_what_they_say(bursty, with_ceiling):
    (limit,) = simulated(with_ceiling(5), bursty).limits
    assert simulated(with_ceiling(limit.ceiling_refusing_none), bursty).refused == 0
    assert simulated(with_ceiling(limit.ceiling_refusing_none - 1), bursty).refused > 0
    assert 0 < simulated(with_ceiling(limit.ceiling_refusing_one_in_1000), bursty).refused <= 5
    if limit.algorithm == "fixed-window":
        assert simulated(with_ceiling(limit.ceiling_refusing_one_in_1000 - 1), bursty).refused > 5


def test_a_shadow_limit_is_reported_and_refuses_nothing():
    report = simulated(policy("1/minute", more="shadow = true"), [combined()] * 3)
    assert (report.refused, report.limits[0].refused) == (0, 2)


def test_it_says_which_limits_the_log_cannot_judge_and_leaves_them_out():
    report = simulated(
        """
        identity.client = { api_key_header = "X-Api-Key" }
        guard = { connections = 5, request_rate = "9/s" }
        jobs.assembly = { running = 0, per = "ip", phases = [{ name = "run", within = "1h" }] }
        [limits]
        by_client = { rate = "0/s", per = "client", match = "/**" }
        client_in_path = { rate = "0/s", per = "client", match = "/{client}/**" }
        by_name = { rate = "0/s", per = "ip" }
        in_flight = { concurrent = 0, per = "ip", match = "/**" }
        by_path = { rate = "1/s", per = "team", match = "/teams/{team}" }
        """,
        [combined(path=f"/teams/{team}") for team in (1, 2, 2)],
    )
    assert [(limit.name, limit.refused) for limit in report.limits] == [("by_path", 1), ("guard.request_rate", 0)]
    assert set(report.not_judged) == {
        *("by_client", "client_in_path", "by_name", "in_flight", "assembly", "new-keys", "guard.connections")
    }
    assert "--field client=" in report.not_judged["by_client"]


def test_a_field_can_be_chosen_and_a_wrong_one_is_an_error():
    log = [nginx_json(who={"id": number % 2}) for number in range(4)]
    by_client = policy("1/minute", "client")
    assert list(refusals(by_client, log, fields={"client": "who.id"})) == [3, 4]
    assert list(refusals(by_client, log, fields={"client": "ip"})) == [2, 3, 4]
    with pytest.raises(CallError, match='no value in a field "whom"'):
        simulated(by_client, log, fields={"client": "whom"})
    with pytest.raises(CallError, match='Did you mean "client"'):
        simulated(by_client, log, fields={"clinet": "who.id"})


def test_a_logged_user_that_is_an_api_key_shows_as_its_digest():
    keyed = 'identity.client = { api_key_header = "Authorization" }\n' + policy("1/minute", "client")
    (caller,) = simulated(keyed, [combined(user="k1")] * 2).limits[0].refused_callers
    assert caller.subject == {"client": digest("k1")}


def test_a_week_fits_in_a_short_series_with_each_request_in_its_step():
    seconds = sorted(random.Random(1).sample(range(7 * 86400), 300))
    report = simulated(policy("1/hour"), map(combined, seconds))
    expected = [0] * len(report.requests_over_time)
    for second in seconds:
        expected[(START + second - report.series_start) // report.series_step] += 1
    assert report.requests_over_time == report.limits[0].requests_over_time == expected
    assert MOST_STEPS / 5 < len(expected) <= MOST_STEPS


def test_memory_does_not_grow_while_new_callers_keep_coming(monkeypatch):
    monkeypatch.setattr(logs, "SORTED_LINES", 200)
    monkeypatch.setattr(formats, "_CALLERS_KEPT", 500)
    monkeypatch.setattr(tallies, "CALLERS_FOLLOWED", 500)
    monkeypatch.setattr(ledger, "_FIRST_SWEEP_AT", 100)
    log = [nginx_json(n // 2, client="regular" if n % 10 < 2 else f"new {n // 2}") for n in range(32_000)]
    held = []
    tracemalloc.start()
    try:
        (limit,) = simulated(
            policy("1/10s", "client"), log, on_progress=lambda _: held.append(tracemalloc.get_traced_memory()[0])
        ).limits
    finally:
        tracemalloc.stop()
    assert max(held[-60:]) - max(held[:180]) < 100_000  # by then the caches are full
    assert limit.estimated
    assert limit.callers == pytest.approx(12_801, rel=0.2)
    assert limit.peaks == Peaks(2, 2, 2, 4)
    assert (limit.refused_callers[0].subject, limit.refused_callers[0].refused) == ({"client": "regular"}, 4800)
