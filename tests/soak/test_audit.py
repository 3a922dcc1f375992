"""The soak's auditor passes a sound ledger, and each of its checks fails on one that is doctored."""

from itertools import count

import pytest
from msgspec.structs import replace

from tests.soak import ledger
from tests.soak.audit import Audit
from tests.soak.ledger import (
    HOLDS,
    JOB_LIFE_S,
    JOBS,
    LEASE_S,
    RATE,
    SMOOTH_RATE,
    WINDOW_S,
    Call,
    Census,
    Fault,
    Gauge,
)

_ids = count()


def call(action, at, answer="yes", **details):
    return Call(f"{next(_ids)}", action, "acme", 1, at, at + 0.001 if answer else None, answer, **details)


def rate_calls(at, answers, ceiling=RATE):
    end = at // WINDOW_S * WINDOW_S + WINDOW_S
    return [
        call("rate", at + n / 100, answer, window_end=end, ceiling=ceiling) for n, answer in enumerate(answers)
    ]


def full_window(at, ceiling=RATE):
    return rate_calls(at, ["yes"] * ceiling + ["no"], ceiling)


def spent(action, at):
    return [call(action, at + n / 100) for n in range(SMOOTH_RATE)]


def sound_ledger():
    holds = [call("hold", 10 + n / 100) for n in range(HOLDS)]
    jobs = [call("start", 20 + n / 100) for n in range(JOBS)]
    states = {job.id: "expired" for job in jobs} | {jobs[0].id: "finished"}
    return [
        *full_window(0),
        # Each has room for one more half a second after it begins to come back.
        *[*spent("sliding", 0), call("sliding", 2.4, "no"), call("sliding", 2.6)],
        *[*spent("bucket", 0), call("bucket", 0.4, "no"), call("bucket", 0.6)],
        *holds,
        call("hold", 11, "no"),
        *(call("release", 12, slot=hold.id) for hold in holds),
        *jobs,
        call("start", 21, "no"),
        call("end", 22, slot=jobs[0].id, state="finished"),
        Census(30, 31, states, 0),
        call("grant", 200, ceiling=RATE + 3),
        *full_window(202, RATE + 3),
        *(Gauge("memory", at, 1000 + min(at, 100), slack=10) for at in range(0, 600, 10)),
        Census(600, 601, {}, 0, final=True),
    ]


def broken_promises(entries):
    return {promise for promise, findings in Audit(entries).findings().items() if findings}


def adding(*more):
    return lambda entries: [*entries, *more]


def editing(kind, edit):
    return lambda entries: [edit(entry) if isinstance(entry, kind) else entry for entry in entries]


OVER = "no window admitted more than its ceiling"
REFUSED = "no request under its ceiling was refused"
UNSMOOTH = "sliding windows and buckets admitted what fitted, and no more"
OVERFULL = "no cap was exceeded"
LEAKED = "no slot leaked"
LOST = "no acknowledged record was lost"
UNANSWERED = "the store answered, outside a declared outage"
GREW = "memory and files levelled off"
IDLE = "every kind of traffic got through"

REDIS_DOWN = Fault("kill", None, 99, 103)
WORKER_KILLED = Fault("kill", 1, 100.5, 100.6)
KILLED_HOLDERS = [*(call("hold", 100) for _ in range(HOLDS)), WORKER_KILLED]
ABANDONED_JOBS = [call("start", 100) for _ in range(JOBS)]

