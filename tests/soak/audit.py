"""Judges a ledger. Each check yields a line for each thing that it can prove was wrong.

A call takes effect at some instant between its beginning and its end, and one in doubt may or may not have.
So a check counts what surely happened to show that too much was admitted, and what may have happened to show
that a refusal was wrong.
"""

from collections import defaultdict
from math import inf
from typing import NamedTuple

from tests.soak.ledger import (
    HOLDS,
    JOB_KEPT_S,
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

CAPS = {"hold": HOLDS, "start": JOBS}
# Spent counters linger for a minute, so a shorter run is still filling up.
LEAST_TO_LEVEL_S = 240


class Span(NamedTuple):
    began: float
    ended: float


def overlap(one, other):
    return one.began <= other.ended and other.began <= one.ended


def grouped(entries, key):
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return groups


def in_sliding_window(spent_at, now):
    windows, into = divmod(now, WINDOW_S)
    weights = {windows: 1, windows - 1: 1 - into / WINDOW_S}
    return sum(weights.get(at // WINDOW_S, 0) for at in spent_at)


def out_of_bucket(spent_at, now):
    """The most that any latest run of calls took, less what has come back since it began."""
    runs = enumerate(sorted(spent_at, reverse=True), 1)
    return max([0, *(taken - (now - at) * SMOOTH_RATE / WINDOW_S for taken, at in runs)])


# What is in use, given when each call was admitted. It is never less for a later call, or for an earlier `now`.
SMOOTH = {"sliding": in_sliding_window, "bucket": out_of_bucket}


class Audit:
    def __init__(self, entries):
        by_type = grouped(entries, type)
        self.calls = sorted(by_type[Call], key=lambda call: call.began)
        self.faults, self.censuses, self.gauges = by_type[Fault], by_type[Census], by_type[Gauge]
        self.outages = [fault for fault in self.faults if fault.worker is None]
        self.calls_of = grouped(self.calls, lambda call: (call.action, call.client))
        self.ending_of = {call.slot: call for call in self.calls if call.slot}
        self.counted = [call for call in self.calls if call.window_end]
        self.windows = grouped(self.counted, lambda call: (call.client, call.window_end))

    def findings(self):
        checks = {
            "no window admitted more than its ceiling": self.over_admissions,
            "no request under its ceiling was refused": self.wrong_refusals,
            "sliding windows and buckets admitted what fitted, and no more": self.smooth_mistakes,
            "no cap was exceeded": self.overfull_caps,
            "no slot leaked": self.leaked_slots,
            "no acknowledged record was lost": self.lost_records,
            "the store answered, outside a declared outage": self.undeclared_outages,
            "memory and files levelled off": self.growth,
            "every kind of traffic got through": self.missing_traffic,
        }
        if not self.can_judge_growth:
            del checks["memory and files levelled off"]
        return {promise: list(check()) for promise, check in checks.items()}

    def over_admissions(self):
        for window, calls in self.windows_outside_outages():
            admitted = [call for call in calls if call.answer == "yes"]
            if admitted and len(admitted) > max(max(self.ceilings_for(call)) for call in admitted):
                yield f"{len(admitted)} calls of {calls[0].client} were admitted in {window}"
            for call in admitted:
                if sum(other.ended < call.began for other in admitted) >= max(self.ceilings_for(call)):
                    yield f"admitted to a full window: {call}"
                if not overlap(call, window):
                    yield f"counted in another window than its own: {call}"

    def wrong_refusals(self):
        unsure = grouped((call for call in self.calls if call.in_doubt), lambda call: (call.action, call.client))
        doubts = {key: [self.span_of(call) for call in calls] for key, calls in unsure.items()}
        for window, calls in self.windows_outside_outages():
            for call in (call for call in calls if call.answer == "no"):
                before = Span(window.began, call.ended)
                spent = sum(other.answer == "yes" and other.began <= call.ended for other in calls)
                spent += sum(overlap(span, before) for span in doubts.get(("rate", call.client), ()))
                if spent < min(self.ceilings_for(call)) or not overlap(call, window):
                    yield f"refused with at most {spent} spent: {call}"

    def smooth_mistakes(self):
        for action, in_use in SMOOTH.items():
            calls = [call for call in self.calls if call.action == action]
            admitted = [call for call in calls if call.answer == "yes"]
            maybe_admitted = [self.span_of(call) for call in calls if call.answer != "no"]
            for call in admitted:
                least = in_use([other.began for other in admitted if other.ended < call.began], call.ended)
                if least + 1 > SMOOTH_RATE:
                    yield f"admitted with at least {least:.3f} in use: {call}"
            for call in (call for call in calls if call.answer == "no"):
                spent_at = [min(span.ended, call.began) for span in maybe_admitted if span.began <= call.ended]
                if (most := in_use(spent_at, call.began)) + 1 <= SMOOTH_RATE:
                    yield f"refused with at most {most:.3f} in use: {call}"

    def overfull_caps(self):
        for action, calls in self.slot_takers():
            surely_held = [self.surely_held(call) for call in calls if call.answer == "yes"]
            for span in (span for span in surely_held if span.began <= span.ended):
                holders = 1 + sum(
                    other is not span and other.began <= span.began < other.ended for other in surely_held
                )
                if holders > CAPS[action]:
                    yield f"{calls[0].client} had {holders} slots by {action} at {span.began}"

    def leaked_slots(self):
        for action, calls in self.slot_takers():
            maybe_held = [self.maybe_held(call) for call in calls if call.answer != "no"]
            for call in (call for call in calls if call.answer == "no"):
                if (holders := sum(overlap(span, call) for span in maybe_held)) < CAPS[action]:
                    yield f"refused with at most {holders} slots taken: {call}"
        left = [census.slots_in_use for census in self.censuses if census.final]
        if left != [0]:
            yield f"the final census should find no slot in use, and found {left}"

    def lost_records(self):
        for call in self.counted:
            if call.ceiling not in self.ceilings_for(call):
                yield f"the ceiling should be one of {self.ceilings_for(call)}: {call}"
        for call in self.calls:
            if call.answer == "missing":
                yield f"its job was not found: {call}"
        started = [call for call in self.calls if (call.action, call.answer) == ("start", "yes")]
        for census in self.censuses:
            for start in started:
                if start.ended < census.began and census.ended < start.began + JOB_KEPT_S:
                    end, found = self.ending_of.get(start.id), census.jobs.get(start.id)
                    has_ended = end and end.answer == "yes" and end.ended < census.began
                    if found is None or (has_ended and found != end.state):
                        yield f"the census at {census.began} found job {start.id} {found or 'missing'}"

    def undeclared_outages(self):
        for call in self.calls:
            if call.answer == "unavailable" and not self.in_outage(call):
                yield f"not answered by the store: {call}"

    @property
    def can_judge_growth(self):
        return bool(self.gauges) and self.gauges[-1].at - self.gauges[0].at >= LEAST_TO_LEVEL_S

    def peaks(self):
        """Each gauge's highest reading in each third of the run."""
        began, ended = self.gauges[0].at, self.gauges[-1].at + 1
        for readings in grouped(self.gauges, lambda gauge: gauge.name).values():
            thirds = grouped(readings, lambda gauge: (gauge.at - began) * 3 // (ended - began))
            yield readings[0], [max(gauge.bytes for gauge in third) for third in thirds.values()]

    def growth(self):
        for gauge, (*earlier, last) in self.peaks():
            if last - max(earlier) > gauge.slack:
                yield f"{gauge.name} grew from {max(earlier)} to {last} bytes in the last third"

    def missing_traffic(self):
        """Or a run in which nothing worked would pass every other check."""
        seen = {(call.action, call.answer) for call in self.calls}
        wanted = {(action, answer) for action in ("rate", *SMOOTH, *CAPS) for answer in ("yes", "no")}
        for action, answer in sorted((wanted | {("grant", "yes"), ("release", "yes"), ("end", "yes")}) - seen):
            yield f'no {action} call was answered "{answer}"'

    def windows_outside_outages(self):
        for (_, end), calls in self.windows.items():
            if not self.in_outage(window := Span(end - WINDOW_S, end)):
                yield window, calls

    def slot_takers(self):
        return [(action, calls) for (action, _), calls in self.calls_of.items() if action in CAPS]

    def in_outage(self, span):
        return any(overlap(span, outage) for outage in self.outages)

    def span_of(self, call):
        """When it can have taken effect. A call in doubt still can until its worker or Redis starts afresh."""
        if call.ended and not self.in_outage(call):
            return Span(call.began, call.ended)
        cut_at = call.ended or self.death_after(call)
        outages = [outage.ended for outage in self.outages if overlap(Span(call.began, cut_at), outage)]
        # A release never reports failure, so in an outage it is in doubt whatever it answered.
        in_doubt = call.in_doubt or call.action == "release"
        return Span(call.began, max([cut_at, *outages]) if in_doubt else cut_at)

    def death_after(self, call):
        kills = (fault.ended for fault in self.faults if (fault.action, fault.worker) == ("kill", call.worker))
        return min((at for at in kills if at >= call.began), default=inf)

    def ceilings_for(self, call):
        """The last one acknowledged before the call, and any that a later grant may have set."""
        ceilings = set()
        for grant in reversed(self.calls_of.get(("grant", call.client), ())):
            if grant.began <= call.ended:
                ceilings.add(grant.ceiling)
                if grant.answer == "yes" and grant.ended < call.began:
                    return ceilings
        return ceilings | {RATE}

    def surely_held(self, call):
        ending = self.ending_of.get(call.id)
        if call.action == "start":
            return Span(call.ended, min(call.began + JOB_LIFE_S, ending.began if ending else inf))
        until = ending.began if ending else call.ended
        if self.in_outage(Span(call.began, until)):  # it may not have been renewed
            until = min(until, call.began + LEASE_S)
        return Span(call.ended, until)

    def maybe_held(self, call):
        ending = self.ending_of.get(call.id)
        if call.action == "start":
            until = self.span_of(call).ended + JOB_LIFE_S
        else:
            last_alive = self.span_of(ending or call).ended if ending or call.in_doubt else self.death_after(call)
            until = last_alive + LEASE_S
        if ending and ending.answer == "yes" and not self.in_outage(ending):
            until = min(until, ending.ended)
        return Span(call.began, until)
