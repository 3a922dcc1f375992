"""Admitted and refused over the last hour, for each limit."""

from __future__ import annotations

from msgspec import Struct

from caudal.limiter import Limiter
from caudal.metrics.ledger import HISTORY_S, STEP_S
from caudal.metrics.recorder import Recorder


class Traffic(Struct, frozen=True):
    """Decisions in each step. For a shadow limit, `refused` is what it would have refused."""

    admitted: list[int]
    refused: list[int]


class History(Struct, frozen=True):
    """This host's decisions. The last step is still under way."""

    start: int  # epoch seconds
    step: int  # seconds
    limits: dict[str, Traffic]
    degraded: bool  # whether decisions were lately made without the store


def history(limiter: Limiter) -> History:
    recorder = Recorder.of(limiter)
    recorder.publish()
    steps = HISTORY_S // STEP_S
    start_s = (int(limiter.clock()) // STEP_S - steps + 1) * STEP_S
    limits = {name: Traffic([0] * steps, [0] * steps) for name in limiter.policy.rules}
    for step_s, outcome, limit, count in recorder.ledger.steps():
        index = (step_s - start_s) // STEP_S
        if limit in limits and 0 <= index < steps:
            (limits[limit].admitted if outcome.endswith("allowed") else limits[limit].refused)[index] += count
    return History(start_s, STEP_S, limits, recorder.ledger.lately_degraded())
