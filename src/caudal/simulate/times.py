"""A log's timestamps, as microseconds since 1970. One that names no time zone is not guessed at."""

from __future__ import annotations

import re
from datetime import datetime
from functools import lru_cache
from typing import Any

from caudal.policy.units import SECOND_US
from caudal.simulate.entry import Unreadable

_COMMON_TIME = re.compile(r"\[?(\d\d?)/([A-Za-z]{3})/(\d{4}):([\d:.]+) ([+-][\d:]+)\]?")
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTHS = {name: f"{number:02}" for number, name in enumerate(_MONTH_NAMES, start=1)}
_YEAR_1973_S, _YEAR_2286_S = 1e8, 1e10


def any_time_us(value: Any) -> int:
    """From a written time, or the seconds, milliseconds or nanoseconds since 1970."""
    if isinstance(value, str) and ":" in value:
        return written_time_us(value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise Unreadable("its time cannot be read") from None
    if _YEAR_1973_S <= number < _YEAR_2286_S:
        return round(number * SECOND_US)
    for per_second in (1e3, 1e6, 1e9):
        if _YEAR_1973_S <= number / per_second < _YEAR_2286_S:
            return round(number * (SECOND_US / per_second))
    raise Unreadable("its time is out of range")


@lru_cache(maxsize=256)
def written_time_us(text: str) -> int:
    """From 10/Oct/2026:13:55:36 -0700, or ISO 8601."""
    if common := _COMMON_TIME.fullmatch(text):
        day, month, year, time, zone = common.groups()
        text = f"{year}-{_MONTHS.get(month.lower())}-{day:0>2}T{time}{zone}"
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise Unreadable("its time cannot be read") from None
    if moment.tzinfo is None:
        raise Unreadable("its time names no zone")
    if not _YEAR_1973_S <= (seconds := moment.timestamp()) < _YEAR_2286_S:
        raise Unreadable("its time is out of range")
    return round(seconds * SECOND_US)
