"""Middleware for any WSGI app: `app = RateLimitMiddleware(app, limiter=limiter)`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from msgspec import Struct

from caudal.engine.decision import Refused
from caudal.errors import StoreUnavailable
from caudal.http.gate import Gate
from caudal.http.headers import Headers
from caudal.http.refusals import Response
from caudal.http.request import WsgiRequest
from caudal.http.visit import VISIT, Visit
from caudal.limiter import Limiter

_STATUS_LINES = {status.value: f"{status.value} {status.phrase}" for status in HTTPStatus}


class RateLimitMiddleware:
    def __init__(self, app: WSGIApplication, limiter: Limiter | None = None) -> None:
        self.app = app
        self.gate = Gate(limiter or Limiter(), can_await=False)
        answer_errors_of(getattr(app, "__self__", app))

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        gate = self.gate
        if VISIT in environ and gate.has_seen(environ):
            return self.app(environ, start_response)
        visit = gate.check(WsgiRequest(environ))
        exchange = _Exchange(visit, start_response)
        try:
            body = _respond(visit.refusal, exchange.start) if visit.refusal else self.app(environ, exchange.start)
        except BaseException as error:
            exchange.close()
            return exchange.answer(error)
        if exchange.started and not visit.holds_slots:
            environ.pop(VISIT, None)  # the visit holds the environ, and a cycle would wait for the collector
            return body
        exchange.body = body
        return exchange


class _Exchange(Struct):
    """Stands in for `start_response` and, while there is more to do, for the body."""

    _visit: Visit
    _start_response: StartResponse
    started: bool = False
    body: Iterable[bytes] = ()

    def start(self, status: str, headers: Headers, exc_info: Any = None) -> Any:
        visit = self._visit
        self.started = True
        if visit.wants_status:
            visit.gate.answered(visit, int(status[:3]))
        if visit.decisions and not visit.refusal:
            headers = headers + visit.gate.headers(visit)
        return (
            self._start_response(status, headers, exc_info) if exc_info else self._start_response(status, headers)
        )

    def answer(self, error: BaseException) -> list[bytes]:
        """Our response, if the exception is ours. The server raises it again if the body has begun."""
        refusal = self._visit.gate.answer_for(self._visit, error)
        if not refusal:
            raise error
        return _respond(refusal, self.start, sys.exc_info() if self.started else None)

    def __iter__(self) -> Iterator[bytes]:
        if isinstance(self.body, list):  # the work is done, and the caller's next request may be quick
            self._visit.gate.leave(self._visit)
        try:
            for chunk in self.body:  # noqa: UP028, as `yield from` would close the body a second time
                yield chunk
        except Exception as error:
            yield from self.answer(error)
        self._visit.gate.leave(self._visit)

    def close(self) -> None:
        try:
            if close := getattr(self.body, "close", None):
                close()
        finally:
            self._visit.gate.leave(self._visit)


def answer_errors_of(app: Any) -> None:
    """Flask and Django turn every exception into a 500 before it can reach us."""
    if hasattr(app, "register_error_handler"):
        for kind in (Refused, StoreUnavailable):
            app.register_error_handler(kind, lambda error: partial(_answer_error, error))
    elif hasattr(app, "_exception_middleware"):
        from caudal.django.messages import answer_error

        app._exception_middleware.append(answer_error)


def _answer_error(error: Exception, environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    visit: Visit = environ[VISIT]
    refusal = visit.gate.answer_for(visit, error)
    assert refusal
    return _respond(refusal, start_response)


def _respond(response: Response, start_response: StartResponse, exc_info: Any = None) -> list[bytes]:
    start_response(_STATUS_LINES[response.status], response.headers, exc_info)
    return [response.body]
