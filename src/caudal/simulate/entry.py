"""One logged request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from msgspec import Struct


class Unreadable(Exception):
    """A line describes no request. The reason never quotes the line."""


class Entry(Struct, gc=False):
    """`Callers` reads it as it would a live `Request`, which is slower to make."""

    at_us: int
    peer: str
    forwarded: str | None  # the policy's forwarding header
    method: str
    path: str  # as it was sent, but for the query: no limit looks at that, and it may hold a secret
    status: float  # 0 if the log does not say
    subject: Mapping[str, str]  # the dimensions that the line names
    log: str = ""
    line: int = 0

    peer_is_hearsay: ClassVar[bool] = False

    def header(self, _forwarded_header: str) -> str | None:
        return self.forwarded
