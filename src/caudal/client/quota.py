"""What the client believes about one limit. Time is passed in, as monotonic seconds.

A reset is never assumed to refill anything: penalties, other processes and sliding windows all make
that false. Once a spent limit is due to reset, one call scouts, and its answer says how many may follow.
"""

from math import inf

SCOUT_PATIENCE_S = 1.0
SHORT_WINDOW_S = 10


class Quota:
    """Starts out spent and due, so the first call scouts."""

    __slots__ = ("clock_misled", "in_flight", "left", "likely_at", "name", "read_at", "resets_at", "sent_at")

    def __init__(self, name: str) -> None:
        self.name = name
        self.left = 0
        self.in_flight = 0
        self.resets_at = -inf
        self.likely_at = inf
        self.clock_misled = False
        self.read_at = -inf
        self.sent_at = -inf

    def closed_for(self, now: float, resendable: bool) -> float | None:
        """With no room left: the seconds to wait, 0 if that depends on calls in flight, or None to scout."""
        opens_at = min(self.resets_at, self.likely_at) if resendable else self.resets_at
        if now < opens_at:
            return 0 if self.left else opens_at - now
        # Slow scouts must not hold everyone up: the longer they take, the faster others join them.
        return 0 if self.in_flight and now - self.sent_at < SCOUT_PATIENCE_S / self.in_flight else None

    def read(self, left: int, reset_s: float | None, sent_at: float, now: float) -> None:
        if left >= self.left and sent_at < self.read_at:
            return  # Answers arrive out of order, and a later one has overtaken this.
        if reset_s is None:
            self.resets_at = inf
        elif left > self.left or now >= self.resets_at or sent_at + reset_s - 1 >= self.resets_at:
            self.resets_at = now + reset_s
        elif now + reset_s < self.resets_at:
            self.resets_at = now + reset_s  # Resets are rounded up, so a window's earliest is its best.
        self.left, self.read_at, self.likely_at = left, now, inf

    def expect_aligned_reset(self, earliest_at: float, window_s: int, epoch_offset_s: float) -> None:
        """Win back the rounding, which is much of a short window, by guessing that it follows the clock.

        A wrong guess costs one refusal, and is the last.
        """
        if window_s <= SHORT_WINDOW_S and not self.clock_misled:
            self.likely_at = earliest_at + -(earliest_at + epoch_offset_s) % window_s

    def note_refusal(self, sent_at: float) -> None:
        self.clock_misled |= self.likely_at <= sent_at

    def close(self, wait_s: float, now: float) -> None:
        self.left, self.read_at, self.resets_at, self.likely_at = 0, now, now + wait_s, inf
