"""The pacer alone, on a clock that the test moves."""

import gc
import heapq
import itertools
import random

import pytest

from caudal.client import Pacer
from caudal.client.hints import Refusal, read_limits, read_refusal
from caudal.client.pacer import MAX_ORIGINS, Pause
from caudal.client.routes import MAX_ENTRIES, MAX_LITERAL_SIBLINGS, Route
from tests.client.servers import EvidenceApi

ORIGIN = ("https", "api.example", 443)


class Driven:
    def __init__(self):
        self.pacer, self.now = Pacer(), 0.0

    def ask(self, path="/a", origin=ORIGIN, method="GET", resendable=True, patience_s=600):
        self.now += 1e-6
        return self.pacer.admit(origin, method, path, self.now, resendable, patience_s)

    def answer(self, ticket, status=200, refusal=None, reset_s=30, window_s=60, **left):
        assert not isinstance(ticket, Pause)
        readings = [(name, count, reset_s, window_s) for name, count in left.items()]
        self.pacer.record(ticket, status, readings, refusal, self.now, self.now)

    def room(self, path="/a", **how):
        """How many calls may leave at once, up to 100."""
        turns = [self.ask(path, **how) for _ in range(100)]
        tickets = [turn for turn in turns if not isinstance(turn, Pause)]
        for ticket in tickets:
            self.pacer.abandon(ticket)
        return len(tickets)


@pytest.fixture
def pacer():
    return Driven()


def test_one_call_scouts_and_then_as_many_go_as_remain(pacer):
    assert pacer.room() == 1
    pacer.answer(pacer.ask(), standard=9, evidence=4)
    assert pacer.room() == 4


def test_an_api_with_no_limits_is_not_held_up(pacer):
    pacer.answer(pacer.ask())
    assert pacer.room() == 100


def test_a_thread_that_read_the_clock_first_and_asks_second_is_not_held_up(pacer):
    pacer.answer(pacer.ask(), standard=500)
    pacer.now -= 0.005
    assert pacer.room() == 100


def test_a_slow_scout_is_joined(pacer):
    pacer.ask()
    pacer.now += 0.9
    assert pacer.room() == 0
    pacer.now += 0.2
    assert pacer.room() == 1


def test_a_spent_limit_holds_until_its_reset_and_no_longer(pacer):
    pacer.answer(pacer.ask(), standard=0)
    assert pacer.ask() == (pytest.approx(30), ("standard",), False)
    pacer.now += 29.9
    assert pacer.room() == 0
    pacer.now += 0.1
    assert pacer.room() == 1


def test_a_spent_limit_holds_only_the_calls_that_it_counts(pacer):
    pacer.answer(pacer.ask("/api/v1/evidence/7"), standard=50, evidence=0)
    assert pacer.room("/api/v1/evidence/8f3a") == 0
    assert pacer.room("/api/v2/evidence/8") == 1
    assert pacer.room("/api/v1/evidence/8", method="POST") == 1
    assert pacer.room("/api/v1/evidence/8", origin=("https", "api.example", 8443)) == 1
    pacer.answer(pacer.ask("/api/v1/items"), standard=49)
    assert pacer.room("/api/v1/items") == 49


def test_routes_share_a_named_limit(pacer):
    pacer.answer(pacer.ask("/a"), standard=1)
    pacer.answer(pacer.ask("/b"), standard=0)
    assert pacer.room("/a") == 0


def test_a_segment_of_many_names_is_one_route(pacer):
    for length in range(1, MAX_LITERAL_SIBLINGS + 2):
        pacer.answer(pacer.ask("/users/" + "x" * length), standard=20 - length)
    assert pacer.room("/users/new") == 19 - MAX_LITERAL_SIBLINGS


def test_an_overtaken_answer_gives_nothing_back_but_a_raise_does(pacer):
    pacer.answer(pacer.ask(), standard=5)
    first, second = pacer.ask(), pacer.ask()
    pacer.now += 0.01
    pacer.answer(second, standard=3)
    pacer.answer(first, standard=4)
    assert pacer.room() == 3
    pacer.answer(pacer.ask(), standard=80)
    assert pacer.room() == 80


def test_an_error_without_headers_forgets_nothing(pacer):
    pacer.answer(pacer.ask(), standard=5)
    pacer.answer(pacer.ask(), status=502)
    assert pacer.room() == 5


def test_a_concurrency_cap_bounds_the_calls_in_flight(pacer):
    pacer.answer(pacer.ask(), reset_s=None, window_s=None, exports=3)
    tickets = [pacer.ask() for _ in range(3)]
    pacer.now += 100
    assert pacer.room() == 0
    pacer.answer(tickets[0], reset_s=None, window_s=None, exports=3)
    assert pacer.room() == 1


@pytest.mark.parametrize("limits", [("standard",), ()])
def test_a_refusal_holds_other_callers_whatever_slower_answers_say(pacer, limits):
    pacer.answer(pacer.ask(), standard=5)
    slow, refused = pacer.ask(), pacer.ask()
    pacer.now += 0.01
    pacer.answer(refused, 429, Refusal(90, limits), standard=0 if limits else 4)
    pacer.answer(slow, standard=0 if limits else 4)
    pacer.now += 89.9
    assert pacer.room() == 0
    pacer.now += 0.2
    assert pacer.room() == 1
    pacer.answer(pacer.ask(), standard=50)
    assert pacer.room() == 50


