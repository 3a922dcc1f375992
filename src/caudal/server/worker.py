"""One process that serves: uvicorn's life cycle around Caudal's listeners."""

from __future__ import annotations

import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import uvicorn

from caudal import metrics
from caudal.asgi import App, RateLimitMiddleware, Receive, Scope, Send
from caudal.errors import CaudalError, StoreUnavailable, needs_extra
from caudal.http.guard import Guard
from caudal.limiter import Limiter
from caudal.limiter.programs import read, run_async
from caudal.server.application import limiters_of_app, load_app, middleware_gate
from caudal.server.connections import Admit, ConnectionGuard, admit_all
from caudal.server.decide import DecisionService
from caudal.server.decide_protocol import DecisionProtocol
from caudal.server.listener import Listener, Ports, tls_context
from caudal.server.policy_file import PolicyFile
from caudal.server.protocol import HttpProtocol
from caudal.server.settings import Settings

_TICKS_BETWEEN_LOOKS = 3  # at the policy file; uvicorn ticks ten times a second


class Worker(uvicorn.Server):
    def __init__(
        self,
        settings: Settings,
        policy_file: PolicyFile,
        ports: Ports,
        on_ready: Callable[[], None],
        on_reload: Callable[[PolicyFile], None] = lambda _: None,
    ) -> None:
        Guard.connections_are_watched = True
        self._settings, self._policy_file, self._ports = settings, policy_file, ports
        self._on_ready, self._on_reload = on_ready, on_reload
        self._tls = tls_context(settings.tls_cert, settings.tls_key) if settings.tls_cert else None
        self._app = load_app(settings.app, policy_file.path) if settings.app else None
        self._close_gateway: Callable[[], Awaitable[None]] | None = None
        self._limiters: list[Limiter] = []
        self._listeners: list[Listener] = []
        config = uvicorn.Config(
            self._run_lifespan,
            interface="asgi3",
            lifespan="auto" if self._app else "off",
            loop="uvloop",
            proxy_headers=False,  # only the policy says whom to believe
            server_header=False,
            access_log=False,
            log_config=None,
            log_level="warning",
            timeout_graceful_shutdown=settings.drain_timeout_s,
        )
        super().__init__(config)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        # After a drain uvicorn raises the signal again, which would turn a clean stop into a death.
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: setattr(self, "should_exit", True))
        signal.signal(signal.SIGHUP, lambda *_: None)  # some send it to reload, and edits are noticed unasked
        try:
            super().run(sockets=[])
        finally:
            for limiter in self._limiters:
                limiter.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        with suppress(SystemExit):
            await super().startup(sockets)  # first, as an app may build its middleware in its lifespan
        if not self.started:
            raise CaudalError(f"--app {self._settings.app}: its startup failed.")
        self._limiters = limiters_of_app(self._policy_file.path) or [Limiter(self._policy_file.policy)]
        limiter = self._limiters[0]
        with suppress(StoreUnavailable):  # an outage will pass, but a wrong password would fail every request
            await run_async(limiter.store, read([]))
        doors = [(self._ports.public, *self._public_side(limiter))]
        if self._ports.admin:
            from caudal.server.admin import AdminApp

            doors.append((self._ports.admin, AdminApp(limiter), admit_all))
            for each in self._limiters:
                metrics.enable(each)
        timeout_s = self._settings.header_timeout_s
        for listening, app, admit in doors:
            kind = DecisionProtocol if isinstance(app, DecisionService) else HttpProtocol
            protocol = partial(kind, self.config, self.server_state, self.lifespan.state, timeout_s, app)
            self._listeners.append(Listener(listening, admit, protocol, self._tls, timeout_s))
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_BETWEEN_LOOKS == 0 and self._policy_file.reload_if_edited(self._limiters):
            self._on_reload(self._policy_file)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in self._listeners:
            listener.close()
        await super().shutdown(sockets)
        if self._close_gateway:
            await self._close_gateway()

    async def _run_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app:
            await self._app(scope, receive, send)

    def _public_side(self, limiter: Limiter) -> tuple[App, Admit]:
        if self._app and (gate := middleware_gate(limiter)):
            # Its own middleware stays in charge: its identity= functions may need the layers around it.
            return self._app, ConnectionGuard(gate).admit
        inner = self._app
        if self._settings.upstream:
            with needs_extra("server"):
                from caudal.server.gateway import Gateway  # aiohttp is slow to load

            inner = gateway = Gateway(self._settings.upstream, self._settings.stall_timeout_s, limiter)
            self._close_gateway = gateway.close
        if inner:
            middleware = RateLimitMiddleware(inner, limiter)
            return middleware, ConnectionGuard(middleware.gate).admit
        return DecisionService(limiter), admit_all
