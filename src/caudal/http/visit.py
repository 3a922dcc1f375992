"""What Caudal knows of one request."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING

from msgspec import Struct

from caudal.engine.decision import Decision
from caudal.http.callers import Address
from caudal.http.refusals import Response
from caudal.http.request import Request
from caudal.policy.model import JobKind

if TYPE_CHECKING:
    from caudal.http.gate import Gate

VISIT = "caudal.visit"  # where the scope or environ keeps it


class Visit(Struct, eq=False):
    gate: Gate
    request: Request
    address: Address
    waived: bool = False  # no limit applies to it, however it is named
    wants_status: bool = False
    pending: Awaitable[None] | None = None  # the rest of the check, if it has to wait
    decisions: list[Decision] = []
    refusal: Response | None = None
    holds_slots: bool = False
    named: bool = False  # by a credential or by the application, not just by its address

    def note_job(self, started: Decision) -> None:
        """Only the latest is kept, as a handler may start any number."""
        others = [other for other in self.decisions if not isinstance(other.plan.outline.items[-1].rule, JobKind)]
        self.decisions = [*others, started]
