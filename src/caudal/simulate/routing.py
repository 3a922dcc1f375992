"""Routes for paths that seldom repeat. /items/17 and /items/18 go the same way, so only one is looked up."""

from __future__ import annotations

import re
from functools import lru_cache
from urllib.parse import unquote

from caudal.http.routes import Route, Routes
from caudal.policy import Policy


class RoutesByShape:
    def __init__(self, policy: Policy) -> None:
        self._find = lru_cache(maxsize=4096)(Routes(policy).find)
        patterns = [pattern for limit in policy.limits.values() for pattern in (*limit.match, *limit.exclude)]
        segments = {segment.casefold() for pattern in patterns for segment in pattern.segments}
        named = "|".join(re.escape(segment) for segment in segments if re.search(r"\d", segment))
        # A plain segment with a digit, unless a pattern names it, like "v1".
        an_id = re.compile(rf"/(?=[a-z_-]*+\d)(?!(?:{named})(?![^/]))[\w-]++(?![^/])", re.ASCII | re.IGNORECASE)
        self._without_ids = an_id.sub
        self.of = lru_cache(maxsize=1024)(self._route_of)

    def _route_of(self, method: str, path: str) -> Route:
        """`path` is as it was sent or logged, without its query."""
        if "%" in path or "\\" in path:
            encoded = path.replace("\\x", "%")  # nginx and Apache log an odd byte as \xE9
            return self._find(method, unquote(encoded), encoded)
        route = self._find(method, self._without_ids("/*", path))
        return self._find(method, path) if route.parameters else route
