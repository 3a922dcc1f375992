"""Every way in which some server, proxy or router might read a path."""

from __future__ import annotations

import re
from collections.abc import Iterable
from urllib.parse import unquote

_MOST_DECODINGS = 3
_LENIENT = re.compile(r"[\\;#\x00\s]")
_END = re.compile(r"[#\x00]")

# All read such a path alike: it has no escapes, stray characters, empty segments or dot segments.
is_plain = re.compile(r"(?=/)(?:/(?!\.\.?(?![^/]))[^/%;\\#\x00-\x20]++)*+/?").fullmatch


def segments_of(path: str) -> list[str]:
    return list(filter(None, path.split("/")))


def readings_of(spellings: Iterable[str]) -> list[list[str]]:
    """Each once, casefolded. The most thoroughly cleaned comes first, and gives the values of any {segments}."""
    splits: list[list[str]] = []
    for text in dict.fromkeys([text for spelling in spellings for text in _decodings(spelling)]):
        if _LENIENT.search(text):
            # Some servers take "\" for "/", and drop ";parameters", "#fragments" and stray white space.
            parts = _END.split(text, 1)[0].replace("\\", "/").split("/")
            _add(splits, [unquote(part.partition(";")[0].strip()).casefold() for part in parts])
        _add(splits, [unquote(part).casefold() for part in text.split("/")])
    readings: list[list[str]] = []
    for segments in splits:
        literal = list(filter(None, segments))
        if "." in literal or ".." in literal:
            _add(readings, _without_dots(literal))
            _add(readings, list(filter(None, _without_dots(segments))))
        _add(readings, literal)
    return readings


def _add(readings: list[list[str]], reading: list[str]) -> None:
    if reading not in readings:
        readings.append(reading)


def _decodings(path: str) -> list[str]:
    """The most decoded first."""
    if "://" in path and not path.startswith("/"):  # a request line may hold a whole URL
        path = "/" + path.partition("://")[2].partition("/")[2]
    decodings = [path]
    while len(decodings) <= _MOST_DECODINGS and (decoded := unquote(decodings[0])) != decodings[0]:
        decodings.insert(0, decoded)
    return decodings


def _without_dots(segments: list[str]) -> list[str]:
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    return kept
