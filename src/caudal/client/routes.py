"""Groups an origin's paths into routes, since headers name the limits of a call but not what they match.

`/evidence/7` and `/evidence/8` are one route. So are `/users/ana` and `/users/bo`, once enough names
have been seen there to show that the segment is a variable.
"""

import re
from math import inf

from .hints import UNNAMED
from .quota import Quota

MAX_ENTRIES = 2048
MAX_LITERAL_SIBLINGS = 8
MIN_GAP_S = 0.01
MAX_GAP_S = 5.0

_ID_SEGMENT = re.compile(r"/(?!v[0-9])[^/0-9]*+[0-9][^/]*")


class Route:
    """The limits that a kind of call was last charged to, and its pace where the server gives no hints."""

    __slots__ = ("gap_s", "good_gap_s", "hold", "next_at", "quotas", "slowed_at", "unnamed")

    def __init__(self) -> None:
        # Stands in for limits not known: before the first answer, and after a refusal that names none.
        self.hold = Quota(UNNAMED)
        # A limit with no name may well be this route's alone.
        self.unnamed = Quota(UNNAMED)
        self.quotas = [self.hold]
        self.gap_s = self.good_gap_s = 0.0
        self.next_at = -inf
        self.slowed_at = -inf

    def slow_down(self, sent_at: float, now: float) -> None:
        if sent_at >= self.slowed_at:  # Calls refused together count once.
            self.gap_s = min(MAX_GAP_S, max(MIN_GAP_S, self.gap_s * 2))
            self.slowed_at = now

    def speed_up(self) -> None:
        """Halve the gap in 32 calls or 4 seconds, whichever is sooner."""
        # However long a spell of refusals lasted, it shows only that the pace before it was too fast.
        self.gap_s = min(self.gap_s, max(MIN_GAP_S, self.good_gap_s * 2))
        self.gap_s *= 0.5 ** max(1 / 32, self.gap_s / 4)
        if self.gap_s < MIN_GAP_S / 8:
            self.gap_s = 0.0
        self.good_gap_s = self.gap_s


class Site:
    """The routes and named limits of one origin. Bounded: what overflows is forgotten and learned again."""

    def __init__(self) -> None:
        self._routes: dict[str, Route] = {}
        self._literals: dict[str, set[str]] = {}
        self._quotas: dict[str, Quota] = {}

    def route(self, method: str, path: str) -> Route:
        pattern = method + _ID_SEGMENT.sub("/*", path)
        return self._routes.get(pattern) or self._learn(pattern)

    def quota(self, name: str) -> Quota:
        if name not in self._quotas:
            if len(self._quotas) >= MAX_ENTRIES:
                self._quotas.clear()
            self._quotas[name] = Quota(name)
        return self._quotas[name]

    def _learn(self, pattern: str) -> Route:
        if max(len(self._routes), len(self._literals)) >= MAX_ENTRIES:
            self._routes.clear()
            self._literals.clear()
        template, *segments = pattern.split("/", 16)
        for segment in segments:
            literals = self._literals.setdefault(template, set())
            if len(literals) < MAX_LITERAL_SIBLINGS:
                literals.add(segment)
            template += f"/{segment}" if segment in literals else "/*"
        if template not in self._routes:
            self._routes[template] = Route()
        return self._routes[template]
