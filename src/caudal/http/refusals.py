"""The answers that Caudal gives in the application's place."""

from __future__ import annotations

import socket
from collections.abc import Callable
from functools import lru_cache, partial
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote

from msgspec import Struct, json

from caudal.engine.decision import Decision
from caudal.http import headers as limit_header
from caudal.http.headers import Headers
from caudal.http.request import Request
from caudal.policy import Policy
from caudal.policy.model import BAN, RefusalStyle

_JSON = "application/json"
_PROBLEM = "application/problem+json"
_READABLE_BY_PAGES = ", ".join(["retry-after", *limit_header.NAMES])
_LONGEST_INSTANCE = 2048

_quoted = lru_cache(256)(partial(quote, safe="/:@!$&'()*+,;=", errors="replace"))  # a flood repeats its paths


class Response(NamedTuple):
    status: int
    headers: Headers
    body: bytes


class Refusal(Struct, frozen=True):
    """What a `renderer=` receives. It returns the content type and the body; Caudal adds the rest."""

    request: Request
    decision: Decision
    refused_by: tuple[str, ...]
    retry_after: int | None


Renderer = Callable[[Refusal], tuple[str, bytes]]


class Refusals:
    def __init__(self, policy: Policy, renderer: Renderer | None) -> None:
        self._policy = policy
        self._render = renderer or self._in_the_policys_format
        self._own_styles = {
            name: rule.refusal for name, rule in policy.rules.items() if rule.refusal != policy.refusal
        }
        self._hostname = socket.gethostname()

    def over_limit(self, request: Request, decision: Decision, headers: Headers) -> Response:
        if decision.outcome.unavailable:
            return self.unavailable(request)
        refusal = Refusal(request, decision, decision.refused_by, decision.retry_after)
        return self._response(request, 429, refusal.retry_after, *self._render(refusal), headers)

    def flood(self, request: Request, message: str, retry_after: int | None) -> Response:
        body = {"error": "429 Too Many Requests", "hostname": self._hostname, "message": message}
        return self._response(request, 429, retry_after, _JSON, json.encode(body), [])

    def unavailable(self, request: Request) -> Response:
        body = _problem("about:blank", "Service unavailable", 503, "Limits cannot be checked just now.", request)
        return self._response(request, 503, 1, _PROBLEM, json.encode(body), [])

    def problem(self, request: Request, status: HTTPStatus, detail: str) -> Response:
        body = _problem("about:blank", status.phrase, status.value, detail, request)
        return self._response(request, status.value, None, _PROBLEM, json.encode(body), [])

    def _in_the_policys_format(self, refusal: Refusal) -> tuple[str, bytes]:
        names, wait = refusal.refused_by, refusal.retry_after
        style = self._style(names)
        if style.format == "retry-in":
            info = {} if wait is None else {"retryIn": wait}
            return _JSON, json.encode(
                {"error": "RATE_LIMIT_REACHED", "message": "Request limit reached", "info": info}
            )
        reason = "This caller is banned." if names == (BAN,) else f"Limit reached: {', '.join(names)}."
        advice = "Waiting will not help." if wait is None else f"Retry in {wait} second{'s' * (wait != 1)}."
        problem = _problem(style.type, "Too many requests", 429, f"{reason} {advice}", refusal.request)
        return _PROBLEM, json.encode({**problem, "violated-policies": names})

    def _style(self, names: tuple[str, ...]) -> RefusalStyle:
        """Of the limits that refused, the first with a style of its own."""
        for name in names:
            if name in self._own_styles:
                return self._own_styles[name]
        return self._policy.refusal

    def _response(
        self, request: Request, status: int, retry_after: int | None, content_type: str, body: bytes, more: Headers
    ) -> Response:
        headers = [
            ("content-type", content_type),
            ("content-length", str(len(body))),
            ("cache-control", "no-store"),
        ]
        if retry_after is not None:
            headers.append(("retry-after", str(retry_after)))
        if self._policy.cors_origins:
            headers += self._cors(request)
        return Response(status, headers + more, b"" if request.method == "HEAD" else body)

    def _cors(self, request: Request) -> Headers:
        origin, allowed = (request.header("origin") or "").lower(), self._policy.cors_origins
        if origin != "*" and origin in allowed:
            grant = [("access-control-allow-origin", origin), ("access-control-allow-credentials", "true")]
        elif "*" in allowed:
            grant = [("access-control-allow-origin", "*")]
        else:
            return [("vary", "origin")]
        return [("vary", "origin"), *grant, ("access-control-expose-headers", _READABLE_BY_PAGES)]


def _problem(kind: str, title: str, status: int, detail: str, request: Request) -> dict[str, object]:
    path = _quoted(request.path[:_LONGEST_INSTANCE])
    return {"type": kind, "title": title, "status": status, "detail": detail, "instance": path}
