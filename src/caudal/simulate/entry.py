"""One logged request, with its caller and its route as the live limiter would find them."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct

from caudal.http.callers import Address
from caudal.http.routes import Route


class Unreadable(Exception):
    """A line describes no request. The reason never quotes the line."""


class Entry(Struct, gc=False):
    at_us: int
    address: Address
    subject: Mapping[str, str]  # the dimensions that the line names
    route: Route
    is_options: bool
    status: int  # 0 if the log does not say
    log: str = ""
    line: int = 0
