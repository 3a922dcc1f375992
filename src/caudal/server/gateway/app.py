"""Chooses the relay for a request, and answers for an upstream that cannot."""

from __future__ import annotations

import asyncio
import logging
import time

from caudal.asgi import Receive, Scope, Send, send_response
from caudal.http.refusals import Refusals
from caudal.http.request import AsgiRequest
from caudal.limiter import Limiter
from caudal.server.gateway.exchange import Exchange
from caudal.server.gateway.headers import Forwarding
from caudal.server.gateway.upstream import Failure, Upstream
from caudal.server.gateway.websocket import relay_websocket

logger = logging.getLogger("caudal")

_LOG_EVERY_S = 1.0


class Gateway:
    def __init__(self, url: str, timeout_s: float, limiter: Limiter) -> None:
        self._upstream = Upstream(url, timeout_s)
        self._limiter = limiter
        self._quiet_until = 0.0
        self.follow_policy()
        limiter.followers.add(self)

    def follow_policy(self) -> None:
        self._forwarding = Forwarding(self._limiter.policy, self._upstream.authority)
        self._refusals = Refusals(self._limiter.policy, None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Under load, requests then go through each stage together, which measures much faster than taking
        # each through all of them.
        await asyncio.sleep(0)
        try:
            head = self._forwarding.head_of(scope)
            if scope["type"] == "http":
                await Exchange(self._upstream, receive, send).relay(head)
            else:
                await relay_websocket(self._upstream, head, scope["subprotocols"], receive, send)
        except Failure as failure:
            if failure.__cause__ and time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _LOG_EVERY_S
                logger.warning("%s %s", failure.detail, _safe_to_log(failure.__cause__))
            if not failure.too_late:
                problem = self._refusals.problem(AsgiRequest(scope), failure.status, failure.detail)
                await send_response(scope, send, problem)

    async def close(self) -> None:
        await self._upstream.close()


def _safe_to_log(error: BaseException) -> str:
    """Other messages can quote what was sent, and so a secret."""
    return (
        f"{type(error).__name__}: {error.strerror}"
        if isinstance(error, OSError) and error.strerror
        else type(error).__name__
    )
