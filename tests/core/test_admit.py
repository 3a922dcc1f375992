import asyncio
import enum
import pickle
import uuid
from datetime import UTC, datetime

import pytest

from caudal import CallError, Limit, Limiter, Policy, Refused
from caudal.testing import exhaust

POLICY = """
exempt = ["10.1.0.0/16"]
[limits.standard]
rate = "600/minute"
per = "client"
[limits.evidence]
rate = "60/minute"
per = "client"
penalize_retries = true
[limits.tokens]
rate = "2/minute"
per = "ip"
[limits.pair]
rate = "1/minute"
per = ["workspace", "region"]
[limits.everyone]
rate = "3/minute"
per = []
[limits.trial]
rate = "2/minute"
per = "client"
shadow = true
[limits.heavy]
rate = "10/minute"
per = "client"
cost = 4
"""


@pytest.fixture
def limiter(limiter_for):
    return limiter_for(POLICY)


def test_limits_named_together_are_charged_together_or_not_at_all(limiter):
    decisions = [limiter.admit("standard", "evidence", client="acme") for _ in range(70)]
    assert [bool(decision) for decision in decisions] == [True] * 60 + [False] * 10
    assert decisions[-1].refused_by == ("evidence",)
    assert decisions[-1].remaining == {"standard": 540, "evidence": 0}
    assert (decisions[0].retry_after, decisions[-1].retry_after) == (0, 60)
    assert not decisions[0].degraded
    assert limiter.admit("evidence", client="other").remaining == {"evidence": 59}


def test_a_refusal_names_every_limit_that_refused(limiter):
    limiter.admit("standard", "evidence", client="acme", cost={"standard": 600, "evidence": 60})
    assert limiter.admit("standard", "heavy", "evidence", client="acme").refused_by == ("standard", "evidence")


def test_a_fixed_window_returns_to_zero_on_the_clock_minute(limiter, clock):
    clock.advance(45.5)
    assert exhaust(limiter, "standard", client="acme").retry_after == 15
    clock.advance(14.499999)
    assert not limiter.admit("standard", client="acme")
    clock.advance(0.000001)
    assert limiter.admit("standard", client="acme").remaining["standard"] == 599


def test_a_client_that_never_waits_stays_blocked_and_one_that_waits_gets_in(limiter, clock):
    exhaust(limiter, "evidence", client="acme")
    for _ in range(600):
        refusal = limiter.admit("evidence", client="acme")
        assert not refusal
        clock.advance(0.5)
    clock.advance(refusal.retry_after - 1.5)
    assert not limiter.peek("evidence", client="acme")
    clock.advance(1)
    assert limiter.admit("evidence", client="acme")


def test_refusals_in_the_first_second_are_free(limiter, clock):
    exhaust(limiter, "evidence", client="acme")
    for _ in range(100):
        limiter.admit("evidence", client="acme")
        clock.advance(0.01)
    limiter.admit("evidence", client="acme")
    clock.advance(60)
    assert limiter.usage(client="acme")["evidence"].used == 1


@pytest.mark.parametrize("algorithm", ["fixed-window", "sliding-window", "token-bucket"])
def test_a_clock_set_back_earns_nothing(limiter_for, clock, algorithm):
    limiter = limiter_for(f'[limits.a]\nrate = "5/minute"\nper = []\nalgorithm = "{algorithm}"')
    assert limiter.admit("a", cost=5)
    for seconds in (-1, -60, -3600, 3661):
        clock.advance(seconds)
        assert not limiter.admit("a")


@pytest.mark.parametrize(
    ("period", "start", "end"),
    [
        ("day", "2027-03-28T23:00", "2027-03-29"),
        ("week", "2027-01-15T08:00", "2027-01-18"),
        ("month", "2028-02-01T00:00", "2028-03-01"),
        ("month", "2027-12-31T23:59", "2028-01-01"),
        ("3 months", "2027-05-10T00:00", "2027-07-01"),
        ("year", "2027-05-10T00:00", "2028-01-01"),
    ],
)
def test_long_windows_follow_the_utc_calendar(limiter_for, clock, period, start, end):
    start, end = (datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() for text in (start, end))
    clock.advance(start - clock())
    limiter = limiter_for(f'[limits.a]\nrate = "5 per {period}"\nper = []')
    assert exhaust(limiter, "a").retry_after == end - start
    clock.advance(end - start - 1)
    assert not limiter.admit("a")
    clock.advance(1)
    assert limiter.admit("a", cost=5)


