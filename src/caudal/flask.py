"""Flask: an extension and a view decorator.

limits = RateLimits(limiter)
limits.init_app(app)

@app.get("/search")
@limits.limit("search", client=lambda: g.client)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from inspect import iscoroutinefunction
from typing import Any, TypeVar, cast

from flask import Flask, current_app, request, request_started

from caudal.errors import CallError
from caudal.http.named import NamedLimits
from caudal.limiter import Limiter
from caudal.wsgi import RateLimitMiddleware, answer_errors_of

AnyView = Callable[..., Any]
View = TypeVar("View", bound=AnyView)


class RateLimits:
    def __init__(self, limiter: Limiter | None = None) -> None:
        self.limiter = limiter or Limiter()
        self._limits_over: dict[AnyView, dict[NamedLimits, None]] = {}  # innermost first
        request_started.connect(self._insist_on_init_app)

    def init_app(self, app: Flask) -> None:
        """Enforce the limits that `match`, and send the headers and refusals."""
        request_started.disconnect(self._insist_on_init_app)
        app.extensions["caudal"] = self
        app.wsgi_app = RateLimitMiddleware(app.wsgi_app, self.limiter)  # type: ignore[method-assign]
        answer_errors_of(app)  # which other middleware may have hidden from ours
        app.before_request(cache(partial(self._limit_views_routed_early, app)))

    def limit(self, /, *names: str, **arguments: Any) -> Callable[[View], View]:
        """A view decorator that charges these limits, all or none.

        Each dimension, and `cost`, is a value or a function of no arguments. None counts by address.
        """
        limits = NamedLimits(self.limiter, names, arguments)

        def decorate(view: View) -> View:
            for layer in _layers_of(view):
                self._limits_over.setdefault(layer, {})[limits] = None
            return cast(View, _limited(view, limits))

        return decorate

    def _insist_on_init_app(self, app: Flask, **_: object) -> None:
        if app.view_functions.get(request.endpoint or "") in self._limits_over:
            raise CallError(f"{request.endpoint} has limits that cannot be charged. Call init_app(app).")

    def _limit_views_routed_early(self, app: Flask) -> None:
        """Below `@limit`, `@app.route` registers the bare view. Routes are final by the first request."""
        for endpoint, view in list(app.view_functions.items()):
            for limits in self._limits_over.get(view, ()):
                app.view_functions[endpoint] = _limited(app.view_functions[endpoint], limits)


def _limited(view: AnyView, limits: NamedLimits) -> AnyView:
    is_async = iscoroutinefunction(view)

    @wraps(view)
    def limited(*args: Any, **kwargs: Any) -> Any:
        limits.require(request.environ, limits.find())
        return (current_app.ensure_sync(view) if is_async else view)(*args, **kwargs)

    return limited


def _layers_of(view: AnyView | None) -> Iterator[AnyView]:
    while view:
        yield view
        view = getattr(view, "__wrapped__", None)
