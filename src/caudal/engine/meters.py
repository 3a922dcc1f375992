"""The arithmetic of each algorithm.

A meter turns a counter's stored state and the time into the room that is left and the next state.
State never holds the ceiling, so a new ceiling keeps the usage so far.
Time only moves a state forward, so a clock set back earns nothing.
"""

from __future__ import annotations

from msgspec import Struct

from caudal.policy.units import MAX_AMOUNT, SECOND_US, Period

# (stamp_us, keep_us, used, other, refused_us); it means nothing from stamp_us + keep_us on.
#            stamp_us          other                               refused_us
#   fixed    the window's end  what the next window owes           the window's first refusal, or 0
#   sliding  the window's end  what the window before used         0
#   bucket   the last charge   the refilled part of a token,       0
#                              in 1/period_us of one
State = tuple[int, int, int, int, int]

PENALTY_GRACE_US = SECOND_US
MAX_USED = 2 * MAX_AMOUNT


class Operation(Struct, frozen=True, kw_only=True):
    """What a store does to one counter."""

    shadow: bool = False  # a lack of room does not refuse the batch
    durable: bool = False  # worth keeping through a reboot

    def take(self, state: State | None, now_us: int, amount: int) -> tuple[int, State | None]:
        """The room before the charge, and the state after it. The charge fits if room >= amount."""
        raise NotImplementedError

    def refuse(self, state: State | None, now_us: int, amount: int) -> State | None:
        """The state after a charge that did not fit."""
        return state


class Meter(Operation, frozen=True, kw_only=True):
    ceiling: int
    period: Period

    def current(self, state: State | None, now_us: int) -> State:
        """The state, brought up to now."""
        raise NotImplementedError

    def earliest_us(self, state: State | None, from_us: int, amount: int) -> int | None:
        """The first instant from `from_us` on at which `amount` fits, if any does."""
        raise NotImplementedError

    def reset_us(self, state: State | None, now_us: int) -> int:
        """When more room is next due."""
        return state[0] if state and now_us < state[0] else self.period.around(now_us)[1]

    def correct(self, state: State, now_us: int, change: int, charged: State) -> State:
        """Add `change` to a charge that left the state as `charged`."""
        raise NotImplementedError


class FixedWindow(Meter, frozen=True, kw_only=True):
    penalize: bool = False

    def current(self, state: State | None, now_us: int) -> State:
        if state and now_us < state[0]:
            return state
        start_us, end_us = self.period.around(now_us)
        return end_us, 0, state[3] if state and state[0] == start_us else 0, 0, 0

    def take(self, state: State | None, now_us: int, amount: int) -> tuple[int, State]:
        if state is None or now_us >= state[0]:  # saves a call on nearly every request
            state = self.current(state, now_us)
        end_us, keep_us, used, owed, refused_us = state
        return self.ceiling - used, (end_us, keep_us, used + amount, owed, refused_us)

    def refuse(self, state: State | None, now_us: int, amount: int) -> State | None:
        if not self.penalize or amount > self.ceiling:
            return state
        end_us, keep_us, used, owed, refused_us = self.current(state, now_us)
        if not refused_us:
            return end_us, keep_us, used, owed, now_us
        if now_us < refused_us + PENALTY_GRACE_US:
            return state
        return end_us, self.period.length_us, used, max(owed, min(owed + amount, self.ceiling)), refused_us

    def earliest_us(self, state: State | None, from_us: int, amount: int) -> int | None:
        if amount > self.ceiling:
            return None
        end_us, _, used, owed, _ = self.current(state, from_us)
        if used + amount <= self.ceiling:
            return from_us
        return end_us if owed + amount <= self.ceiling else self.period.around(end_us)[1]

    def correct(self, state: State, now_us: int, change: int, charged: State) -> State:
        end_us, keep_us, used, owed, refused_us = state
        return (end_us, keep_us, _changed(used, change), owed, refused_us) if end_us == charged[0] else state


