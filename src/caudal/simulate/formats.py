"""From one line to an entry: the common and combined formats, or else JSON."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from operator import attrgetter

from msgspec import DecodeError, json

from caudal.http.routes import Route, Routes
from caudal.policy import Policy
from caudal.simulate.callers import FORWARDED, USER, LoggedCallers
from caudal.simulate.dialects import REQUEST_LINE, Dialect, Nginx, dialect_of
from caudal.simulate.entry import Entry, Unreadable
from caudal.simulate.fields import also_keeping
from caudal.simulate.times import start_us, written_time_us

# No part gives back what it has matched, so that a hostile line takes no longer than any other.
_QUOTED = r'[^"\\]*+(?:\\.[^"\\]*+)*+'
_COMMON = re.compile(
    r"\s*+(?:[\w.-]++:\d++ (?=[\da-f]*+[.:]))?"  # Apache's vhost_combined starts with host:port
    rf'([^ ]++) ++[^ ]++ ++([^\[]*+)\[([^\]]++)\] ++"(?:{REQUEST_LINE.pattern})?+{_QUOTED}" ++(\d\d\d|-) ',
    re.ASCII,
)
# After the status: the size, the referrer and the agent, and in nginx's "main" format X-Forwarded-For.
_FORWARDED_COLUMN = re.compile(rf'\S++ "{_QUOTED}" "{_QUOTED}" "({_QUOTED})"')
_STATUSES: dict[object, int] = {logged: code for code in range(100, 600) for logged in (code, str(code))}
_LONGEST_PATH = 8192  # as in nginx and Apache
_CALLERS_KEPT = 16_384


class Parser:
    def __init__(self, policy: Policy, callers: LoggedCallers) -> None:
        self._callers, self._routes = callers, Routes(policy)
        self._route = lru_cache(maxsize=1024)(self._find_route)
        self._json_parser = cache(self._make_json_parser)
        self._parse_json = self._json_parser(Nginx)  # from then on, the dialect of the latest line
        self._reads_forwarding = bool(policy.trusted_proxies)
        columns = [field for field in callers.fields(Nginx) if field.name == USER or field.dimension == FORWARDED]
        self._caller_in_columns = lru_cache(_CALLERS_KEPT)(
            lambda peer, user, forwarded: callers.find(
                columns, peer, [user if field.name == USER else forwarded for field in columns]
            )
        )

    def parse(self, line: str) -> Entry:
        if line[0] == "{" or not (found := _COMMON.match(line)):
            try:
                return self._parse_json(line)
            except (Unreadable, DecodeError, RecursionError):
                return self._parse_any_json(line)
        peer, user, time, method, path, status = found.groups("")
        column = self._reads_forwarding and _FORWARDED_COLUMN.match(line, found.end())
        address, subject = self._caller_in_columns(peer, user, column[1] if column else None)
        route = self._route(method, path)
        return Entry(written_time_us(time), address, subject, route, method == "OPTIONS", _STATUSES.get(status, 0))

    def _parse_any_json(self, line: str) -> Entry:
        try:
            self._parse_json = self._json_parser(dialect_of(json.decode(line, type=dict)))
        except (DecodeError, RecursionError):
            is_json = line.lstrip().startswith("{")
            raise Unreadable("it is broken JSON" if is_json else "it is not in a known format") from None
        try:
            return self._parse_json(line)
        except (DecodeError, RecursionError):
            raise Unreadable("one of its fields holds the wrong kind of value") from None

    def _make_json_parser(self, dialect: type[Dialect]) -> Callable[[str], Entry]:
        fields = self._callers.fields(dialect)
        decode = json.Decoder(also_keeping(dialect, [field.path for field in fields]), strict=False).decode
        attributes = [field.attribute for field in fields]
        # One is repeated, as attrgetter gives a tuple only for two or more.
        values_in = attrgetter(*attributes, attributes[0]) if attributes else lambda line: ()
        caller_in, route_of = lru_cache(_CALLERS_KEPT)(partial(self._callers.find, fields)), self._route

        def parse(text: str) -> Entry:
            line = decode(text)
            time, duration_s, peer, method, target, status = line.parts()
            if time is None or peer is None or method is None or target is None:
                parts = {"time": time, "address": peer, "method": method, "path": target}
                raise Unreadable(f"it has no field for the {next(part for part in parts if parts[part] is None)}")
            address, subject = caller_in(peer, values_in(line))
            route = route_of(method, target.partition("?")[0])
            at_us = start_us(time, duration_s)
            return Entry(at_us, address, subject, route, method == "OPTIONS", _STATUSES.get(status, 0))

        return parse

    def _find_route(self, method: str, path: str) -> Route:
        if not (method.isalpha() and 0 < len(path) <= _LONGEST_PATH):
            raise Unreadable("it holds no request that a server would take")
        return self._routes.as_written(method, path.replace("\\x", "%"))  # nginx and Apache log %E9 as \xE9
