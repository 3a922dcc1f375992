"""A request that is only described, in the shape that routing and addressing take."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote

from caudal.http.request import Request


class Unreadable(Exception):
    """A line describes no request. The reason never quotes the line."""


class Entry(Request):
    """Its query is dropped at once: no limit looks at it, and it may hold a secret."""

    __slots__ = ("at_us", "forwarded", "line", "log", "status", "subject")

    mount = ""
    peer_is_hearsay = False

    at_us: int
    status: int  # 0 if the log does not say
    forwarded: str | None  # the policy's forwarding header
    subject: dict[str, Any]  # the dimensions that the line names
    log: str
    line: int

    def __init__(self, method: str, target: str) -> None:
        self.method = method
        self.path = path = target.partition("?")[0]
        self.encoded_path = ""
        if "%" in path:
            self.path, self.encoded_path = unquote(path), path

    def header(self, name: str) -> str | None:
        """A log keeps no other header that bears on a decision."""
        return None if "method" in name else self.forwarded
