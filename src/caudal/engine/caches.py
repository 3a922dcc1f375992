"""A bounded cache that threads may share."""

from __future__ import annotations

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def remember(cache: OrderedDict[K, V], key: K, value: V, most: int) -> None:
    """Drop one old entry at a time, so that nobody waits for a purge."""
    cache[key] = value
    if len(cache) > most:
        try:  # noqa: SIM105, as `suppress` would triple the cost
            cache.popitem(False)
        except KeyError:  # another thread got there first
            pass
