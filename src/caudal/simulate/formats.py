"""From one line to an entry: the common and combined formats, and JSON from nginx, Caddy and Traefik."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from msgspec import DecodeError, Struct, json

from caudal.policy import Policy
from caudal.policy.addresses import UNIX, parse_counted_address
from caudal.policy.units import SECOND_US
from caudal.simulate.entry import Entry, Unreadable
from caudal.simulate.fields import USER, Field, caller_fields, fields_among, fields_named, header_field_names
from caudal.simulate.times import any_time_us, written_time_us

# No part gives back what it has matched, so that a hostile line takes no longer than any other.
_QUOTED = r'[^"\\]*+(?:\\.[^"\\]*+)*+'
_REQUEST = r'([A-Za-z]++) ++([^ "\\?]++(?:\\.[^ "\\?]*+)*+)'
_COMMON = re.compile(
    r"\s*+(?:[\w.-]++:\d++ (?=[\da-f]*+[.:]))?"  # Apache's vhost_combined starts with host:port
    rf'([^ ]++) ++[^ ]++ ++([^\[]*+)\[([^\]]++)\] ++"(?:{_REQUEST})?+{_QUOTED}" ++(\d\d\d|-) ',
    re.ASCII,
)
_REQUEST_LINE = re.compile(_REQUEST)
# After the status: the size, the referrer and the agent, and in nginx's "main" format X-Forwarded-For.
_FORWARDED_COLUMN = re.compile(rf'\S++ "{_QUOTED}" "{_QUOTED}" "({_QUOTED})"')
_LONGEST_PATH = 8192  # as in nginx and Apache
_LONGEST_DURATION_S = 86_400.0
_NO_REQUEST = "it holds no request that a server would take"

# The first name that a line has is used. Caddy keeps some of them under "request".
_TIME = ("StartUTC", "msec", "ts", "time_iso8601", "time_local", "time", "timestamp", "@timestamp")
_DURATION = ("request_time", "duration")
_PEER = ("remote_addr", "remote_ip", "ClientAddr", "ClientHost", "client_ip", "ip")
_METHOD = ("request_method", "method", "RequestMethod")
_TARGET = ("request_uri", "uri", "RequestPath", "path")
_STATUS = ("status", "DownstreamStatus")

_decode_json = json.Decoder(dict[str, Any]).decode


class _Layout(Struct, frozen=True):
    """The keys that hold each part, in JSON lines that have one set of keys."""

    time: str
    peer: str
    method: str
    target: str
    duration: str | None
    status: str | None
    forwarded: tuple[Field, ...]
    subject_in: Callable[[dict[str, Any]], Mapping[str, str]]


class Parser:
    def __init__(self, policy: Policy, chosen_fields: Mapping[str, str]) -> None:
        self._caller_fields = caller_fields(policy, chosen_fields)
        self.fields_found: dict[str, str] = {}  # by dimension
        self._reads_forwarding = bool(policy.trusted_proxies)
        self._forwarded_fields = fields_named(header_field_names(policy.forwarded_header))
        self._layout_of = lru_cache(maxsize=64)(self._find_layout)
        subject_in = self._subject_reader((USER,))
        self._subject_of_user = lru_cache(maxsize=4096)(lambda user: subject_in({USER: user}))

    def parse(self, line: str) -> Entry:
        found = None if line[0] == "{" else _COMMON.match(line)
        if found is None:
            return self._parse_json(line)
        peer, user, time, method, path, status = found.groups()
        if not method or len(path) > _LONGEST_PATH:
            raise Unreadable(_NO_REQUEST)
        column = self._reads_forwarding and _FORWARDED_COLUMN.match(line, found.end())
        return Entry(
            written_time_us(time),
            _checked_peer(peer),
            column[1] if column else None,
            method,
            path,
            0 if status == "-" else int(status),
            self._subject_of_user(user),
        )

    def _parse_json(self, line: str) -> Entry:
        try:
            fields = _decode_json(line)
        except (DecodeError, RecursionError):
            is_json = line.lstrip().startswith("{")
            raise Unreadable("it is broken JSON" if is_json else "it is not in a known format") from None
        if "request" in fields:
            _unfold_request(fields)
        layout = self._layout_of(tuple(fields))
        method, path = fields[layout.method], fields[layout.target]
        if not (method.__class__ is path.__class__ is str and method.isalpha() and path):
            raise Unreadable(_NO_REQUEST)
        if len(path := path.partition("?")[0]) > _LONGEST_PATH:
            raise Unreadable(_NO_REQUEST)
        at_us = any_time_us(fields[layout.time])
        # Servers log a request when it ends, and a limiter decides when it starts.
        if layout.duration and (duration_s := _number(fields[layout.duration])):
            has_fraction = layout.time == "msec" or at_us % SECOND_US
            at_us -= round(duration_s * SECOND_US) if has_fraction else int(duration_s) * SECOND_US
        return Entry(
            at_us,
            _checked_peer(str(fields[layout.peer])),
            layout.forwarded[0].read(fields) if layout.forwarded else None,
            method,
            path,
            _number(fields[layout.status]) if layout.status else 0,
            layout.subject_in(fields),
        )

    def _find_layout(self, keys: tuple[str, ...]) -> _Layout:
        def optional(names: tuple[str, ...]) -> str | None:
            return next((name for name in names if name in keys), None)

        def required(names: tuple[str, ...], part: str) -> str:
            if name := optional(names):
                return name
            raise Unreadable(f"it has no field for the {part}")

        return _Layout(
            time=required(_TIME, "time"),
            peer=required(_PEER, "address"),
            method=required(_METHOD, "method"),
            target=required(_TARGET, "path"),
            duration=None if "StartUTC" in keys else optional(_DURATION),
            status=optional(_STATUS),
            forwarded=fields_among(self._forwarded_fields, keys) if self._reads_forwarding else (),
            subject_in=self._subject_reader(keys),
        )

    def _subject_reader(self, keys: tuple[str, ...]) -> Callable[[dict[str, Any]], Mapping[str, str]]:
        candidates = self._caller_fields.items()
        callers = [(dimension, field) for dimension, fields in candidates for field in fields_among(fields, keys)]

        def subject_in(line: dict[str, Any]) -> Mapping[str, str]:
            subject = {}
            for dimension, field in callers:
                if dimension not in subject and (value := field.read(line)):
                    subject[dimension] = value
                    self.fields_found[dimension] = field.name
            return subject

        if len(callers) != 1:
            return subject_in
        # Most logs name the caller in one plain field, and the same callers come again and again.
        key, known = callers[0][1].path[0], lru_cache(maxsize=4096)(lambda value: subject_in({key: value}))
        return lambda line: known(line[key]) if line[key].__class__ is str else subject_in(line)


def _unfold_request(fields: dict[str, Any]) -> None:
    """Caddy's is an object, and nginx's is the request line."""
    request = fields["request"]
    if isinstance(request, dict):
        fields.update(request)
    elif isinstance(request, str):
        found = _REQUEST_LINE.match(request)
        fields["request_method"], fields["request_uri"] = found.groups() if found else ("", "")


@lru_cache(maxsize=4096)
def _checked_peer(peer: str) -> str:
    if peer in ("unix:", "@"):
        return UNIX
    try:
        return parse_counted_address(peer, 128).removesuffix("/128")
    except ValueError:
        raise Unreadable("it has no IP address") from None


def _number(value: Any) -> float:
    """Zero if it is left out or makes no sense."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return 0
    return number if 0 <= number <= _LONGEST_DURATION_S else 0
