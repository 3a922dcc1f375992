"""The evidence API. Its limits are all in caudal.toml; the last line puts them in force."""

import os
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Query, Response
from pydantic import BaseModel, Field

from caudal import Limiter
from caudal.asgi import RateLimitMiddleware

from . import oauth
from .events import EVENT_COUNT, Event, events_of
from .oauth import Client
from .report import FULL_REPORT_EVENTS, signed_report

api = FastAPI(title="Evidence API")
api.include_router(oauth.router)


class Page(BaseModel):
    items: list[Event]
    total: int


@api.get("/api/v1/events")
def list_events(
    client: Client,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=500)] = 100,
) -> Page:
    return Page(items=events_of(client, offset, limit), total=EVENT_COUNT)


@api.get("/api/v1/evidence/{first_event}", response_class=Response)
def get_evidence(
    client: Client,
    first_event: Annotated[int, Field(ge=0, lt=EVENT_COUNT)],
    size: Annotated[int, Query(ge=1, le=FULL_REPORT_EVENTS)] = FULL_REPORT_EVENTS,
) -> Response:
    """A signed PDF of `size` events."""
    return Response(signed_report(client, events_of(client, first_event, size)), media_type="application/pdf")


@api.get("/health")
async def health() -> dict[str, int]:
    return {"worker": os.getpid()}


policy = os.environ.get("CAUDAL_POLICY") or Path(__file__).with_name("caudal.toml")
app = RateLimitMiddleware(api, limiter=Limiter(policy))