DOCTORED = {
    "one too many": (adding(*rate_calls(100, ["yes"] * (RATE + 1))), OVER),
    "too many at one instant": (adding(*(rate_calls(100, ["yes"])[0] for _ in range(RATE + 1))), OVER),
    "a raise used before it was made": (
        adding(
            *rate_calls(198.5, ["yes"] * (RATE + 1)),
            call("grant", 199, ceiling=50),
            *rate_calls(199.5, ["yes"], 50),
        ),
        OVER,
    ),
    "charged to a later window": (adding(call("rate", 100, window_end=110, ceiling=RATE)), OVER),
    "refused one early": (adding(*rate_calls(100, ["yes"] * (RATE - 1) + ["no"])), REFUSED),
    "refused in spite of a raise": (adding(*rate_calls(300, ["yes"] * RATE + ["no"], RATE + 3)), REFUSED),
    "a window slides too soon": (adding(*spent("sliding", 100), call("sliding", 102.4)), UNSMOOTH),
    "a window slides too late": (adding(*spent("sliding", 100), call("sliding", 102.6, "no")), UNSMOOTH),
    "a bucket refills too soon": (adding(*spent("bucket", 100), call("bucket", 100.4)), UNSMOOTH),
    "a bucket refills too late": (adding(*spent("bucket", 100), call("bucket", 100.6, "no")), UNSMOOTH),
    "a hold over the cap": (adding(call("hold", 11.5), WORKER_KILLED), OVERFULL),
    "a job over the cap": (adding(call("start", 100), *ABANDONED_JOBS), OVERFULL),
    "a released slot still counts": (adding(call("hold", 13, "no")), LEAKED),
    "a finished job still counts": (adding(call("start", 23, "no")), LEAKED),
    "a dead worker's slots never expire": (adding(*KILLED_HOLDERS, call("hold", 102 + LEASE_S, "no")), LEAKED),
    "jobs never expire": (adding(*ABANDONED_JOBS, call("start", 101 + JOB_LIFE_S, "no")), LEAKED),
    "a slot is left at the end": (editing(Census, lambda census: replace(census, slots_in_use=1)), LEAKED),
    "a grant is forgotten": (adding(*rate_calls(300, ["yes"], RATE)), LOST),
    "a job is forgotten": (editing(Census, lambda census: replace(census, jobs={})), LOST),
    "a job to end is not found": (adding(call("end", 100, "missing", slot="gone")), LOST),
    "a job's end is forgotten": (
        editing(Census, lambda census: replace(census, jobs=dict.fromkeys(census.jobs, "expired"))),
        LOST,
    ),
    "down with no outage": (adding(call("rate", 100, "unavailable")), UNANSWERED),
    "steady growth": (editing(Gauge, lambda gauge: replace(gauge, bytes=1000 + gauge.at)), GREW),
    "nothing ran": (lambda entries: [entry for entry in entries if not isinstance(entry, Call)], IDLE),
}

EXCUSED = {
    "too many in an outage": [
        *rate_calls(100, ["yes"] * (RATE + 1)),
        call("rate", 100, "unavailable"),
        REDIS_DOWN,
    ],
    "a killed call took the last one": [
        call("rate", 100, None),
        *rate_calls(100.1, ["yes"] * (RATE - 1) + ["no"]),
        WORKER_KILLED,
    ],
    "a killed call took the last token": [
        call("bucket", 100, None),
        *spent("bucket", 100)[1:],
        call("bucket", 100.2, "no"),
        WORKER_KILLED,
    ],
    "a dead worker's lease has not run out": [*KILLED_HOLDERS, call("hold", 99 + LEASE_S, "no")],
    "a grant in doubt was lost": [call("grant", 100, None, ceiling=1), WORKER_KILLED, *full_window(102)],
    "a grant in doubt landed": [call("grant", 100, None, ceiling=1), WORKER_KILLED, *full_window(102, 1)],
}


def test_a_sound_ledger_passes():
    assert broken_promises(sound_ledger()) == set()


@pytest.mark.parametrize(("doctor", "promise"), DOCTORED.values(), ids=DOCTORED)
def test_a_doctored_ledger_fails_just_its_own_check(doctor, promise):
    assert broken_promises(doctor(sound_ledger())) == {promise}


def test_every_check_has_a_ledger_that_fails_it():
    assert {promise for _, promise in DOCTORED.values()} == set(Audit(sound_ledger()).findings())


@pytest.mark.parametrize("more", EXCUSED.values(), ids=EXCUSED)
def test_what_a_fault_explains_is_no_finding(more):
    assert broken_promises(sound_ledger() + more) == set()


def test_a_call_cut_short_stays_in_the_ledger(tmp_path):
    book = ledger.Ledger(path := tmp_path / "ledger.jsonl")
    with book.call("rate", "acme", 1) as finished:
        finished.answer = "yes"
    with pytest.raises(SystemExit), book.call("grant", "acme", 1):
        raise SystemExit
    assert [(entry.action, entry.in_doubt) for entry in ledger.read(path)] == [("rate", False), ("grant", True)]
