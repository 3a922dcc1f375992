"""What nginx, Caddy and Traefik call the parts of a request in JSON. Other keys are passed over undecoded."""

from __future__ import annotations

import re
from datetime import datetime
from string import capwords
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, field

REQUEST_LINE = re.compile(r'([A-Za-z]++) ++([^ "\\?]++(?:\\.[^ "\\?]*+)*+)')  # its method and path

Time = int | float | str | None
Status = int | str | None
Parts = tuple[Time, float | str | None, str | None, str | None, str | None, Status]


class Object(Struct, frozen=True, gc=False):
    """Any JSON object. It keeps only the keys that a subclass names."""


class Dialect(Object, frozen=True):
    user_keys: ClassVar[tuple[str, ...]]

    @staticmethod
    def header_keys(header: str) -> list[str]:
        raise NotImplementedError

    def parts(self) -> Parts:
        """The time, the seconds that the request had taken by then, its address, method, target and status."""
        raise NotImplementedError


class Nginx(Dialect, frozen=True):
    """Its variables, and the plain words of other programs."""

    msec: float | None = None
    time_iso8601: Time = None
    time_local: Time = None
    request_time: float | None = None
    remote_addr: str | None = None
    request: str | int | Object | None = None
    request_method: str | None = None
    request_uri: str | None = None
    status: Status = None

    ts: Time = None
    time: Time = None
    timestamp: Time = None
    at_timestamp: Time = field(default=None, name="@timestamp")
    remote_ip: str | None = None
    client_ip: str | None = None
    ip: str | None = None
    method: str | None = None
    uri: str | None = None
    path: str | None = None

    user_keys = ("user", "remote_user", "user_id")

    @staticmethod
    def header_keys(header: str) -> list[str]:
        return [prefix + header.replace("-", "_") for prefix in ("http_", "")]

    def parts(self) -> Parts:
        method, target = self.request_method or self.method, self.request_uri or self.uri or self.path
        if type(self.request) is str and not (self.request_method and self.request_uri):
            found = REQUEST_LINE.match(self.request)
            method, target = found.groups() if found else (method or "", target or "")
        time = self.msec or self.ts or self.time_iso8601 or self.time_local or self.time
        peer = self.remote_addr or self.remote_ip or self.client_ip or self.ip
        return time or self.timestamp or self.at_timestamp, self.request_time, peer, method, target, self.status


class CaddyRequest(Object, frozen=True):
    remote_ip: str | None = None
    remote_addr: str | None = None  # before Caddy 2.5
    client_ip: str | None = None
    method: str | None = None
    uri: str | None = None


class Caddy(Dialect, frozen=True):
    request: CaddyRequest
    ts: Time = None
    duration: float | str | None = None
    status: Status = None

    user_keys = ("user_id",)

    @staticmethod
    def header_keys(header: str) -> list[str]:
        return [f"request.headers.{capwords(header, '-')}"]

    def parts(self) -> Parts:
        request = self.request
        peer = request.remote_ip or request.remote_addr or request.client_ip
        return self.ts, self.duration, peer, request.method, request.uri, self.status


class Traefik(Dialect, frozen=True):
    ClientAddr: str = ""
    ClientHost: str | None = None
    DownstreamStatus: Status = None
    RequestMethod: str | None = None
    RequestPath: str | None = None
    StartUTC: Annotated[datetime, Meta(tz=True)] | None = None
    time: Time = None

    user_keys = ("ClientUsername",)

    @staticmethod
    def header_keys(header: str) -> list[str]:
        return [f"request_{capwords(header, '-')}"]

    def parts(self) -> Parts:
        time = self.StartUTC.timestamp() if self.StartUTC else self.time
        # Without its port, an address is seldom new.
        peer = self.ClientAddr.rpartition(":")[0] or self.ClientAddr or self.ClientHost
        return time, None, peer, self.RequestMethod, self.RequestPath, self.DownstreamStatus


def dialect_of(line: dict[str, Any]) -> type[Dialect]:
    if isinstance(request := line.get("request"), dict) and "uri" in request:
        return Caddy
    return Traefik if "RequestMethod" in line else Nginx
