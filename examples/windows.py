"""Checking exact counts, on counters that return to zero with the clock."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

import httpx

T = TypeVar("T")

ATTEMPTS = 3


def within_one_minute(scenario: Callable[[], T]) -> T:
    """Run it, and again if it failed while the minute turned. It must use fresh callers each time."""
    for _ in range(ATTEMPTS - 1):
        minute = time.time() // 60
        try:
            return scenario()
        except AssertionError:
            if time.time() // 60 == minute:
                raise
    return scenario()


def seconds_left(window_s: int) -> float:
    return window_s - time.time() % window_s


def remaining(response: httpx.Response) -> dict[str, int]:
    """What each limit has left, by the RateLimit header."""
    return {
        name: int(left) for name, left in re.findall(r'"(\w+)";r=(\d+)', response.headers.get("RateLimit", ""))
    }
