"""Each algorithm against a naive ledger that keeps every event and works in fractions."""

import random
from collections import defaultdict
from fractions import Fraction

import pytest

PERIOD = 10


class FixedLedger:
    settings = ""

    def __init__(self, ceiling):
        self.ceiling, self.charges = ceiling, []

    def used_in(self, window):
        return sum(cost for at, cost in self.charges if at // PERIOD == window)

    def fits(self, now, cost):
        return self.used_in(now // PERIOD) + cost <= self.ceiling

    def charge(self, now, cost):
        self.charges.append((now, cost))

    def refuse(self, now, cost):
        pass


class PenalizingLedger(FixedLedger):
    settings = "penalize_retries = true"

    def __init__(self, ceiling):
        super().__init__(ceiling)
        self.first_refusal, self.owed = {}, defaultdict(int)

    def used_in(self, window):
        return super().used_in(window) + self.owed[window]

    def refuse(self, now, cost):
        window = now // PERIOD
        if now >= self.first_refusal.setdefault(window, now) + 1:
            self.owed[window + 1] += max(0, min(cost, self.ceiling - self.owed[window + 1]))


class SlidingLedger(FixedLedger):
    settings = 'algorithm = "sliding-window"'

    def fits(self, now, cost):
        overlap = 1 - now % PERIOD / PERIOD
        return self.used_in(now // PERIOD) + self.used_in(now // PERIOD - 1) * overlap + cost <= self.ceiling


class BucketLedger(FixedLedger):
    settings = 'algorithm = "token-bucket"\nburst = 11'

    def fits(self, now, cost):
        tokens, last = Fraction(11), 0
        for at, spent in [*self.charges, (now, 0)]:
            tokens, last = min(11, tokens + (at - last) * Fraction(self.ceiling, PERIOD)) - spent, at
        return tokens >= cost


LEDGERS = [FixedLedger, PenalizingLedger, SlidingLedger, BucketLedger]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "kinds", [[kind] for kind in LEDGERS] + [LEDGERS], ids=lambda kinds: "+".join(k.__name__ for k in kinds)
)
def test_random_histories_match_the_ledger(limiter_for, clock, kinds, seed):
    chance = random.Random(seed)
    ledgers = {kind.__name__: kind(chance.randint(5, 9)) for kind in kinds}
    limiter = limiter_for(
        "\n".join(
            f'[limits.{name}]\nrate = "{ledger.ceiling}/{PERIOD}s"\nper = "client"\n{ledger.settings}'
            for name, ledger in ledgers.items()
        )
    )
    now, refusals, admissions = Fraction(int(clock())), 0, 0

    def wait(seconds):
        nonlocal now
        now += seconds
        clock.advance(float(seconds))

    for _ in range(250):
        wait(Fraction(chance.choice([0, 0, 0, 1, 250_000, 10**6, chance.randrange(6 * 10**6)]), 10**6))
        names, cost = chance.sample(sorted(ledgers), chance.randint(1, len(ledgers))), chance.randint(1, 4)
        full = [name for name in names if not ledgers[name].fits(now, cost)]

        decision = limiter.admit(*names, client="acme", cost=cost)

        assert decision.refused_by == tuple(full)
        assert decision.allowed == (not full)
        for name in full:
            ledgers[name].refuse(now, cost)
        if not full:
            admissions += 1
            for name in names:
                ledgers[name].charge(now, cost)
                assert ledgers[name].fits(now, decision.remaining[name])
                assert not ledgers[name].fits(now, decision.remaining[name] + 1)
            continue
        refusals += 1
        earliest = next(s for s in range(1, 99) if all(ledgers[name].fits(now + s, cost) for name in names))
        assert decision.retry_after == earliest
        if chance.random() < 0.3:
            wait(earliest - 1)
            assert not limiter.peek(*names, client="acme", cost=cost)
            wait(1)
            assert limiter.peek(*names, client="acme", cost=cost)
    assert refusals > 15
    assert admissions > 15
