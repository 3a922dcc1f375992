"""What a response says about limits, in every common dialect.

Nothing here raises on what a server sent: a malformed or oversized hint is no hint.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

Header: TypeAlias = Callable[[str], str]
"""Looks up a lower-case name: repeated lines joined by commas, and "" when absent."""

Reading: TypeAlias = tuple[str, int, float | None, int | None]
"""One limit as a response reports it: name, calls left, seconds to reset, window in seconds.

A concurrency cap never resets, and gives its size as the calls left.
"""

UNNAMED = ""
MAX_BODY_BYTES = 64 * 1024
MAX_FIELD_CHARS = 4096
MAX_USUAL_LIMITS = 8

_NUMBER = re.compile(r"[0-9]{1,30}(\.[0-9]{1,30})?")
_PLAIN_NAME = re.compile(r"[\w.-]{1,100}", re.ASCII)
_PREFIXES = ("x-ratelimit-", "ratelimit-", "x-rate-limit-")
# No delay is 31 years long, so a larger reset is a moment: in seconds, or beyond that in milliseconds.
_EPOCH_SECONDS = 1e9
_EPOCH_MILLISECONDS = 1e12


class Refusal(NamedTuple):
    wait_s: float | None
    """How long the server asked for, if it said."""
    limits: tuple[str, ...]
    """Those of the response's readings that refused."""


def read_limits(header: Header, epoch_s: float) -> list[Reading]:
    field = header("ratelimit")
    if 0 < len(field) <= MAX_FIELD_CHARS and (
        readings := _from_list(field, header("ratelimit-policy")) or _from_dictionary(field)
    ):
        return readings
    return _from_separate_headers(header, epoch_s)


@lru_cache(maxsize=256)
def usual_field(names: tuple[str, ...]) -> re.Pattern[str] | None:
    """Matches a `RateLimit` that reports just these limits, none spent. Each has two groups: left and reset."""
    if not 0 < len(names) <= MAX_USUAL_LIMITS or not all(map(_PLAIN_NAME.fullmatch, names)):
        return None
    counts = ";r=([1-9][0-9]{0,14});t=([0-9]{1,15})"
    return re.compile(", ".join(f'"{re.escape(name)}"{counts}' for name in names))


def read_refusal(header: Header, body: bytes, readings: Sequence[Reading], epoch_s: float) -> Refusal:
    document = json_object(body)
    violated = document.get("violated-policies")
    named = violated if isinstance(violated, list) else []
    spent = {name: reset_s for name, left, reset_s, _ in readings if left == 0 or name in named}
    info = document.get("info")
    waits = (
        _retry_after(header, epoch_s),
        number(info.get("retryIn")) if isinstance(info, dict) else None,
        max(filter(None, spent.values()), default=None),
    )
    # Zero is passed over: servers that round down send it for the whole last second.
    return Refusal(next(filter(None, waits), None), tuple(spent))


def json_object(body: bytes, max_bytes: float = MAX_BODY_BYTES) -> dict[str, Any]:
    try:
        document = json.loads(body) if len(body) <= max_bytes else None
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def number(value: object) -> float | None:
    """A finite number that is not negative, from JSON or from text."""
    if isinstance(value, str):
        return float(value) if _NUMBER.fullmatch(value.strip(" \t")) else None
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e30:
        return float(value)
    return None


def _from_list(field: str, policy_field: str) -> list[Reading]:
    windows, caps = _policies(policy_field if len(policy_field) <= MAX_FIELD_CHARS else "")
    readings: list[Reading] = []
    for name, parameters in _members(field):
        # Later drafts rename r to a, and t to w.
        left = _count(parameters.get("r", parameters.get("a")))
        reset_s = _count(parameters.get("t", parameters.get("w", windows.get(name))))
        if left is not None and reset_s is not None:
            readings.append((name, left, reset_s, windows.get(name)))
        elif name in caps:
            readings.append((name, caps[name], None, None))
    return readings


def _from_dictionary(field: str) -> list[Reading]:
    """Draft 7: `limit=100, remaining=50, reset=5`."""
    values = {key: _count(value) for key, (value, _) in dict(_parse(field, "dictionary")).items()}
    left, reset_s = values.get("remaining"), values.get("reset")
    return [] if left is None or reset_s is None else [(UNNAMED, left, reset_s, None)]


@lru_cache(maxsize=256)
def _policies(field: str) -> tuple[Mapping[str, int], Mapping[str, int]]:
    """The length of each window, and the size of each concurrency cap."""
    windows, caps = {}, {}
    for name, parameters in _members(field):
        if window_s := _count(parameters.get("w")):
            windows[name] = window_s
        elif parameters.get("qu") == "concurrent-requests" and (size := _count(parameters.get("q"))):
            caps[name] = size
    return windows, caps


def _members(field: str) -> list[tuple[str, dict[str, object]]]:
    return [(str(name), parameters) for name, parameters in _parse(field, "list")]


def _parse(field: str, shape: str) -> Any:
    import http_sf  # part of an extra, and `import caudal.client` works without it

    try:
        return http_sf.parse(field.encode("ascii"), tltype=shape)
    except (ValueError, OverflowError, http_sf.StructuredFieldError):
        return []


def _count(value: object) -> int | None:
    return value if type(value) is int and value >= 0 else None


def _from_separate_headers(header: Header, epoch_s: float) -> list[Reading]:
    for prefix in _PREFIXES:
        if not (remaining := header(prefix + "remaining")):
            continue
        left, reset_s = number(remaining), number(header(prefix + "reset-after"))
        if reset_s is None:
            reset_s = _reset(header(prefix + "reset"), header, epoch_s)
        if left is not None and reset_s is not None:
            return [(header(prefix + "resource")[:100], int(left), reset_s, None)]
    return []


def _reset(text: str, header: Header, epoch_s: float) -> float | None:
    value = number(text)
    if value is None:
        return _until(_moment(text), header, epoch_s)
    if value < _EPOCH_SECONDS:
        return value
    return _until(value if value < _EPOCH_MILLISECONDS else value / 1000, header, epoch_s)


def _retry_after(header: Header, epoch_s: float) -> float | None:
    text = header("retry-after")
    return number(text) or _until(_moment(text), header, epoch_s)


def _until(moment: float | None, header: Header, epoch_s: float) -> float | None:
    if moment is None:
        return None
    # The moment is on the server's clock. Ours is finer than `Date`, so it serves while the two agree.
    server_s = _moment(header("date"))
    if server_s is not None and not 0 <= epoch_s - server_s < 2:
        epoch_s = server_s
    return max(0.0, moment - epoch_s)


def _moment(text: str) -> float | None:
    """Epoch seconds from an HTTP or ISO 8601 date."""
    return _parse_date(text) if 16 <= len(text) <= 64 else None


@lru_cache(maxsize=64)  # `Date` changes once a second, and a reset once a window.
def _parse_date(text: str) -> float | None:
    try:
        moment = datetime.fromisoformat(text) if text[4] == "-" else parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
