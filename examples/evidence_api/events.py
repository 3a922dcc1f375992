"""Each client's audit trail. It is computed, in place of a database."""

from datetime import UTC, datetime, timedelta
from hashlib import sha256

from pydantic import BaseModel

EVENT_COUNT = 10_000

_ACTIONS = ("document sent", "document opened", "identity checked", "document signed")
_FIRST_AT = datetime(2026, 1, 1, tzinfo=UTC)


class Event(BaseModel):
    id: int
    at: datetime
    action: str
    digest: str


def events_of(client: str, first: int, count: int) -> list[Event]:
    return [
        Event(
            id=number,
            at=_FIRST_AT + timedelta(minutes=number),
            action=_ACTIONS[number % len(_ACTIONS)],
            digest=sha256(f"{client}/{number}".encode()).hexdigest(),
        )
        for number in range(first, min(first + count, EVENT_COUNT))
    ]
