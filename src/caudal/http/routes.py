"""Which limits a request falls under.

Servers, proxies and routers disagree on what an oddly spelled path means. So a `match` is tried against
every reading that one of them might take, while an `exclude` holds only for the plain spelling.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from urllib.parse import unquote

from msgspec import Struct

from caudal.engine.caches import remember
from caudal.engine.keys import MAX_PLAIN_BYTES, digest
from caudal.http.readings import is_plain, readings_of, segments_of
from caudal.http.request import Request
from caudal.policy import Policy
from caudal.policy.model import IP, RequestLimit
from caudal.policy.patterns import ANY_SEGMENTS, ONE_SEGMENT, Pattern

_OVERRIDE_HEADERS = ("x-http-method-override", "x-http-method", "x-method-override")
_ROUTES_KEPT = 4096
_LONGEST_KEPT = 256
MAX_PATH_LENGTH = 16_384


class PathTooLong(Exception):
    """Trying every reading of such a path would hold up the worker, and some servers set no limit."""


class Route(Struct, frozen=True, gc=False):
    names: tuple[str, ...]  # in the policy's order
    parameters: dict[str, str]  # the {segments} that those limits count by; requests share it, so never change it


# A route without its parameters, and where each of those is: in which reading, and in which segment.
Match = tuple[Route, dict[str, tuple[int, int]]]


class _Branch:
    """Patterns as a tree of segments, so that a lookup costs the same for 2 limits as for 500."""

    __slots__ = ("branches", "ending_here", "open_ended")

    def __init__(self) -> None:
        self.branches: dict[str, _Branch] = {}
        self.ending_here: list[tuple[RequestLimit, Pattern]] = []
        self.open_ended: list[tuple[RequestLimit, Pattern]] = []

    def add(self, segments: list[str], limit: RequestLimit, pattern: Pattern) -> None:
        branch = self
        for segment in segments:
            if segment == ANY_SEGMENTS:
                return branch.open_ended.append((limit, pattern))
            branch = branch.branches.setdefault(segment, _Branch())
        return branch.ending_here.append((limit, pattern))

    def find(self, segments: list[str]) -> list[tuple[RequestLimit, Pattern]]:
        found, reached = [], [self]
        for segment in segments:
            parents, reached = reached, []
            for parent in parents:
                found += parent.open_ended
                if segment != ONE_SEGMENT and segment in parent.branches:
                    reached.append(parent.branches[segment])
                if ONE_SEGMENT in parent.branches:
                    reached.append(parent.branches[ONE_SEGMENT])
            if not reached:
                break
        for branch in reached:
            found += branch.open_ended + branch.ending_here
        return found


class Routes:
    def __init__(self, policy: Policy, identified: Collection[str] = ()) -> None:
        """`identified` are the dimensions that have readers, beside those in the policy."""
        # A caller chooses the path, so it never stands in for an identity.
        self._never_in_path = {IP, *policy.identities, *identified}
        self._order = {name: index for index, name in enumerate(policy.limits)}
        self._matches, self._excludes = _Branch(), _Branch()
        for limit in policy.limits.values():
            for pattern in limit.match:
                self._matches.add([segment.casefold() for segment in pattern.segments], limit, pattern)
            for pattern in limit.exclude:
                self._excludes.add(list(pattern.segments), limit, pattern)
        patterns = [pattern for limit in policy.limits.values() for pattern in (*limit.match, *limit.exclude)]
        self._methods_matter = any(pattern.methods for pattern in patterns)
        self._named = {"", *(segment.casefold() for pattern in patterns for segment in pattern.segments)}
        self._depth = max((len(pattern.segments) for pattern in patterns), default=0)
        self._match_shapes: Callable[..., Match] = lru_cache(_ROUTES_KEPT)(self._match_plain)
        self._kept: OrderedDict[tuple[str, str, str, str], Route] = OrderedDict()

    def of(self, request: Request) -> Route:
        methods = request.method
        if self._methods_matter and methods == "POST":
            # Some frameworks let a POST pose as another method.
            methods = ",".join(filter(None, [methods, *map(request.header, _OVERRIDE_HEADERS)]))
        spelling = methods, request.path, request.encoded_path, request.mount
        route = self._kept.get(spelling)
        if route is None:
            length = max(len(request.path), len(request.encoded_path))
            if length > MAX_PATH_LENGTH:
                raise PathTooLong(f"A path is at most {MAX_PATH_LENGTH:,} characters.")
            route = self.find(*spelling)
            if len(methods) + length <= _LONGEST_KEPT:
                remember(self._kept, spelling, route, _ROUTES_KEPT)
        return route

    def as_written(self, method: str, path: str) -> Route:
        """For a path that no server has decoded, as in a log."""
        if "%" in path:
            return self.find(method, unquote(path), path)
        return self.find(method, path)

    def find(self, method: str, path: str, encoded_path: str = "", mount: str = "") -> Route:
        """`method` may be several, with commas. A pattern may be written with the mount or without it."""
        paths = [path, path.removeprefix(mount.rstrip("/")) or "/"] if mount else [path]
        if encoded_path or not is_plain(path):
            spellings = [*paths, encoded_path, encoded_path.removeprefix(mount)] if encoded_path else paths
            readings = readings_of(spellings)
            route, places = self._match(_methods(method), readings, set())
        else:
            match = self._match_shapes if len(method) <= _LONGEST_KEPT else self._match_plain
            route, places = match(method, *map(self._shape, paths))
            if not places:
                return route
            readings = _plain_readings(paths)
        return Route(route.names, {name: _short(readings[one][index]) for name, (one, index) in places.items()})

    def _shape(self, path: str) -> str:
        """Without what no pattern names, so that /items/17 and /items/18 are matched only once."""
        segments = path.split("/", self._depth + 1)
        return "/".join([segment if segment.casefold() in self._named else ONE_SEGMENT for segment in segments])

    def _match_plain(self, method: str, *paths: str) -> Match:
        methods = _methods(method)
        return self._match(methods, _plain_readings(paths), self._excluded(methods, paths))

    def _match(self, methods: set[str], readings: list[list[str]], excluded: set[str]) -> Match:
        names, places = set(), dict[str, tuple[int, int]]()
        for reading, segments in enumerate(readings):
            for limit, pattern in self._matches.find(segments):
                if limit.name not in excluded and not (pattern.methods and pattern.methods.isdisjoint(methods)):
                    names.add(limit.name)
                    for name, index in pattern.parameters:
                        if name in limit.per and name not in self._never_in_path:
                            places.setdefault(name, (reading, index))
        return Route(tuple(sorted(names, key=self._order.__getitem__)), {}), places

    def _excluded(self, methods: set[str], paths: Sequence[str]) -> set[str]:
        return {
            limit.name
            for path in paths
            for limit, pattern in self._excludes.find(segments_of(path))
            if not pattern.methods or methods <= pattern.methods
        }


def _plain_readings(paths: Sequence[str]) -> list[list[str]]:
    return [segments_of(path.casefold()) for path in paths]


def _methods(text: str) -> set[str]:
    return set(text.upper().replace(" ", "").split(","))


def _short(value: str) -> str:
    return digest(value) if len(value) > MAX_PLAIN_BYTES else value
