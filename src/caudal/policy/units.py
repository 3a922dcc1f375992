"""Durations, periods and rates as people write them. All time inside Caudal is whole microseconds."""

from __future__ import annotations

import re
from datetime import date, timedelta

from msgspec import Struct

SECOND_US = 1_000_000
DAY_US = 86_400 * SECOND_US
WEEK_US = 7 * DAY_US
LONGEST_US = 3660 * DAY_US
# Lua's numbers are exact to 2**53, and a counter may be overdrawn to several times its ceiling.
MAX_AMOUNT = 10**15

_FIRST_MONDAY_US = 4 * DAY_US
_EPOCH = date(1970, 1, 1)
_UNITS_US = {
    spelling: length_us
    for spellings, length_us in [
        ("ms millisecond milliseconds", 1000),
        ("s sec secs second seconds", SECOND_US),
        ("m min mins minute minutes", 60 * SECOND_US),
        ("h hr hrs hour hours", 3600 * SECOND_US),
        ("d day days", DAY_US),
        ("w week weeks", WEEK_US),
    ]
    for spelling in spellings.split()
}
_UNITS_MONTHS = {"mo": 1, "month": 1, "months": 1, "y": 12, "year": 12, "years": 12}
_DURATION_PART = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,6})?)\s*([A-Za-z]{1,12})\s*")
_RATE = re.compile(r"([0-9][0-9_]{0,24}) ?(?:/|per) ?([0-9]{1,9})? ?([a-z]+)", re.IGNORECASE | re.ASCII)


class Period(Struct, frozen=True):
    """How windows tile UTC time: every `length_us` from `offset_us`, or every so many calendar `months`.

    For calendar periods `length_us` is the longest that a window can be.
    """

    length_us: int
    offset_us: int = 0
    months: int = 0

    def around(self, at_us: int) -> tuple[int, int]:
        """The start and end of the window that holds this instant."""
        if self.months:
            day = _EPOCH + timedelta(days=at_us // DAY_US)
            month = day.year * 12 + day.month - 1
            month -= month % self.months
            return _month_start_us(month), _month_start_us(month + self.months)
        start_us = at_us - (at_us - self.offset_us) % self.length_us
        return start_us, start_us + self.length_us

    def __str__(self) -> str:
        return f"{self.months}mo" if self.months else format_duration(self.length_us)


class Rate(Struct, frozen=True):
    amount: int
    period: Period

    def __str__(self) -> str:
        return f"{self.amount}/{self.period}"


def parse_rate(text: str) -> Rate:
    advice = 'Write it like "60/minute" or "100/10s".'
    found = _RATE.fullmatch(" ".join(text.split()))
    if not found:
        raise ValueError(f"is not a rate. {advice}")
    amount, count, unit = int(found[1].replace("_", "")), int(found[2] or 1), _fold_unit(found[3])
    if unit in _UNITS_MONTHS:
        months = count * _UNITS_MONTHS[unit]
        period = Period(months * 31 * DAY_US, months=months)
    elif unit in _UNITS_US:
        length_us = count * _UNITS_US[unit]
        period = Period(length_us, 0 if length_us % WEEK_US else _FIRST_MONDAY_US)
    else:
        raise ValueError(f"has no known period. {advice}")
    if amount > MAX_AMOUNT:
        raise ValueError(f"is over the largest amount, {MAX_AMOUNT}.")
    if not 0 < period.length_us <= 120 * 31 * DAY_US:
        raise ValueError("needs a period between 1 ms and 10 years.")
    return Rate(amount, period)


def parse_duration(duration: str | float | timedelta) -> int:
    """Microseconds, from text such as "250ms" or "1h30m", a number of seconds, or a timedelta."""
    if isinstance(duration, str):
        length_us = _parse_duration_text(duration.strip())
    elif isinstance(duration, timedelta):
        length_us = duration.total_seconds() * SECOND_US
    elif isinstance(duration, int | float):
        length_us = duration * SECOND_US
    else:
        raise ValueError('is not a duration. Give text like "7d", a number of seconds or a timedelta.')
    if not 1 <= length_us <= LONGEST_US:
        raise ValueError("must be longer than zero and at most 10 years.")
    return round(length_us)


def format_duration(length_us: int) -> str:
    """The largest unit that fits exactly: "90s", "8h"."""
    unit = next((unit for unit in ("d", "h", "m", "s", "ms") if length_us % _UNITS_US[unit] == 0), None)
    return f"{length_us // _UNITS_US[unit]}{unit}" if unit else f"{length_us / 1000}ms"


def whole_seconds(length_us: int) -> int:
    """Rounded up, so that nobody is told to come back too early."""
    return -(-length_us // SECOND_US)


def _parse_duration_text(text: str) -> float:
    parts = _DURATION_PART.findall(text) if len(text) <= 100 else []
    if not parts or _DURATION_PART.sub("", text) or any(_fold_unit(u) not in _UNITS_US for _, u in parts):
        raise ValueError('is not a duration. Write it like "250ms", "90s", "15m", "8h" or "7d".')
    return sum(float(number) * _UNITS_US[unit.lower()] for number, unit in parts)


def _fold_unit(unit: str) -> str:
    if unit == "M":
        raise ValueError('has the unit "M", which could be minutes or months. Spell it out.')
    return unit.lower()


def _month_start_us(month: int) -> int:
    return (date(month // 12, month % 12 + 1, 1) - _EPOCH).days * DAY_US
