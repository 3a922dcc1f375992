"""One limit's counters and statistics. The arithmetic is the live meter's; only the storage is a dict."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from msgspec import Struct

from caudal.engine.ceilings import meter_for
from caudal.engine.meters import State
from caudal.http.callers import Address
from caudal.policy.model import RateLimit
from caudal.simulate.tallies import CallerPeaks, Levels, MostRefused

_FIRST_SWEEP_AT = 4096


class _Account(Struct, gc=False):
    used: State | None = None
    wanted: State | None = None  # as if nothing had been refused, which shows what ceiling was needed
    peak: int = 0


class Ledger:
    """A request is first offered to each of its limits, then booked with each."""

    def __init__(self, limit: RateLimit) -> None:
        self.limit, self.name = limit, limit.name
        self.meter = meter_for(limit, limit.ceiling)
        self.requests = self.refused = 0
        self.fitted = True  # the request last offered
        self.levels, self.peaks, self.most_refused = Levels(), CallerPeaks(), MostRefused()
        self._only_dimension = limit.per[0] if len(limit.per) == 1 else None
        self._accounts: dict[Hashable, _Account] = {}
        self._sweep_at = _FIRST_SWEEP_AT
        self._offer: tuple[_Account, State | None, State | None] = _Account(), None, None

    def offer(self, subject: Mapping[str, str], address: Address, now_us: int) -> bool:
        """Whether this limit lets the request through. The address stands in for what the subject lacks."""
        if self._only_dimension:
            caller: Hashable = subject.get(self._only_dimension, address)
        else:
            caller = tuple([subject.get(dimension, address) for dimension in self.limit.per])
        meter, cost = self.meter, self.limit.cost
        account = self._accounts.get(caller) or self._open_account(caller, now_us)
        room, used = meter.take(account.used, now_us, cost)
        if account.wanted == account.used:
            room_wanted, wanted = room, used
        else:
            room_wanted, wanted = meter.take(account.wanted, now_us, cost)
        self._offer = account, used, wanted

        level = meter.ceiling - room_wanted + cost
        self.requests += 1
        self.levels.add(level)
        if level > account.peak:
            account.peak = level
        self.fitted = room >= cost
        if self.fitted:
            return True
        account.used = meter.refuse(account.used, now_us, cost)
        self.refused += 1
        self.most_refused.add(caller, now_us)
        return meter.shadow

    def book(self, charged: bool) -> None:
        account, used, wanted = self._offer
        account.wanted = wanted
        if charged:
            account.used = used

    def close(self) -> None:
        for caller, account in self._accounts.items():
            self.peaks.add(caller, account.peak)
        self._accounts.clear()

    def _open_account(self, caller: Hashable, now_us: int) -> _Account:
        if len(self._accounts) >= self._sweep_at:
            self._close_expired(now_us)
        account = self._accounts[caller] = _Account()
        return account

    def _close_expired(self, now_us: int) -> None:
        live = {}
        for caller, account in self._accounts.items():
            used, wanted = account.used, account.wanted
            if (used and now_us < used[0] + used[1]) or (wanted and now_us < wanted[0] + wanted[1]):
                live[caller] = account
            else:
                self.peaks.add(caller, account.peak)
        self._accounts, self._sweep_at = live, max(_FIRST_SWEEP_AT, 2 * len(live))