def test_costs(limiter):
    assert limiter.admit("heavy", "standard", client="acme").remaining == {"heavy": 6, "standard": 599}
    assert limiter.admit("heavy", "standard", client="acme", cost=1).remaining == {"heavy": 5, "standard": 598}
    assert limiter.admit("heavy", "standard", client="acme", cost={"standard": 8}).remaining == {
        "heavy": 1,
        "standard": 590,
    }
    never = limiter.admit("heavy", client="acme", cost=11)
    assert (never.allowed, never.retry_after) == (False, None)


def test_a_name_given_twice_is_charged_once(limiter):
    assert limiter.admit("standard", "standard", client="acme").remaining == {"standard": 599}


@pytest.mark.parametrize("algorithm", ["fixed-window", "sliding-window", "token-bucket"])
@pytest.mark.parametrize(("real", "left"), [(0, 1000), (812, 188), (5000, 0)])
def test_settle_puts_the_real_cost_in_place_once(limiter_for, algorithm, real, left):
    limiter = limiter_for(f'[limits.llm]\nrate = "1000/minute"\nper = []\nalgorithm = "{algorithm}"')
    decision = limiter.admit("llm", cost=100)
    limiter.settle(decision, cost={"llm": real})
    asyncio.run(limiter.settle_async(decision, cost=7))
    assert (limiter.usage()["llm"].used, limiter.usage()["llm"].remaining) == (real, left)


@pytest.mark.parametrize("algorithm", ["fixed-window", "sliding-window", "token-bucket"])
def test_a_late_refund_does_not_come_out_of_later_charges(limiter_for, clock, algorithm):
    limiter = limiter_for(f'[limits.llm]\nrate = "1000/minute"\nper = []\nalgorithm = "{algorithm}"')
    decision = limiter.admit("llm", cost=100)
    clock.advance(60)
    limiter.admit("llm", cost=500)
    limiter.settle(decision, cost=0)
    assert limiter.usage()["llm"].used == 500


def test_settling_what_was_never_charged_changes_nothing(limiter):
    peeked = limiter.peek("heavy", client="acme")
    limiter.admit("heavy", client="acme", cost=9)
    limiter.settle(limiter.admit("heavy", client="acme"), cost=0)
    limiter.settle(peeked, cost=0)
    assert limiter.usage(client="acme")["heavy"].used == 9


def test_a_shadow_limit_counts_and_reports_but_never_refuses(limiter):
    decisions = [limiter.admit("trial", "standard", client="acme") for _ in range(3)]
    assert all(decisions)
    assert [decision.shadow_refused_by for decision in decisions] == [(), (), ("trial",)]
    assert decisions[-1].remaining == {"trial": 0, "standard": 597}


