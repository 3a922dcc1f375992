"""Who is calling. A reader returns the caller, None if it cannot tell, or something to wait for."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from caudal.engine.caches import remember
from caudal.engine.keys import MAX_VALUE_LENGTH, digest
from caudal.http.callers import Callers
from caudal.http.request import Request
from caudal.limiter import Limiter
from caudal.limiter.programs import Program, preview
from caudal.policy.model import NEW_KEYS, SEEN, ApiKeyIdentity, HeaderIdentity

Reader = Callable[[Request], Any]

_NOTE_AGAIN_AFTER_S = 600
_KEYS_KEPT = 65_536


def readers_for(limiter: Limiter, callers: Callers, earlier: Mapping[str, Reader]) -> dict[str, Reader]:
    readers: dict[str, Reader] = dict(limiter.identity)
    for dimension, how in limiter.policy.identities.items():
        if dimension in readers:
            continue
        if isinstance(how, ApiKeyIdentity):
            readers[dimension] = partial(_api_key, how.header)
        elif isinstance(how, HeaderIdentity):
            readers[dimension] = partial(_trusted_header, how.header, callers)
        elif getattr(earlier.get(dimension), "how", None) == how:
            readers[dimension] = earlier[dimension]  # an issuer's keys outlive a reload
        else:
            from caudal.http.tokens import TokenReader  # PyJWT and cryptography are slow to load

            readers[dimension] = TokenReader(how, limiter.clock, f"{limiter.policy.source}: identity.{dimension}")
    return readers


class SeenKeys:
    """Invented API keys look like real ones, so a key that nobody has seen lately counts against its address.

    The store remembers a key for an hour or two. This process asks it only now and then.
    """

    def __init__(self, limiter: Limiter) -> None:
        self._limiter, self._planner = limiter, limiter.admission.planner
        self._noted_at: OrderedDict[tuple[str, Any], float] = OrderedDict()
        self.dimensions = [
            dimension
            for dimension, how in limiter.policy.identities.items()
            if isinstance(how, ApiKeyIdentity) and dimension not in limiter.identity
        ]

    def unsure_of(self, subject: Mapping[str, Any]) -> dict[str, Any]:
        long_ago, unsure = self._limiter.clock() - _NOTE_AGAIN_AFTER_S, {}
        for dimension in self.dimensions:
            if (key := subject.get(dimension)) and self._noted_at.get((dimension, key), long_ago) <= long_ago:
                unsure[dimension] = key
        return unsure

    def limits_for(self, keys: Mapping[str, Any]) -> Program[tuple[str, ...]]:
        """The limits to add to the request's own."""
        sightings = tuple(SEEN + dimension for dimension in keys)
        plan, outcome = yield from preview(self._planner, sightings, keys, 0)
        is_new = any(room == item.ceiling for item, room in zip(plan.outline.items, outcome.rooms, strict=True))
        return (*sightings, NEW_KEYS) if is_new else sightings

    def note(self, keys: Mapping[str, Any]) -> None:
        for key in keys.items():
            remember(self._noted_at, key, self._limiter.clock(), _KEYS_KEPT)


def _api_key(header: str, request: Request) -> str | None:
    key = _single_value(request, header)
    if key and header == "authorization":  # the scheme's spelling must not make a new key
        key = key.split()[-1]
    # Always digested, so that a digest seen on a dashboard cannot be used to spend its owner's quota.
    return key and digest(key)


def _trusted_header(header: str, callers: Callers, request: Request) -> str | None:
    return _single_value(request, header) if callers.is_through_proxy(request) else None


def _single_value(request: Request, header: str) -> str | None:
    """With two values we cannot know which one the application will believe."""
    value = request.header(header)
    return value.strip() if value and "," not in value and len(value) <= MAX_VALUE_LENGTH else None
