"""The patterns of `match` and `exclude`: "/api/**", "POST /login", "/users/{id}", "/a/*/b"."""

from __future__ import annotations

import re
from urllib.parse import unquote

from msgspec import Struct

from caudal.errors import suggest

ONE_SEGMENT = "*"
ANY_SEGMENTS = "**"

_METHODS = frozenset(
    {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE", "QUERY"}
    | {"COPY", "LOCK", "MKCOL", "MOVE", "PROPFIND", "PROPPATCH", "PURGE", "REPORT", "SEARCH", "UNLOCK"}
)
_PARAMETER = re.compile(r"\{([A-Za-z_][A-Za-z0-9_]*)\}")


class Pattern(Struct, frozen=True):
    text: str
    methods: frozenset[str]  # empty: any method
    segments: tuple[str, ...]  # literals, ONE_SEGMENT, and perhaps a last ANY_SEGMENTS
    parameters: tuple[tuple[str, int], ...]  # each {name} and the segment it stands at


def parse_pattern(text: str) -> Pattern:
    words = text.split()
    if len(words) not in (1, 2) or not words[-1].startswith("/"):
        raise ValueError('is not a pattern. Write it like "/api/**" or "POST /users/{id}".')
    methods = {word.upper() for word in words[:-1]}
    for method in methods - _METHODS:
        raise ValueError(f"has no known method. {suggest(method, _METHODS)}")
    if "GET" in methods:
        methods.add("HEAD")
    if "?" in text or "#" in text:
        raise ValueError("holds a query or fragment, but only the path is matched. Leave that part out.")

    segments: list[str] = []
    parameters: dict[str, int] = {}
    for segment in filter(None, words[-1].split("/")):
        if segments[-1:] == [ANY_SEGMENTS]:
            raise ValueError('goes on after "**", which must be the last segment.')
        if parameter := _PARAMETER.fullmatch(segment):
            if (name := parameter[1].lower()) in parameters:  # as `per` folds it
                raise ValueError(f"uses {segment} twice. Rename one.")
            parameters[name] = len(segments)
            segment = ONE_SEGMENT
        elif segment not in (ONE_SEGMENT, ANY_SEGMENTS):
            segment = unquote(segment)
            if segment in (".", "..") or set(segment) & set("*{}<>") or segment.startswith(":"):
                raise ValueError(
                    f'has the segment "{segment}". A segment is plain text, "*", "{{name}}" or a last "**".'
                )
        segments.append(segment)
    return Pattern(" ".join(words), frozenset(methods), tuple(segments), tuple(parameters.items()))