def test_an_exempt_address_is_never_limited(limiter):
    assert all(limiter.admit("tokens", "everyone", ip="10.1.2.3") for _ in range(5))
    assert [bool(limiter.admit("tokens", "everyone", ip="10.2.2.3")) for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize(
    "spellings",
    [
        ["203.0.113.9", "::ffff:203.0.113.9", "203.0.113.9:4711"],
        ["2001:db8::1", "2001:DB8:0:0:ffff::2", "[2001:db8::3]:443"],
        ["2001:db8::/64", "2001:db8::1%eth0", "2001:0db8::"],
    ],
)
def test_an_address_has_one_counter_however_it_is_spelled(limiter, spellings):
    assert [bool(limiter.admit("tokens", ip=ip)) for ip in spellings] == [True, True, False]
    assert limiter.admit("tokens", ip="2001:db8:0:1::1")


def test_different_subjects_never_share_a_key(limiter):
    values = [
        "a",
        "a:b",
        "a=b",
        "a/b",
        "{a}",
        "}",
        "A",
        " a",
        "a\0",
        "a\xff",
        "\udcff",
        "a\xffregion=b",
        "x" * 4000,
        "x" * 4001,
    ]
    subjects = [{"workspace": workspace, "region": region} for workspace in values for region in values]
    assert all(limiter.admit("pair", **subject) for subject in subjects)
    assert not any(limiter.admit("pair", **dict(reversed(subject.items()))) for subject in subjects)


def test_ids_may_be_ints_or_uuids(limiter):
    for client in (42, uuid.uuid4()):
        limiter.admit("standard", client=client)
        assert limiter.usage(client=str(client))["standard"].used == 1


@pytest.mark.parametrize(
    ("limits", "arguments", "message"),
    [
        (["standrd"], {"client": "a"}, "no limit 'standrd'. Did you mean \"standard\""),
        (["standard"], {}, "the call needs client="),
        (["pair"], {"workspace": "a"}, "the call needs region="),
        (["standard"], {"clint": "a"}, 'Did you mean "client"'),
        (["standard"], {"client": None}, "not NoneType"),
        (["standard"], {"client": ["a"]}, "not list"),
        (["standard"], {"client": ""}, "1 to 4096 characters"),
        (["standard"], {"client": "x" * 10**6}, "1 to 4096 characters"),
        (["tokens"], {"ip": "nowhere"}, "not one IP address"),
        ([], {"client": "a"}, "names no limit"),
        *[(["standard"], {"client": "a", "cost": cost}, "whole number") for cost in (-1, 1.5, "2", 10**16)],
        (["standard"], {"client": "a", "cost": {"evidence": 1}}, "not in this call"),
    ],
)
def test_a_mistaken_call_says_what_is_wrong(limiter, limits, arguments, message):
    with pytest.raises(CallError, match=message):
        limiter.admit(*limits, **arguments)


def test_require_raises_a_refusal_that_can_cross_processes(limiter):
    assert limiter.require("everyone", cost=2)
    assert asyncio.run(limiter.require_async("everyone"))
    with pytest.raises(Refused, match=r"Refused by everyone\. Retry in 60 s") as refusal:
        limiter.require("everyone")
    assert pickle.loads(pickle.dumps(refusal.value)).retry_after == 60
    with pytest.raises(Refused):
        asyncio.run(limiter.require_async("everyone"))


def test_a_changed_amount_in_the_file_keeps_the_usage(limiter_for):
    limiter_for('[limits.a]\nrate = "600/minute"\nper = []').admit("a", cost=600)
    assert limiter_for('[limits.a]\nrate = "700 per 60s"\nper = []').usage()["a"].remaining == 100


def test_namespaces_keep_policies_apart(store, clock):
    for namespace in (uuid.uuid4().hex, uuid.uuid4().hex):
        policy = Policy(namespace=namespace, limits={"a": Limit(rate="1/minute", per=[])})
        with Limiter(policy, store=store, clock=clock) as limiter:
            assert [bool(limiter.admit("a")) for _ in range(2)] == [True, False]


def test_a_failing_hook_does_not_change_the_decision(limiter_for, caplog):
    limiter = limiter_for(POLICY, on_refusal=lambda decision: 1 / 0)
    assert limiter.admit("everyone", cost=3)
    assert not caplog.records
    assert not limiter.admit("everyone")
    assert "ZeroDivisionError" in caplog.text


def test_a_text_enum_is_counted_and_banned_by_its_value(limiter_for):
    clients = enum.Enum("Client", {"ACME": "acme"}, type=str)
    by_member, by_value = (limiter_for('limits.calls = { rate = "3/minute", per = "client" }') for _ in range(2))
    by_member.admit("calls", client=clients.ACME, cost=2)
    assert by_value.admit("calls", client="acme").remaining == {"calls": 0}
    by_value.ban(client="acme")
    assert by_member.admit("calls", client=clients.ACME).refused_by == ("ban",)
