"""Every request's way through Caudal, in Django's own chain of middleware."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.http import HttpRequest, HttpResponseBase
from django.urls import get_resolver

from caudal.django.configuration import USER, counts_by_user, get_limiter, require_authentication_first
from caudal.django.messages import answer_error, as_sent, raw_of, response_for, user_of
from caudal.django.streams import leave_after
from caudal.http.gate import Gate
from caudal.http.request import Request
from caudal.http.visit import VISIT, Visit

_REQUEST = "caudal.django_request"  # where the scope or environ keeps the way back to Django's request

_user_of_async = sync_to_async(user_of)


class RateLimitMiddleware:
    """Enforces the limits that `match`, and sends the headers and refusals."""

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        limiter = get_limiter()
        self._get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        self._gate = Gate(limiter, can_await=self._is_async, default_readers={USER: self._read_user})
        if counts_by_user(limiter, [name for name, limit in limiter.policy.limits.items() if limit.match]):
            require_authentication_first()
        _ = get_resolver().url_patterns  # imports the views, so that mistakes in their limits show at start-up

    def __call__(self, request: HttpRequest) -> Any:
        gate, raw = self._gate, raw_of(request)
        if VISIT in raw and gate.has_seen(raw):
            return self._get_response(request)
        raw[_REQUEST] = request
        if self._is_async:
            return self._call_async(request, raw)
        visit, response = gate.check(as_sent(request, raw)), None
        try:
            response = _finished(visit, None if visit.refusal else self._get_response(request))
            if visit.wants_status:
                gate.answered(visit, response.status_code)
            return response
        finally:
            if _part_with(visit, response):
                gate.leave(visit)

    async def _call_async(self, request: HttpRequest, raw: MutableMapping[str, Any]) -> HttpResponseBase:
        gate = self._gate
        visit, response = gate.check(as_sent(request, raw)), None
        if visit.pending:
            await visit.pending
        try:
            response = _finished(visit, None if visit.refusal else await self._get_response(request))
            if visit.wants_status:
                await gate.answered_async(visit, response.status_code)
            return response
        finally:
            if _part_with(visit, response):
                await gate.leave_async(visit)

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponseBase | None:
        return answer_error(request, error)

    def _read_user(self, request: Request) -> Any:
        return (_user_of_async if self._is_async else user_of)(request.raw[_REQUEST])


def _finished(visit: Visit, response: HttpResponseBase | None) -> HttpResponseBase:
    # A catch-all exception handler, as many DRF projects have, makes a 500 of a refusal.
    if visit.refusal and (response is None or response.status_code == 500):
        return response_for(visit.refusal)
    assert response is not None
    if visit.decisions and not visit.refusal:
        for header in visit.gate.headers(visit):
            response.headers._store[header[0]] = header  # ours are safe, and Django's checks are slow
    return response


def _part_with(visit: Visit, response: HttpResponseBase | None) -> bool:
    """Whether there are slots to release now. A stream takes them along."""
    raw = visit.request.raw
    raw.pop(VISIT, None)  # both lead back to the request, and a cycle would wait for the collector
    raw.pop(_REQUEST, None)
    if visit.holds_slots and response is not None and response.streaming:
        leave_after(response, visit)
        return False
    return visit.holds_slots
