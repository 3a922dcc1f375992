"""The table of routes. A handler's signature says what it takes and returns, to the app and to OpenAPI alike."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar, get_type_hints

from caudal.server.admin.problems import Rejected

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

_PARAMETER = re.compile(r"\{(\w+)\}")


class Route(NamedTuple):
    method: str
    path: str
    pattern: re.Pattern[str]
    handler: Callable[..., Awaitable[Any]]
    takes: Any  # the type of the handler's `call`, read from a GET's query or a POST's body; or None
    returns: Any


class Router:
    def __init__(self) -> None:
        self.routes: list[Route] = []

    def __call__(self, method: str, path: str) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            hints = get_type_hints(handler)
            pattern = re.compile(_PARAMETER.sub(r"(?P<\1>[^/]+)", path))
            self.routes.append(Route(method, path, pattern, handler, hints.get("call"), hints["return"]))
            return handler

        return add

    def find(self, method: str, path: str) -> tuple[Route, dict[str, Any]]:
        """The route, and the parameters in its path."""
        allowed = []
        for route in self.routes:
            if found := route.pattern.fullmatch(path):
                if route.method == method:
                    return route, found.groupdict()
                allowed.append(route.method)
        if allowed:
            raise Rejected(405, f"This path takes {' or '.join(allowed)}.", [("allow", ", ".join(allowed))])
        raise Rejected(404, "There is no such path. openapi.json lists them.")
