"""The decision service: a proxy describes a request, and is told to let it in or what to answer instead.

The description is `X-Forwarded-Method`, `X-Forwarded-Uri`, the policy's `forwarded_header` and the caller's
own headers. Our path chooses the form of the answer, because a caller has no say in it.
"""

from __future__ import annotations

from collections.abc import Iterator
from urllib.parse import unquote

from caudal.asgi import Receive, Scope, Send, send_response
from caudal.errors import PolicyError
from caudal.http.gate import Gate
from caudal.http.headers import Headers
from caudal.http.refusals import Response
from caudal.http.request import AsgiRequest
from caudal.http.visit import VISIT, Visit
from caudal.limiter import Limiter
from caudal.policy import Policy
from caudal.policy.model import ConcurrencyLimit

NGINX_PATH = "/nginx"

_CONTROLS_TO_SPACES = dict.fromkeys([*range(32), 127], " ")


class DecisionService:
    """An ASGI app for nginx `auth_request`, Caddy `forward_auth` and Traefik ForwardAuth."""

    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter
        self.follow_policy()
        self.gate = Gate(limiter)
        limiter.followers.add(self)

    def follow_policy(self) -> None:
        _reject_what_cannot_be_enforced(self._limiter.policy)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            await self.reply(self.ask(scope, receive), scope, receive, send)

    def ask(self, scope: Scope, receive: object) -> Visit | Response:
        """The described request's visit, or a complaint about the question."""
        gate, request = self.gate, AsgiRequest(_as_described(scope), receive)
        if not gate.callers.is_through_proxy(request):
            return _complaint(403, "Only an address in trusted_proxies may ask for a decision.")
        forwarded = gate.policy.forwarded_header
        if not (request.method and request.path and request.header(forwarded)):
            return _complaint(400, f"The proxy must send x-forwarded-method, x-forwarded-uri and {forwarded}.")
        visit = gate.check(request)
        del request.raw[VISIT]  # the visit holds the scope, and a cycle would wait for the collector
        return visit

    async def reply(self, asked: Visit | Response, scope: Scope, _: Receive, send: Send) -> None:
        response = await self._verdict(asked, scope["path"]) if isinstance(asked, Visit) else asked
        await send_response(scope, send, response)

    async def _verdict(self, visit: Visit, our_path: str) -> Response:
        if visit.pending:
            await visit.pending
        if not (refusal := visit.refusal):
            return _response(200, self.gate.headers(visit))
        # A HEAD's refusal states the length of a body that it lacks, and the proxy asked us with a GET.
        headers = [header for header in refusal.headers if header[0] != "content-length"]
        answer = _packed_for_nginx if our_path == NGINX_PATH else _response
        return answer(refusal.status, headers, refusal.body)


def _as_described(scope: Scope) -> Scope:
    """The scope that the application itself would get."""
    headers = dict(scope["headers"])
    path, _, query = headers.get(b"x-forwarded-uri", b"").partition(b"?")
    return {
        **scope,
        "method": headers.get(b"x-forwarded-method", b"").decode("latin-1"),
        "path": unquote(path.decode("utf-8", "replace")),
        "raw_path": path,
        "query_string": query,
        "root_path": "",
    }


def _response(status: int, headers: Headers, body: bytes = b"") -> Response:
    return Response(status, [("content-length", str(len(body))), *headers], body)


def _packed_for_nginx(status: int, headers: Headers, body: bytes) -> Response:
    """`auth_request` drops the body and turns a 429 into a 500, so both travel in the headers of a 403."""
    one_line = body.decode(errors="replace").translate(_CONTROLS_TO_SPACES).strip()
    return _response(403, [*headers, ("caudal-status", str(status)), ("caudal-body", one_line)])


def _complaint(status: int, message: str) -> Response:
    return _response(status, [("content-type", "text/plain")], f"{message}\n".encode())


def _reject_what_cannot_be_enforced(policy: Policy) -> None:
    for key in _keys_that_need_more_than_a_request(policy):
        raise PolicyError(
            f"{policy.source}: {key}: cannot be enforced by the decision service, which sees no connections and "
            "never hears how a request ends. Use `caudal serve --upstream`, or remove it."
        )
    if not policy.trusted_proxies:
        raise PolicyError(
            f"{policy.source}: trusted_proxies: is empty, so no proxy may ask for a decision. "
            'List your proxy\'s address, as in trusted_proxies = ["127.0.0.1"].'
        )


def _keys_that_need_more_than_a_request(policy: Policy) -> Iterator[str]:
    for limit in policy.limits.values():
        if not limit.match:  # the application charges it by name
            continue
        if isinstance(limit, ConcurrencyLimit):
            yield f"limits.{limit.name}.concurrent"
        elif limit.count_statuses:
            yield f"limits.{limit.name}.count_statuses"
    for key in ("connections", "connection_rate", "error_rate"):
        if getattr(policy.guard, key, None):
            yield f"guard.{key}"
