"""FastAPI: a dependency that charges limits for the caller that your own authentication found.

limits = RateLimits(limiter)
limits.init_app(app)

@app.get("/search", dependencies=[limits.limit("search", client=current_client)])
"""

from __future__ import annotations

from collections.abc import Iterator
from inspect import Parameter, Signature
from typing import Any

from fastapi import Depends, FastAPI, Response, params, routing
from fastapi.dependencies.models import Dependant
from fastapi.requests import HTTPConnection

from caudal.asgi import RateLimitMiddleware
from caudal.engine.decision import Decision, Refused
from caudal.errors import StoreUnavailable
from caudal.http.named import NamedLimits
from caudal.http.openapi import too_many_requests
from caudal.http.routes import Routes
from caudal.http.visit import VISIT, Visit
from caudal.limiter import Limiter


class RateLimits:
    def __init__(self, limiter: Limiter | None = None) -> None:
        self.limiter = limiter or Limiter()

    def init_app(self, app: FastAPI) -> None:
        """Enforce the limits that `match`, send the headers and refusals, and show the 429 in OpenAPI."""
        app.add_middleware(RateLimitMiddleware, limiter=self.limiter)
        # The middleware would answer these too, but only if no other middleware caught them on the way.
        for kind in (Refused, StoreUnavailable):
            app.exception_handlers.setdefault(kind, _answer_error)
        generate = app.openapi
        app.openapi = lambda: self.describe(app, generate())  # type: ignore[method-assign]

    def limit(self, /, *names: str, **arguments: Any) -> Any:
        """A dependency that charges these limits, all or none. Its value is the `Decision`, if one was needed.

        Each dimension, and `cost`, is a value or a dependency. A caller of None is counted by address.
        """
        needs = {key: Depends(argument) if callable(argument) else argument for key, argument in arguments.items()}
        needs = {key: need for key, need in needs.items() if isinstance(need, params.Depends)}
        limits = NamedLimits(
            self.limiter, names, arguments | {key: need.dependency for key, need in needs.items()}
        )

        async def charge(_connection: HTTPConnection, **found: Any) -> Decision | None:
            return await limits.require_async(_connection.scope, found)

        parameters = [Parameter("_connection", Parameter.KEYWORD_ONLY, annotation=HTTPConnection)]
        parameters += [Parameter(key, Parameter.KEYWORD_ONLY, default=need) for key, need in needs.items()]
        vars(charge).update(__signature__=Signature(parameters), caudal_limits=limits)
        return Depends(charge)

    def describe(self, app: FastAPI, schema: dict[str, Any]) -> dict[str, Any]:
        """Add the 429 to each limited operation. Call it yourself only if you replace `app.openapi`."""
        policy, matching = self.limiter.policy, Routes(self.limiter.policy)
        # Older versions of FastAPI keep their routes in one flat list.
        for route in getattr(routing, "iter_route_contexts", iter)(app.routes):
            dependant, path = getattr(route, "dependant", None), getattr(route, "path_format", "")
            for method in getattr(route, "methods", None) or ():
                if dependant and (operation := schema["paths"].get(path, {}).get(method.lower())):
                    applying = {*matching.find(method, path).names, *self._named_by(dependant)}
                    if names := [name for name in sorted(applying) if not policy.limits[name].shadow]:
                        operation["responses"].setdefault("429", too_many_requests(self.limiter, names))
        return schema

    def _named_by(self, dependant: Dependant) -> Iterator[str]:
        if (limits := getattr(dependant.call, "caudal_limits", None)) and limits.limiter is self.limiter:
            yield from limits.names
        for dependency in dependant.dependencies:
            yield from self._named_by(dependency)


async def _answer_error(connection: HTTPConnection, error: Exception) -> Response:
    if connection.scope["type"] != "http":
        raise error  # only the middleware knows whether a WebSocket can still be refused
    visit: Visit = connection.scope[VISIT]
    refusal = visit.gate.answer_for(visit, error)
    assert refusal
    return Response(refusal.body, refusal.status, dict(refusal.headers))
