"""From one line to an entry: the common and combined formats, and JSON from nginx, Caddy and Traefik."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from msgspec import DecodeError, Struct, json

from caudal.policy import Policy
from caudal.policy.addresses import UNIX, parse_counted_address
from caudal.policy.units import DAY_US, SECOND_US
from caudal.simulate.entry import Entry, Unreadable
from caudal.simulate.fields import USER, Field, caller_fields, fields_named, header_field_names
from caudal.simulate.times import COMMON_TIME, any_time_us, common_time_us

# No part gives back what it has matched, so that a hostile line takes no longer than any other.
_QUOTED = r'[^"\\]*+(?:\\.[^"\\]*+)*+'
_COMMON = re.compile(
    rf"\s*+(?:[\w.-]++:\d++ (?=[\da-f]*+[.:]))?"  # Apache's vhost_combined starts with host:port
    rf'(\S++) ++\S++ ++([^\[]*+)\[{COMMON_TIME}\] ++"({_QUOTED})" ++(\d\d\d|-) ',
    re.ASCII,
)
# After the status: the size, the referrer and the agent, and in nginx's "main" format X-Forwarded-For.
_FORWARDED_COLUMN = re.compile(rf'\S++ "{_QUOTED}" "{_QUOTED}" "({_QUOTED})"')
_LONGEST_PATH = 8192  # as in nginx and Apache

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

    time: str | None
    duration: str | None
    peer: str | None
    method: str | None
    target: str | None
    status: str | None
    forwarded: tuple[Field, ...]
    callers: tuple[tuple[str, Field], ...]


class Parser:
    def __init__(self, policy: Policy, chosen_fields: Mapping[str, str]) -> None:
        self.caller_fields = caller_fields(policy, chosen_fields)
        self.fields_found: dict[str, str] = {}  # by dimension
        self._reads_forwarding = bool(policy.trusted_proxies)
        self._forwarded_fields = fields_named(header_field_names(policy.forwarded_header))
        self._layout_of = lru_cache(maxsize=64)(self._find_layout)
        self._common_callers = self._find_layout((USER,)).callers

    def parse(self, line: str) -> Entry:
        found = None if line[0] == "{" else _COMMON.match(line)
        if found is None:
            return self._parse_json(line)
        peer, user, minute, seconds, zone, request, status = found.groups()
        entry = _entry(peer, *_split_request(request))
        entry.at_us = common_time_us(minute, seconds, zone)
        entry.status = 0 if status == "-" else int(status)
        column = self._reads_forwarding and _FORWARDED_COLUMN.match(line, found.end())
        entry.forwarded = column[1] if column else None
        entry.subject = {} if user == "- " else self._subject(self._common_callers, {USER: user})
        return entry

    def _parse_json(self, line: str) -> Entry:
        fields = _json_fields(line)
        layout = self._layout_of(tuple(fields))
        if not (layout.time and layout.peer):
            raise Unreadable("it has no field for the address" if layout.time else "it has no field for the time")
        if layout.method and layout.target:
            entry = _entry(fields[layout.peer], fields[layout.method], fields[layout.target])
        else:
            entry = _entry(fields[layout.peer], *_split_request(str(fields.get("request", ""))))
        entry.at_us = any_time_us(fields[layout.time])
        if layout.duration:
            entry.at_us = _started_us(entry.at_us, _number(fields[layout.duration]), layout.time)
        entry.status = int(_number(fields[layout.status])) if layout.status else 0
        entry.forwarded = layout.forwarded[0].read(fields) if layout.forwarded else None
        entry.subject = self._subject(layout.callers, fields)
        return entry

    def _subject(self, callers: tuple[tuple[str, Field], ...], fields: dict[str, Any]) -> dict[str, Any]:
        subject = {}
        for dimension, field in callers:
            if dimension not in subject and (value := field.read(fields)):
                subject[dimension] = value
                self.fields_found[dimension] = field.name
        return subject

    def _find_layout(self, keys: tuple[str, ...]) -> _Layout:
        def first(names: tuple[str, ...]) -> str | None:
            return next((name for name in names if name in keys), None)

        def present(fields: tuple[Field, ...]) -> tuple[Field, ...]:
            # A key may have dots of its own, and "request" is nested only where there are headers.
            flat = [Field(field.name, (field.name,), field.secret) for field in fields if field.name in keys]
            return (*flat, *(field for field in fields if len(field.path) > 1 and field.path[0] in keys))

        return _Layout(
            time=first(_TIME),
            duration=None if "StartUTC" in keys else first(_DURATION),
            peer=first(_PEER),
            method=first(_METHOD),
            target=first(_TARGET),
            status=first(_STATUS),
            forwarded=present(self._forwarded_fields) if self._reads_forwarding else (),
            callers=tuple(
                (name, field) for name, fields in self.caller_fields.items() for field in present(fields)
            ),
        )


def _json_fields(line: str) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = _decode_json(line)
    except (DecodeError, RecursionError):
        is_json = line.lstrip().startswith("{")
        raise Unreadable(
            "it is broken JSON" if is_json else "it is not in the common, combined or JSON format"
        ) from None
    if (request := fields.get("request")).__class__ is dict:
        fields.update(request)
    return fields


def _split_request(request: str) -> tuple[str, str]:
    method, _, rest = request.partition(" ")
    return method, rest.rpartition(" HTTP/")[0] or rest


def _entry(peer: object, method: object, target: object) -> Entry:
    if not (isinstance(method, str) and isinstance(target, str) and target and method.isalpha()):
        raise Unreadable("it holds no HTTP request")
    # nginx and Apache write an odd byte as \xE9.
    entry = Entry(method, target.replace("\\x", "%"))
    if len(entry.path) > _LONGEST_PATH:
        raise Unreadable("its path is too long for a server to take")
    entry.peer = _checked_peer(str(peer))
    return entry


@lru_cache(maxsize=4096)
def _checked_peer(peer: str) -> str:
    if peer in ("unix:", "@"):
        return UNIX
    try:
        parse_counted_address(peer, 128)
    except ValueError:
        raise Unreadable("it has no IP address") from None
    return peer


def _started_us(ended_us: int, duration_s: float, time_key: str) -> int:
    """Servers log a request when it ends, and a limiter decides when it starts."""
    duration_us = round(duration_s * SECOND_US)
    if ended_us % SECOND_US == 0 and time_key not in ("msec", "ts"):  # the log has dropped the fraction
        duration_us -= duration_us % SECOND_US
    return ended_us - duration_us


def _number(value: Any) -> float:
    """Zero if it is left out or makes no sense."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return 0
    return number if 0 <= number <= DAY_US / SECOND_US else 0
