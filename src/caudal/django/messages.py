"""Between Django's requests and responses, and Caudal's."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from django.http import HttpRequest, HttpResponse

from caudal.http.refusals import Response
from caudal.http.request import AsgiRequest, Request, WsgiRequest
from caudal.http.visit import VISIT


def raw_of(request: HttpRequest) -> MutableMapping[str, Any]:
    """The ASGI scope or the WSGI environ."""
    raw: MutableMapping[str, Any] = getattr(request, "scope", None) or request.META
    return raw


def user_of(request: HttpRequest) -> str | None:
    user = getattr(request, "user", None)
    if user is None or not user.is_authenticated:
        return None
    return str(user.pk)


def as_sent(request: HttpRequest, raw: MutableMapping[str, Any]) -> Request:
    if raw is not request.META:
        return AsgiRequest(raw)
    if request.path.isascii():
        return WsgiRequest(raw)
    # Django has decoded the path in place, where WSGI keeps its bytes as Latin-1.
    encoded = {key: raw[key].encode().decode("latin-1") for key in ("SCRIPT_NAME", "PATH_INFO")}
    sent = WsgiRequest({**raw, **encoded})
    sent.raw = raw
    return sent


def response_for(refusal: Response) -> HttpResponse:
    return HttpResponse(refusal.body, status=refusal.status, headers=dict(refusal.headers))


def answer_error(request: HttpRequest, error: Exception) -> HttpResponse | None:
    """The policy's response for an exception from a view, if it is one of ours."""
    visit = raw_of(request).get(VISIT)
    refusal = visit and visit.gate.answer_for(visit, error)
    return response_for(refusal) if refusal else None
