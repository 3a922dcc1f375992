"""One view of a request, whether ASGI or WSGI brought it."""

from __future__ import annotations

from collections.abc import MutableMapping
from functools import cache
from typing import Any

from caudal.policy.addresses import UNIX


class Request:
    """What an `identity=` function receives. `raw` is the ASGI scope or the WSGI environ."""

    __slots__ = ("encoded_path", "method", "mount", "path", "peer", "peer_is_hearsay", "raw")

    raw: MutableMapping[str, Any]
    method: str
    path: str  # decoded once, with the mount
    encoded_path: str  # as it was sent, if that has percent signs and the server says; else ""
    mount: str
    peer: str  # the other end of the socket
    peer_is_hearsay: bool  # the server took it from a forwarding header, and the real one is lost

    def header(self, name: str) -> str | None:
        """Repeated lines come joined by commas."""
        raise NotImplementedError


class AsgiRequest(Request):
    __slots__ = ("_headers",)

    def __init__(self, scope: MutableMapping[str, Any], receive: object = None) -> None:
        self.raw = scope
        self.method = scope.get("method", "GET")  # a WebSocket opens with a GET
        self.path = scope["path"]
        self.mount = mount = scope.get("root_path", "")
        if mount and not f"{self.path}/".startswith(f"{mount.rstrip('/')}/"):  # some servers leave it out
            self.path = mount + self.path
        sent = scope.get("raw_path")
        self.encoded_path = sent.partition(b"?")[0].decode("latin-1") if sent and _PERCENT in sent else ""

        lines = scope["headers"]
        self._headers = headers = dict(lines)
        if len(headers) < len(lines):
            values: dict[bytes, list[bytes]] = {}
            for name, value in lines:
                values.setdefault(name, []).append(value)
            headers.update({name: b",".join(repeats) for name, repeats in values.items()})

        client = scope.get("client")
        self.peer = client[0] if client else UNIX
        self.peer_is_hearsay = False
        if client and b"x-forwarded-for" in headers:
            self._undo_uvicorns_forwarding(client[1], receive)

    def header(self, name: str) -> str | None:
        value = self._headers.get(_asgi_name(name))
        return None if value is None else value.decode("latin-1")

    def _undo_uvicorns_forwarding(self, port: int, receive: object) -> None:
        """By default uvicorn lets any loopback caller choose its own peer. Only the policy may decide that."""
        forwarded = self.header("x-forwarded-for") or ""
        if self.peer in forwarded and (not port or f":{port}" in forwarded):
            transport = getattr(getattr(receive, "__self__", None), "transport", None)
            if transport is None:
                self.peer_is_hearsay = True
            else:
                peer = transport.get_extra_info("peername")
                self.peer = peer[0] if isinstance(peer, tuple) else UNIX


class WsgiRequest(Request):
    __slots__ = ()

    def __init__(self, environ: MutableMapping[str, Any]) -> None:
        self.raw = environ
        self.method = environ["REQUEST_METHOD"]
        self.mount = environ.get("SCRIPT_NAME", "")
        self.path = self.mount + environ.get("PATH_INFO", "")
        if not self.path.isascii():  # WSGI hands over the bytes as Latin-1
            self.mount, self.path = (t.encode("latin-1").decode(errors="replace") for t in (self.mount, self.path))
        self.encoded_path = ""
        if "%" in (sent := environ.get("RAW_URI") or environ.get("REQUEST_URI") or ""):
            sent = sent.partition("?")[0]
            self.encoded_path = sent if "%" in sent else ""
        self.peer = environ.get("REMOTE_ADDR") or UNIX
        self.peer_is_hearsay = False

    def header(self, name: str) -> str | None:
        return self.raw.get(_wsgi_name(name))


_PERCENT = ord("%")  # `in` is several times faster for an int than for bytes


@cache
def _asgi_name(header: str) -> bytes:
    return header.lower().encode()


@cache
def _wsgi_name(header: str) -> str:
    name = header.upper().replace("-", "_")
    return name if name in ("CONTENT_LENGTH", "CONTENT_TYPE") else f"HTTP_{name}"
