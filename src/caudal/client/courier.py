"""The life of a call: wait for a turn, send, and send again if it was refused.

Only a refusal is sent again. After a timeout, a lost connection or a 5xx the work may have been done.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from random import uniform
from time import monotonic, time
from typing import Any, Literal, TypeAlias

from .call import Call, Response, describe
from .hints import MAX_BODY_BYTES, Reading, Refusal, number, read_limits, read_refusal
from .oauth import ClientCredentials
from .pacer import Pacer, Pause

FIRST_BACKOFF_S = 0.25
MAX_BACKOFF_S = 30.0
MIN_POLL_S = 0.002
MAX_POLL_S = 0.25
SAFE_METHODS = ("GET", "HEAD", "OPTIONS")

Reason: TypeAlias = Literal["refused", "paced", "queued"]

log = logging.getLogger("caudal.client")


@dataclass(frozen=True, slots=True)
class Wait:
    """A wait that is about to begin."""

    reason: Reason
    seconds: float
    """For "queued", which lasts until other calls end, the least it will take."""
    method: str
    url: str
    """With no query and no userinfo."""
    attempt: int
    """The attempt that follows the wait, from 1."""
    limits: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Courier:
    oauth: ClientCredentials | None = None
    max_attempts: int = 10
    max_wait: float = 600.0
    on_wait: Callable[[Wait], object] | None = None
    pacer: Pacer = field(default_factory=Pacer)

    def __post_init__(self) -> None:
        if not self.max_attempts >= 1:
            raise ValueError(f"max_attempts is {self.max_attempts!r}. It counts the first, so use 1 or more.")
        if not 0 <= self.max_wait < inf:
            raise ValueError(f"max_wait is {self.max_wait!r}. Use a finite number of seconds, 0 or more.")

    async def deliver(self, call: Call[Response], anonymous: bool = False) -> Response:
        """The last response to `call`."""
        oauth, pacer = self.oauth, self.pacer
        if oauth and (anonymous or call.origin != oauth.origin or call.has_authorization()):
            oauth = None
        attempt, patience_s, queued_s = 1, self.max_wait, 0.0
        authorization, reauthorized = None, False
        while True:
            if oauth:  # Asked after every wait, which a token may not outlive.
                authorization = oauth.fresh() or await oauth.renew(call, partial(self.deliver, anonymous=True))
            turn = pacer.admit(call.origin, call.method, call.path, monotonic(), call.resendable, patience_s)
            if isinstance(turn, Pause):
                waited_s = await self._wait_for_turn(call, turn, attempt, queued_s, patience_s)
                queued_s = queued_s + waited_s if turn.contended else 0.0
                patience_s -= waited_s
                continue

            try:
                await call.send(authorization)
                status = call.status
                if status < 400 and pacer.record_usual(turn, call.header, monotonic()):
                    return call.response
                epoch_s = time()
                readings = read_limits(call.header, epoch_s)
                refusal = await _refusal(call, readings, epoch_s) if status >= 400 else None
            except BaseException:
                pacer.abandon(turn)
                raise
            pacer.record(turn, status, readings, refusal, monotonic(), epoch_s)

            if refusal:
                wait_s = _wait_after(refusal, attempt, patience_s)
            elif status == 401 and oauth and authorization and not reauthorized:
                wait_s, reauthorized = 0.0 if oauth.reject(authorization) else None, True
            else:
                return call.response
            if wait_s is None or attempt >= self.max_attempts or not call.rewind():
                return call.response

            await call.discard()
            attempt, patience_s, queued_s = attempt + 1, patience_s - wait_s, 0.0
            if refusal:
                self._tell("refused", wait_s, call, attempt, refusal.limits)
                await call.sleep(wait_s)

    async def _wait_for_turn(
        self, call: Call[Any], pause: Pause, attempt: int, queued_s: float, patience_s: float
    ) -> float:
        seconds = pause.seconds
        if not pause.contended:
            self._tell("paced", seconds, call, attempt, pause.limits)
        else:
            # Looking again serves threads and every event loop alike; looking less often keeps crowds cheap.
            poll_s = min(MAX_POLL_S, MIN_POLL_S + queued_s / 8) * uniform(0.5, 1)
            seconds = min(max(seconds, poll_s), patience_s)
            if not queued_s:
                self._tell("queued", seconds, call, attempt, pause.limits)
        began_at = monotonic()
        await call.sleep(seconds)
        return max(seconds, monotonic() - began_at)

    def _tell(
        self, reason: Reason, seconds: float, call: Call[Any], attempt: int, limits: tuple[str, ...]
    ) -> None:
        url = describe(call.origin, call.path)
        level = logging.DEBUG if reason == "queued" else logging.INFO
        message = "%s %s %s: waiting %.2f s before attempt %d, limits %s"
        log.log(level, message, call.method, url, reason, seconds, attempt, list(limits))
        if self.on_wait:
            self.on_wait(Wait(reason, seconds, call.method, url, attempt, limits))


async def _refusal(call: Call[Any], readings: Sequence[Reading], epoch_s: float) -> Refusal | None:
    if not _is_refusal(call.method, call.status, readings):
        return None
    declared_bytes = number(call.header("content-length"))
    # With no length it could be an endless stream, which only JSON makes worth the risk.
    is_small = (
        "json" in call.header("content-type") if declared_bytes is None else declared_bytes <= MAX_BODY_BYTES
    )
    return read_refusal(call.header, await call.read() if is_small else b"", readings, epoch_s)


def _is_refusal(method: str, status: int, readings: Sequence[Reading]) -> bool:
    if status == 503:  # nginx refuses with this, but so does an application that failed halfway.
        return method in SAFE_METHODS
    if status == 403:  # GitHub's way.
        return any(left == 0 for _, left, _, _ in readings)
    return status == 429


def _wait_after(refusal: Refusal, attempt: int, patience_s: float) -> float | None:
    """The wait with its jitter, which only adds. None if the caller would not wait that long."""
    if refusal.wait_s is None:
        least_s = min(MAX_BACKOFF_S, FIRST_BACKOFF_S * 2.0 ** min(attempt - 1, 32))
        jitter_s = least_s / 2
    else:
        least_s, jitter_s = refusal.wait_s, min(1.0, refusal.wait_s / 10)
    return min(least_s + uniform(0, jitter_s), patience_s) if least_s <= patience_s else None
