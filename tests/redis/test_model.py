"""The Lua script is a second copy of the engine's primitives. Random histories hold the two equal."""

import random
from contextlib import closing

import pytest

from caudal.engine.keys import key_part
from caudal.engine.meters import Correction, FixedWindow, Replacement, SlidingWindow, TokenBucket
from caudal.engine.steps import NEVER_US, Batch, Lease, LeaseAction, Write
from caudal.policy.units import DAY_US, MAX_AMOUNT, SECOND_US, parse_rate
from caudal.stores.embedded import EmbeddedStore, upkeep
from caudal.stores.redis import RedisStore
from tests.support.redis_servers import cluster_url

PERIODS = [parse_rate(f"1/{text}").period for text in ("7ms", "10s", "minute", "week", "month", "3mo", "10y")]
SUBJECTS = [b"\xff", key_part("client", "a{b}*"), key_part("client", "é"), key_part("ip", "::1")]
VALUES = [None, b"", b"{}", b"\xff\x00\xc4"]
# Around 2000-02-29, today, 2028-02-29, and the end of February 2100, which has no leap day.
STARTS_S = [951_782_390, 1_800_000_000, 1_835_481_590, 4_107_542_390]


class History:
    def __init__(self, seed, rewinds):
        self.rewinds = rewinds
        self.random = random.Random(seed)
        self.now_us = STARTS_S[seed % len(STARTS_S)] * SECOND_US
        self.scale = self.random.choice([5, 1000, 10**9, MAX_AMOUNT]) if seed % 3 else MAX_AMOUNT
        self.period = PERIODS[seed % len(PERIODS)]
        self.charged = []

    def tick(self):
        pick, length_us = self.random, min(self.period.length_us, 40 * DAY_US)
        if pick.random() < 0.03 and self.period.length_us < 100 * DAY_US:
            self.now_us = self.period.around(self.now_us)[1] + pick.choice([-1, 0, 1])
        else:
            longest_us = pick.choice([0, 0, 0, 3, SECOND_US, 5 * SECOND_US, length_us // 50, length_us // 3])
            self.now_us += pick.randint(-longest_us // 3 if self.rewinds else 0, longest_us)

    def batch(self, records):
        pick = self.random
        counters = [(kind, subject) for kind in "fsb" for subject in SUBJECTS]
        return Batch(
            checks=tuple(
                (key, records.get(key) if pick.random() < 0.9 else pick.choice(VALUES), self.deadline_us())
                for key in self.some(SUBJECTS)
            ),
            charges=tuple(self.charge(*counter) for counter in pick.sample(counters, pick.randint(0, 3))),
            leases=tuple(map(self.lease, self.some(SUBJECTS))),
            writes=tuple(Write(key, pick.choice(VALUES), self.deadline_us()) for key in self.some(SUBJECTS)),
            dry_run=pick.random() < 0.1,
        )

    def some(self, things):
        return self.random.sample(things, self.random.choice([0, 0, 1, 2]))

    def deadline_us(self):
        return self.random.choice([NEVER_US] * 6 + [self.now_us + gap for gap in (0, 1, 9 * SECOND_US)])

    def amount(self):
        return self.random.choice([0, 1, *(self.random.randint(0, self.scale // part) for part in (1, 3, 5))])

    def charge(self, kind, subject):
        pick, key = self.random, kind.encode() + subject
        earlier = [entry for entry in self.charged[-40:] if entry[0] == key]
        if earlier and pick.random() < 0.25:
            _, meter, state = pick.choice(earlier)
            if pick.random() < 0.15:
                return key, Replacement(state=pick.choice([None, state])), 0
            return key, Correction(meter=meter, charged=state), self.amount() * pick.choice([-1, 1])
        ceiling = pick.choice([self.scale] * 4 + [self.amount()])
        common = {"ceiling": ceiling, "period": self.period, "shadow": pick.random() < 0.2}
        meter = {
            "f": FixedWindow(**common, penalize=pick.random() < 0.7),
            "s": SlidingWindow(**common),
            "b": TokenBucket(**common, refill=self.amount()),
        }[kind]
        return key, meter, self.amount()

    def lease(self, subject):
        pick = self.random
        action = pick.choice([LeaseAction.ACQUIRE, *LeaseAction])
        until_us = pick.choice([0, self.now_us + 1, self.now_us + self.period.length_us])
        holder = bytes([pick.randrange(250, 256)]) * 16
        return Lease(b"slots" + subject, action, holder, pick.randint(0, 5), until_us, pick.random() < 0.2)

    def note(self, batch, outcome):
        for (key, operation, _), state in zip(batch.charges, outcome.states, strict=False):
            if state and not isinstance(operation, Correction | Replacement):
                self.charged.append((key, operation, state))


def contents(store):
    return dict(store.scan_counters(b"")), dict(store.scan_leases(b"")), set(store.scan_records(b"\xff"))


def play(seed, url, steps, rewinds=True):
    history = History(seed, rewinds)

    def clock_ns():
        return history.now_us * 1000

    verdicts = set()
    with (
        closing(EmbeddedStore.throwaway(clock_ns)) as model,
        closing(RedisStore(url, f"model-{seed}", 30, clock_ns)) as redis,
    ):
        for step in range(steps):
            history.tick()
            batch = history.batch({record.key: record.value for record in model.scan_records(b"\xff")})
            expected = model.apply(batch)
            assert redis.apply(batch) == expected, f"step {step}: {batch}"
            history.note(batch, expected)
            verdicts.add("stale" if expected.found else expected.allowed)
            if step % 100 == 99:
                assert contents(redis) == contents(model)
    assert verdicts == {True, False, "stale"}


@pytest.fixture(autouse=True)
def _nothing_is_swept(monkeypatch):
    """Each store drops dead keys when it likes, which a clock set far back could tell."""
    monkeypatch.setattr(upkeep, "_sweep", lambda *_: None)


@pytest.mark.parametrize("seed", range(21))
def test_redis_answers_as_the_embedded_store_does(shared_redis, seed):
    shared_redis.client.flushall()
    play(seed, shared_redis.url, 600)


@pytest.mark.parametrize("seed", range(7))
def test_so_does_a_cluster_with_batches_that_span_its_slots(shared_cluster, seed):
    # Its first look drops expired holders even if a check then fails, which only a clock set back could tell.
    play(seed, cluster_url(shared_cluster), 300, rewinds=False)
