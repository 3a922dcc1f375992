"""Routes for paths that seldom repeat. /items/17 and /items/18 go the same way, so only one is looked up.

A path's shape has, for each segment that a pattern could reach, the segment itself if it matters, and else "".
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import lru_cache
from itertools import zip_longest
from urllib.parse import unquote

from caudal.http.routes import Route, Routes
from caudal.policy import Policy
from caudal.policy.model import IP
from caudal.policy.patterns import ANY_SEGMENTS, ONE_SEGMENT, Pattern

# Only a path that every server reads alike has a shape: no escapes, empty segments or dot segments.
_PLAIN = r"[-A-Za-z0-9_.~:@,=+]"
_SLASH = r"/(?=[^./])"
_is_plain = re.compile(f"{_PLAIN}+").fullmatch


class RoutesByShape:
    def __init__(self, policy: Policy) -> None:
        self._routes, self._never_in_path = Routes(policy), {IP, *policy.identities}
        patterns = [pattern for limit in policy.limits.values() for pattern in (*limit.match, *limit.exclude)]
        self._by_names = _shapes(patterns, ())
        self._by_parameters = _shapes(patterns, {at for pattern in patterns for _, at in pattern.parameters})
        self._route_of_shape = lru_cache(maxsize=16_384)(self._find_shape)

    def of(self, method: str, path: str) -> Route:
        """`path` is as it was sent or logged, without its query."""
        if not (shape := self._by_names.fullmatch(path)):
            encoded = path.replace("\\x", "%")  # nginx and Apache log an odd byte as \xE9
            return self._find(method, unquote(encoded), encoded if "%" in encoded else "")
        route = self._route_of_shape(method, shape.groups())
        if route.parameters and (shape := self._by_parameters.fullmatch(path)):
            return self._route_of_shape(method, shape.groups())
        return route

    def _find_shape(self, method: str, shape: tuple[str | None, ...]) -> Route:
        return self._find(method, "/" + "/".join(part or ONE_SEGMENT for part in shape if part is not None))

    def _find(self, method: str, path: str, encoded_path: str = "") -> Route:
        """A caller chooses the path, so it never stands in for an identity."""
        route = self._routes.find(method, path, encoded_path)
        return Route(route.names, {k: v for k, v in route.parameters.items() if k not in self._never_in_path})


def _shapes(patterns: list[Pattern], kept_whole: Collection[int]) -> re.Pattern[str]:
    """Its groups are a path's shape. The last tells whether the path is longer than any pattern."""
    fixed = [[segment for segment in pattern.segments if segment != ANY_SEGMENTS] for pattern in patterns]
    steps = []
    for at, segments in enumerate([*zip_longest(*fixed, fillvalue=""), ()]):
        names = [re.escape(name) for name in set(map(str.casefold, segments)) if _is_plain(name)]
        kept = f"{_PLAIN}++" if at in kept_whole else f"(?i:{'|'.join(names)})(?![^/])|"
        steps.append(f"(?:{_SLASH}({kept}){_PLAIN}*+|)")  # "|" is quicker than "?"
    return re.compile(rf"(?>{''.join(steps)})(?:{_SLASH}{_PLAIN}++)*+/?", re.ASCII)
