"""Which headers cross the gateway, and what it says about the caller."""

from __future__ import annotations

import re
from collections.abc import Iterable
from http import HTTPStatus

from aiohttp.http_exceptions import InvalidHeader
from msgspec import Struct

from caudal.asgi import Scope
from caudal.http.callers import Callers
from caudal.policy import Policy
from caudal.policy.addresses import parse_address
from caudal.policy.model import HeaderIdentity
from caudal.server.gateway.upstream import Failure

Lines = list[tuple[bytes, bytes]]

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authenticate proxy-authorization te trailer transfer-encoding "
    b"upgrade http2-settings sec-websocket-key sec-websocket-version sec-websocket-extensions "
    b"sec-websocket-protocol sec-websocket-accept".split()
)
# uvicorn answers Expect and writes Date. `Proxy` would become a CGI program's HTTP_PROXY.
_NOT_TO_UPSTREAM = _HOP_BY_HOP | {b"expect", b"proxy", b"host", b"content-length"}
_NOT_TO_CALLER = _HOP_BY_HOP | {b"date"}
_CLAIMS = {b"forwarded", b"x-real-ip", b"x-client-ip", b"true-client-ip", b"x-original-url", b"x-rewrite-url"}
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class Head(Struct, gc=False):
    """A request as the upstream gets it."""

    method: bytes
    target: bytes
    headers: Lines
    has_body: bool
    chunked: bool


class Forwarding:
    def __init__(self, policy: Policy, default_host: bytes) -> None:
        self._callers = Callers(policy)
        self._default_host = default_host
        identities = [how.header for how in policy.identities.values() if isinstance(how, HeaderIdentity)]
        self._claims = _CLAIMS | {name.encode() for name in (policy.forwarded_header, *identities)}

    def head_of(self, scope: Scope) -> Head:
        sent: Lines = scope["headers"]
        if scope["type"] == "websocket":
            sent = [(name.lower(), value) for name, value in sent if name.lower() != b"content-length"]
        last = dict(sent)
        dropped = _NOT_TO_UPSTREAM | _named_by_connection(sent) if b"connection" in last else _NOT_TO_UPSTREAM
        peer = scope["client"][0] if scope["client"] else ""
        trusted = self._callers.peer(peer).trusted
        headers = [line for line in sent if line[0] not in dropped and (trusted or not self._is_claim(line[0]))]

        host = last.get(b"host", self._default_host)
        scheme = b"https" if scope["scheme"] in ("https", "wss") else b"http"
        address = (str(parse_address(peer)) if ":" in peer else peer).encode()
        ours = [(b"x-forwarded-for", address), (b"x-forwarded-proto", scheme), (b"x-forwarded-host", host)]
        headers = [(b"host", host), *(_continued(headers, ours, address) if trusted else headers + ours)]

        # Framing is ours to state, whatever `Connection` names, so that a body can never pass for a request.
        coding, length = last.get(b"transfer-encoding"), last.get(b"content-length")
        if coding is not None:
            if _values(sent, b"transfer-encoding").lower() != b"chunked":
                raise Failure(HTTPStatus.NOT_IMPLEMENTED, "The only transfer coding understood is chunked.")
            headers.append((b"transfer-encoding", b"chunked"))
        elif length is not None:
            headers.append((b"content-length", length))
        target = b"%b?%b" % (scope["raw_path"], query) if (query := scope["query_string"]) else scope["raw_path"]
        has_body = coding is not None or bool(length and length.strip(b"0"))
        return Head(scope.get("method", "GET").encode(), target, headers, has_body, coding is not None)

    def _is_claim(self, name: bytes) -> bool:
        """Whether only a trusted proxy may send it. CGI and WSGI take "_" for "-"."""
        name = name.replace(b"_", b"-")
        return name in self._claims or name.startswith(b"x-forwarded-")


def for_caller(status: int, received: Iterable[tuple[bytes, bytes]]) -> Lines:
    headers = [(name.lower(), value) for name, value in received]
    last = dict(headers)
    # aiohttp takes both. But uvicorn would hang up on the first, and the second would arrive still encoded.
    if _CONTROL.search(b"".join([value for _, value in headers])):
        raise Failure.of_upstream(InvalidHeader("a control character"))
    if last.get(b"transfer-encoding", b"chunked").lower() not in (b"chunked", b"identity"):
        raise Failure.of_upstream(InvalidHeader("transfer-encoding"))
    dropped = _NOT_TO_CALLER | _named_by_connection(headers) if b"connection" in last else _NOT_TO_CALLER
    if status in (101, 204, 304):  # uvicorn would wait for that many bytes
        dropped |= {b"content-length"}
    return [line for line in headers if line[0] not in dropped]


def _continued(headers: Lines, ours: Lines, address: bytes) -> Lines:
    """A trusted proxy's account of the request, with this hop added to it."""
    chains = {b"x-forwarded-for": address}
    if _values(headers, b"forwarded"):
        chains[b"forwarded"] = b'for="[%b]"' % address if b":" in address else b"for=" + address
    given = {*dict(headers), *chains}
    return [
        *(line for line in headers if line[0] not in chains),
        *((name, b", ".join(filter(None, [_values(headers, name), hop]))) for name, hop in chains.items()),
        *(line for line in ours if line[0] not in given),
    ]


def _named_by_connection(headers: Lines) -> set[bytes]:
    return set(_values(headers, b"connection").lower().replace(b",", b" ").split())


def _values(headers: Lines, wanted: bytes) -> bytes:
    return b", ".join([value for name, value in headers if name == wanted])
