"""The context manager behind `limiter.hold`."""

from __future__ import annotations

from collections.abc import Mapping

from caudal.engine.decision import Decision, Refused
from caudal.engine.planner import Cost
from caudal.engine.steps import Lease
from caudal.engine.subjects import Value
from caudal.errors import CallError
from caudal.limiter.admission import Admission


class Hold:
    """Entering takes the slots or raises `Refused`. Leaving, by any way, gives them back."""

    def __init__(
        self, admission: Admission, names: tuple[str, ...], subject: Mapping[str, Value], cost: Cost
    ) -> None:
        self._admission = admission
        self._call = [(names, subject, cost, True)]
        self._leases: tuple[Lease, ...] = ()

    def __enter__(self) -> Decision:
        return self._held(self._admission.decide(*self._once()))

    async def __aenter__(self) -> Decision:
        return self._held(await self._admission.decide_async(*self._once()))

    def __exit__(self, *_: object) -> None:
        self._admission.keeper.release(self._leases)

    async def __aexit__(self, *_: object) -> None:
        await self._admission.keeper.release_async(self._leases)

    def _once(self) -> tuple[tuple[str, ...], Mapping[str, Value], Cost, bool]:
        if not self._call:
            raise CallError("A hold is for one block. Call limiter.hold(...) again for the next.")
        return self._call.pop()

    def _held(self, decision: Decision) -> Decision:
        if not decision:
            raise Refused(decision)
        self._leases = decision.leases
        return decision
