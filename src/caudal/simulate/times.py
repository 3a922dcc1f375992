"""A log's timestamps, as microseconds since 1970. One that names no time zone is not guessed at."""

from __future__ import annotations

import re
from datetime import datetime
from functools import lru_cache

from caudal.policy.units import SECOND_US
from caudal.simulate.entry import Unreadable

_COMMON_TIME = re.compile(r"\[?(\d\d?)/([A-Za-z]{3})/(\d{4}):([\d:.]+) ([+-][\d:]+)\]?")
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTHS = {name: f"{number:02}" for number, name in enumerate(_MONTH_NAMES, start=1)}
_YEAR_1973_S, _YEAR_2286_S = 1e8, 1e10
_LONGEST_DURATION_S = 86_400.0


def start_us(end: int | float | str, duration_s: float | str | None) -> int:
    """Servers log a request when it ends, and a limiter decides when it starts."""
    if type(end) is float and _YEAR_1973_S <= end < _YEAR_2286_S:
        end_us, has_fraction = round(end * 1e6), True
    else:
        end_us = _any_time_us(end)
        has_fraction = end_us % SECOND_US > 0
    if type(duration_s) is not float or not 0.0 < duration_s <= _LONGEST_DURATION_S:
        return end_us
    return end_us - (round(duration_s * 1e6) if has_fraction else int(duration_s) * SECOND_US)


def _any_time_us(value: int | float | str) -> int:
    """From a written time, or the seconds, milliseconds, microseconds or nanoseconds since 1970."""
    if isinstance(value, str) and ":" in value:
        return written_time_us(value)
    try:
        number = float(value)
    except (ValueError, OverflowError):
        raise Unreadable("its time cannot be read") from None
    for per_second in (1.0, 1e3, 1e6, 1e9):
        if _YEAR_1973_S <= number / per_second < _YEAR_2286_S:
            return round(number * (SECOND_US / per_second))
    raise Unreadable("its time is out of range")


@lru_cache(maxsize=256)
def written_time_us(text: str) -> int:
    """From 10/Oct/2026:13:55:36 -0700, or ISO 8601."""
    if "/" in text and (common := _COMMON_TIME.fullmatch(text)):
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
