"""One limit's counters and statistics. The arithmetic is the live meter's; only the storage is a dict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping

from msgspec import Struct

from caudal.engine.ceilings import meter_for
from caudal.engine.meters import State
from caudal.http.callers import Address
from caudal.policy.model import RateLimit
from caudal.simulate.tallies import EXACT_LEVELS, CallerPeaks, MostRefused, rounded_up

_FIRST_SWEEP_AT = 4096


class _Account(Struct, gc=False):
    used: State | None = None
    wanted: State | None = None  # as if nothing had been refused, which shows what ceiling was needed
    peak: int = 0


class Ledger:
    """A request is charged to each of its limits in turn, and the charges are undone if any has no room."""

    def __init__(self, limit: RateLimit, *, counts_refusals: bool = False) -> None:
        self.limit, self.name, self._counts_refusals = limit, limit.name, counts_refusals
        self.meter = meter_for(limit, limit.ceiling)
        self.requests = self.refused = 0
        self.levels: defaultdict[int, int] = defaultdict(int)  # how many requests needed each ceiling
        self.peaks, self.most_refused = CallerPeaks(), MostRefused()
        self._only_dimension = limit.per[0] if len(limit.per) == 1 else None
        self._accounts: dict[Hashable, _Account] = {}
        self._sweep_at = _FIRST_SWEEP_AT
        self._before: tuple[_Account, State | None, State | None] = _Account(), None, None

    def charge(self, subject: Mapping[str, str], address: Address, now_us: int) -> bool:
        """Whether this limit lets the request through. The address stands in for what the subject lacks."""
        if self._only_dimension:
            caller: Hashable = subject.get(self._only_dimension, address)
        else:
            caller = tuple([subject.get(dimension, address) for dimension in self.limit.per])
        meter, cost = self.meter, self.limit.cost
        account = self._accounts.get(caller) or self._open_account(caller, now_us)
        used, wanted = account.used, account.wanted
        room, account.used = room_wanted, account.wanted = meter.take(used, now_us, cost)
        if wanted != used:
            room_wanted, account.wanted = meter.take(wanted, now_us, cost)

        level = meter.ceiling - room_wanted + cost
        self.requests += 1
        self.levels[level if level < EXACT_LEVELS else rounded_up(level)] += 1
        if level > account.peak:
            account.peak = level
        if room < cost:
            if not self._counts_refusals:
                account.used = used = meter.refuse(used, now_us, cost)
            self.refused += 1
            self.most_refused.add(caller, now_us)
        self._before = account, used, wanted
        return room >= cost or meter.shadow

    def undo(self) -> None:
        """The last request was refused, by this limit or another. Its penalty stays."""
        account, used, _ = self._before
        account.used = used

    def forget(self) -> None:
        """The last request was not of the kind that this limit counts."""
        account, used, wanted = self._before
        account.used, account.wanted = used, wanted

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
