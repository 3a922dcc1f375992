"""Groups an origin's paths into routes, since headers name the limits of a call but not what they match.

`/evidence/7` and `/evidence/8` are one route. So are `/users/ana` and `/users/bo`, once enough names
have been seen there to show that the segment is a variable.
"""

from math import inf
from re import Pattern

from .hints import UNNAMED, usual_field
from .quota import Quota

MAX_ENTRIES = 2048
MAX_LITERAL_SIBLINGS = 8
MAX_DEPTH = 16
MIN_GAP_S = 0.01
MAX_GAP_S = 5.0

_DIGITS = frozenset("0123456789")
_VERSIONS = frozenset(f"v{digit}" for digit in _DIGITS)


class Route:
    """The limits that a kind of call was last charged to, and its pace where the server gives no hints."""

    __slots__ = ("gap_s", "good_gap_s", "hold", "next_at", "quotas", "slowed_at", "unnamed", "usual")

    def __init__(self) -> None:
        # Stands in for limits not known: before the first answer, and after a refusal that names none.
        self.hold = Quota(UNNAMED)
        # A limit with no name may well be this route's alone.
        self.unnamed = Quota(UNNAMED)
        self.quotas = [self.hold]
        self.usual: Pattern[str] | None = None
        self.gap_s = self.good_gap_s = 0.0
        self.next_at = -inf
        self.slowed_at = -inf

    def charge_to(self, quotas: list[Quota]) -> None:
        if quotas != self.quotas:  # The list stays the same object for as long as it holds.
            self.quotas, self.usual = quotas, usual_field(tuple(quota.name for quota in quotas))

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


class _Place:
    """A node in the tree of methods and path segments. Its child "*" stands for ids and other variables."""

    __slots__ = ("children", "route")

    def __init__(self) -> None:
        self.children: dict[str, _Place] = {}
        self.route: Route | None = None


class Site:
    """The routes and named limits of one origin. Bounded: what overflows is forgotten and learned again."""

    def __init__(self) -> None:
        self._quotas: dict[str, Quota] = {}
        self._root, self._places = _Place(), 0

    def route(self, method: str, path: str) -> Route:
        place = self._root
        for segment in (method + path).split("/", MAX_DEPTH):
            place = place.children.get(segment) or self._child(place.children, segment)
        if not place.route:
            place.route = Route()
        return place.route

    def quota(self, name: str) -> Quota:
        if name not in self._quotas:
            if len(self._quotas) >= MAX_ENTRIES:
                self._quotas.clear()
            self._quotas[name] = Quota(name)
        return self._quotas[name]

    def _child(self, children: dict[str, _Place], segment: str) -> _Place:
        if len(children) >= MAX_LITERAL_SIBLINGS or not (_DIGITS.isdisjoint(segment) or segment[:2] in _VERSIONS):
            segment = "*"
        if segment not in children:
            children[segment] = _Place()
            self._places += 1
            if self._places > MAX_ENTRIES:
                self._root, self._places = _Place(), 0
        return children[segment]
