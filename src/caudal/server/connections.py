"""The guard's two triggers that only a server can see: connections open, and connections opened lately."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property, partial

from msgspec import Struct

from caudal.asgi import App, Receive, Scope, Send, send_response
from caudal.engine.keys import key_part
from caudal.engine.steps import Batch, Lease, LeaseAction
from caudal.http.gate import Gate
from caudal.http.guard import Trip
from caudal.http.request import AsgiRequest
from caudal.limiter.keeper import LeaseKeeper
from caudal.policy.model import IP

# So many connections over the cap may wait to be told why. Any more are closed unanswered.
MOST_REFUSED = 100
_ADVISED_WAIT_S = 5


class Ticket(Struct, frozen=True):
    """What the guard made of one connection."""

    release: Callable[[], None] = lambda: None  # when it ends; safe to repeat
    refusal: App | None = None  # answers in the application's place


Admit = Callable[[str], Ticket | None]  # from the peer's address


def admit_all(_: str) -> Ticket:
    return Ticket()


class ConnectionGuard:
    def __init__(self, gate: Gate) -> None:
        self._gate, self._limiter = gate, gate.limiter

    @cached_property
    def _keeper(self) -> LeaseKeeper:
        return LeaseKeeper(self._limiter.host_store)

    def admit(self, host: str) -> Ticket | None:
        """Count a new connection, which goes on counting if it is refused. None means close it now."""
        guard, limits, address = self._gate.guard, self._gate.policy.guard, self._gate.callers.peer(host)
        if not guard or not limits or address.trusted or address.exempt:
            return Ticket()
        trip = guard.count(address.counted, ("connection_rate",))
        leases: tuple[Lease, ...] = ()
        if limits.connections:
            key = b"guard:connections" + key_part(IP, address.counted)
            leases = (Lease(key, LeaseAction.ACQUIRE, os.urandom(16), limits.connections + MOST_REFUSED),)
            outcome = self._limiter.host_store.apply(Batch(leases=leases))
            if outcome.rooms[0] <= MOST_REFUSED:
                trip = trip or Trip("connections", _ADVISED_WAIT_S)
            if trip and not outcome.allowed:
                guard.report(trip)
                return None
            self._keeper.keep(leases)
        return Ticket(
            partial(self._keeper.release, leases), partial(self._refuse, address.counted, trip) if trip else None
        )

    async def _refuse(self, address: str, trip: Trip, scope: Scope, receive: Receive, send: Send) -> None:
        if guard := self._gate.guard:
            guard.count(address, ("request_rate", "error_rate"))
            refusal = self._gate.flood_refusal(AsgiRequest(scope, receive), trip)
        else:  # a reload has just removed it
            refusal = self._gate.refusals.unavailable(AsgiRequest(scope, receive))
        await send_response(scope, send, refusal._replace(headers=[*refusal.headers, ("connection", "close")]))
