"""Counts over time, in steps that widen as the log goes on, so that there are never many."""

from __future__ import annotations

from itertools import chain, count, pairwise

from caudal.policy.units import SECOND_US

MOST_STEPS = 200

# Each divides the next, so that steps merge exactly.
_STEPS_S = (1, 5, 10, 30, 60, 300, 600, 1800, 3600, 10_800, 21_600, 43_200)


class Timeline:
    """It takes readings of running totals, so that counting a request costs nothing extra."""

    def __init__(self) -> None:
        self._wider_steps_s = chain(_STEPS_S, (86_400 << doublings for doublings in count()))
        self.step_s = next(self._wider_steps_s)
        self._readings: dict[int, list[int]] = {}  # the totals when each step began, by its start

    @property
    def start_s(self) -> int:
        return next(iter(self._readings))

    def begin_step(self, now_us: int, totals: list[int]) -> int:
        """Returns when the step ends."""
        now_s = now_us // SECOND_US
        while self._readings and now_s - self.start_s >= MOST_STEPS * self.step_s:
            self.step_s = next(self._wider_steps_s)
            narrower, self._readings = self._readings, {}
            for at_s, reading in narrower.items():
                self._note(at_s, reading)
        return (self._note(now_s, totals) + self.step_s) * SECOND_US

    def series(self, final_totals: list[int]) -> list[list[int]]:
        """For each total, how much it grew in each step."""
        readings = [final_totals]
        for at_s in range(max(self._readings), self.start_s - 1, -self.step_s):
            readings.append(self._readings.get(at_s, readings[-1]))
        return [
            [after - before for before, after in pairwise(total)] for total in zip(*readings[::-1], strict=True)
        ]

    def _note(self, at_s: int, totals: list[int]) -> int:
        start_s = at_s - at_s % self.step_s
        self._readings.setdefault(start_s, totals)
        return start_s