class SlidingWindow(Meter, frozen=True, kw_only=True):
    """This window's count, plus the share of the last window's that still overlaps."""

    def current(self, state: State | None, now_us: int) -> State:
        if state and now_us < state[0]:
            return state
        start_us, end_us = self.period.around(now_us)
        return end_us, self.period.length_us, 0, state[2] if state and state[0] == start_us else 0, 0

    def take(self, state: State | None, now_us: int, amount: int) -> tuple[int, State]:
        if state is None or now_us >= state[0]:
            state = self.current(state, now_us)
        end_us, keep_us, used, before, _ = state
        room = self.ceiling - used
        if before:
            length_us = self._length_us(end_us)
            room += -before * min(end_us - now_us, length_us) // length_us
        return room, (end_us, keep_us, used + amount, before, 0)

    def earliest_us(self, state: State | None, from_us: int, amount: int) -> int | None:
        if amount > self.ceiling:
            return None
        while True:
            end_us, _, used, before, _ = state = self.current(state, from_us)
            spare = self.ceiling - used - amount
            if before <= spare:
                return from_us
            if spare > 0:
                return max(from_us, end_us - spare * self._length_us(end_us) // before)
            from_us = end_us

    def correct(self, state: State, now_us: int, change: int, charged: State) -> State:
        end_us, keep_us, used, before, _ = self.current(state, now_us)
        if end_us == charged[0]:
            return end_us, keep_us, _changed(used, change), before, 0
        if end_us - self._length_us(end_us) == charged[0]:
            return end_us, keep_us, used, _changed(before, change), 0
        return state

    def _length_us(self, end_us: int) -> int:
        return end_us - self.period.around(end_us - 1)[0] if self.period.months else self.period.length_us


class TokenBucket(Meter, frozen=True, kw_only=True):
    """Holds `ceiling` tokens, and gets `refill` of them back evenly over each period."""

    refill: int

    def current(self, state: State | None, now_us: int) -> State:
        if not state or now_us >= state[0] + state[1]:
            return now_us, 0, 0, 0, 0
        stamp_us, _, used, part, _ = state
        tokens, part = divmod(max(0, now_us - stamp_us) * self.refill + part, self.period.length_us)
        return self._state(max(stamp_us, now_us), used - tokens, part)

    def take(self, state: State | None, now_us: int, amount: int) -> tuple[int, State]:
        stamp_us, _, used, part, _ = self.current(state, now_us)
        return self.ceiling - used, self._state(stamp_us, used + amount, part)

    def earliest_us(self, state: State | None, from_us: int, amount: int) -> int | None:
        if amount > self.ceiling:
            return None
        stamp_us, _, used, part, _ = self.current(state, from_us)
        missing = used + amount - self.ceiling
        if not state or missing <= 0:
            return from_us
        return min(stamp_us + self._refill_us(missing, part), state[0] + state[1])

    def reset_us(self, state: State | None, now_us: int) -> int:
        stamp_us, keep_us, *_ = self.current(state, now_us)
        return stamp_us + keep_us

    def correct(self, state: State, now_us: int, change: int, charged: State) -> State:
        # Tokens that have come back by themselves must not be given back again.
        outstanding = self.current(charged, now_us)[2]
        stamp_us, _, used, part, _ = self.current(state, now_us)
        return self._state(stamp_us, _changed(used, max(change, -outstanding)), part)

    def _state(self, stamp_us: int, used: int, part: int) -> State:
        if used <= 0:
            return stamp_us, 0, 0, 0, 0
        return stamp_us, self._refill_us(used, part), used, part, 0

    def _refill_us(self, tokens: int, part: int) -> int:
        """How long until `tokens` are back. The cap, some 30 years, keeps stamps exact in Lua."""
        if not self.refill:
            return MAX_AMOUNT
        return min(-((part - tokens * self.period.length_us) // self.refill), MAX_AMOUNT)


class Correction(Operation, frozen=True, kw_only=True):
    """Changes an earlier charge by the step's amount, which may be negative. It always fits."""

    meter: Meter
    charged: State

    def take(self, state: State | None, now_us: int, amount: int) -> tuple[int, State | None]:
        if state is None and amount > 0:
            state = self.meter.current(None, now_us)
        return amount, state and self.meter.correct(state, now_us, amount, self.charged)


class Replacement(Operation, frozen=True, kw_only=True):
    """Sets a counter's state, or with None forgets it, penalties and all. It always fits."""

    state: State | None = None

    def take(self, state: State | None, now_us: int, amount: int) -> tuple[int, State | None]:
        return amount, self.state


def _changed(used: int, change: int) -> int:
    return max(0, min(used + change, MAX_USED))