def test_a_wait_beyond_patience_is_left_to_the_server_to_refuse(pacer):
    pacer.answer(pacer.ask(), standard=0)
    assert pacer.room(patience_s=31) == 0
    assert pacer.room(patience_s=29) == 100


def test_refusals_with_no_hint_space_calls_out_until_they_stop(pacer):
    pacer.answer(pacer.ask(), 503, Refusal(None, ()))
    assert pacer.room() == 1
    for _ in range(100):
        pacer.now += 0.02
        pacer.answer(pacer.ask())
    assert pacer.room() == 100


def test_a_short_window_is_guessed_to_follow_the_clock_until_that_is_wrong(pacer):
    pacer.now = 0.75
    pacer.answer(pacer.ask(), reset_s=2, window_s=2, standard=0)
    assert pacer.ask().seconds == pytest.approx(1.25, abs=0.001)
    assert pacer.ask(resendable=False).seconds == pytest.approx(2, abs=0.001)
    pacer.now = 2.001
    pacer.answer(pacer.ask(), 429, Refusal(1, ("standard",)), reset_s=1, window_s=2, standard=0)
    pacer.now = 4.75
    pacer.answer(pacer.ask(), reset_s=2, window_s=2, standard=0)
    assert pacer.ask().seconds == pytest.approx(2, abs=0.001)


def random_answer(rng):
    names = rng.choices([["standard", "evidence"], ["standard"], []], [30, 1, 1])[0]
    field = ", ".join(f'"{name}";r={rng.randrange(12)};t={rng.randint(0, 2)}' for name in names)
    headers = {"ratelimit": field, "ratelimit-policy": '"evidence";q=9;w=2', "retry-after": rng.choice("1111 ")}
    return rng.choices([200, 429, 502], [60, 1, 1])[0], lambda name: headers.get(name, "")


@pytest.mark.parametrize("seed", range(8))
def test_the_short_cut_changes_no_decision(seed):
    rng, full, short = random.Random(seed), Pacer(), Pacer()
    now, in_flight, short_cuts = 0.0, [], 0
    for _ in range(4000):
        now += rng.uniform(0, 0.1)
        if rng.random() < 0.55:
            path = rng.choice(["/a", "/b"])
            turns = [pacer.admit(ORIGIN, "GET", path, now, True, 600) for pacer in (full, short)]
            if any(isinstance(turn, Pause) for turn in turns):
                assert turns[0] == turns[1]
            else:
                in_flight.append(turns)
        elif in_flight:
            full_ticket, short_ticket = in_flight.pop(rng.randrange(len(in_flight)))
            status, header = random_answer(rng)
            readings = read_limits(header, now)
            refusal = read_refusal(header, b"", readings, now) if status == 429 else None
            full.record(full_ticket, status, readings, refusal, now, now)
            if status == 200 and short.record_usual(short_ticket, header, now):
                short_cuts += 1
            else:
                short.record(short_ticket, status, readings, refusal, now, now)
    assert short_cuts > 100


def routes_in_memory():
    gc.collect()
    return sum(type(thing) is Route for thing in gc.get_objects())


def test_memory_is_bounded(pacer):
    before = routes_in_memory()
    for letters in itertools.product("abcdefgh", repeat=4):
        pacer.answer(pacer.ask("/" + "/".join(letters)))
    assert 0 < routes_in_memory() - before <= MAX_ENTRIES
    for port in range(2 * MAX_ORIGINS):
        pacer.answer(pacer.ask(origin=("http", "localhost", port)))
    assert 0 < routes_in_memory() - before <= MAX_ORIGINS


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("window_s", "latency_s"), [(2, 0.005), (60, 0.325)])
def test_a_simulated_bulk_run_is_never_refused_and_wastes_no_window(seed, window_s, latency_s):
    rng, pacer = random.Random(seed), Pacer()
    api = EvidenceApi(window_s, standard=600, evidence=60)
    began = now = rng.uniform(0, 0.8 * window_s)
    calls = iter(range(5 * 60))

    def worker():
        for call in calls:
            while isinstance(turn := pacer.admit(ORIGIN, "GET", f"/evidence/{call}", now, True, 600), Pause):
                yield max(turn.seconds, 0.002)
            yield rng.uniform(0, 0.002)
            status, headers, _ = api.charge(["standard", "evidence"], now)
            yield rng.uniform(0, 2 * latency_s)
            lower = {name.lower(): str(value) for name, value in headers.items()}
            readings = read_limits(lower.get, now)
            refusal = read_refusal(lower.get, b"", readings, now) if status == 429 else None
            pacer.record(turn, status, readings, refusal, now, now)

    due = [(now, number, worker()) for number in range(16)]
    while due:
        now, number, running = heapq.heappop(due)
        if (delay := next(running, None)) is not None:
            heapq.heappush(due, (now + delay, number, running))
    assert api.refusals == 0
    assert 4 * window_s - began < now - began < 1.03 * (4 * window_s - began)
