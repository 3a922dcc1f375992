"""A log's timestamps, as microseconds since 1970. One that names no time zone is not guessed at."""

from __future__ import annotations

import re
from datetime import datetime
from functools import lru_cache

from caudal.policy.units import SECOND_US
from caudal.simulate.entry import Unreadable

# The minute, the seconds and the zone of 10/Oct/2026:13:55:36 -0700
COMMON_TIME = r"(\d\d?/[A-Za-z]{3}/\d{4}:\d\d:\d\d):([0-6]\d(?:\.\d{1,9})?) ([+-]\d\d:?\d\d)"

_COMMON_TIME = re.compile(rf"\[?{COMMON_TIME}\]?", re.ASCII)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR_1973_S, _YEAR_2286_S = 10**8, 10**10


def common_time_us(minute: str, seconds: str, zone: str) -> int:
    return _minute_us(minute, zone) + round(float(seconds) * SECOND_US)


def any_time_us(value: object) -> int:
    """From the common format, ISO 8601, or the seconds, milliseconds or nanoseconds since 1970."""
    if isinstance(value, int | float):
        return _epoch_us(value)
    if not isinstance(value, str):
        raise Unreadable("its time cannot be read")
    if ":" in value:
        return _written_time_us(value)
    try:
        return _epoch_us(float(value))
    except ValueError:
        raise Unreadable("its time cannot be read") from None


@lru_cache(maxsize=256)
def _written_time_us(text: str) -> int:
    if "/" in text and (found := _COMMON_TIME.fullmatch(text)):
        return common_time_us(*found.groups())
    return _iso_time_us(text)


@lru_cache(maxsize=256)
def _minute_us(minute: str, zone: str) -> int:
    day, month, year_and_time = minute.lower().split("/")
    year, _, time = year_and_time.partition(":")
    if month not in _MONTHS:
        raise Unreadable("its month is not in English")
    return _iso_time_us(f"{year}-{_MONTHS.index(month) + 1:02}-{day:0>2}T{time}{zone}")


def _iso_time_us(text: str) -> int:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise Unreadable("its time cannot be read") from None
    if moment.tzinfo is None:
        raise Unreadable("its time names no zone")
    seconds = moment.timestamp()
    if not _YEAR_1973_S <= seconds < _YEAR_2286_S:
        raise Unreadable("its time is out of range")
    return round(seconds * SECOND_US)


def _epoch_us(number: float) -> int:
    for per_second in (1, 10**3, 10**6, 10**9):
        if _YEAR_1973_S * per_second <= number < _YEAR_2286_S * per_second:
            return round(number * SECOND_US / per_second)
    raise Unreadable("its time is out of range")
