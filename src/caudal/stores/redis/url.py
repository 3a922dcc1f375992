"""Reading a store URL. No complaint quotes any of it: a stray "/" or "?" can put a password anywhere.

redis://[user:password@]host[:port][/db]            rediss:// is TLS; valkey:// and valkeys:// are the same
unix://[user:password@]/path/to/socket[?db=0]
redis+sentinel://[user:password@]host[:port],host[:port]/service[/db]
redis+cluster://[user:password@]host[:port],host[:port]
"""

from __future__ import annotations

from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from msgspec import Struct

Address = tuple[str, int]  # port 0 marks the path of a Unix socket

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_CHOICES: dict[str, dict[str, object]] = {
    "ssl_cert_reqs": {"required": "required", "none": "none"},
    "ssl_check_hostname": {"true": True, "false": False},
}
_ESCAPING = 'If a password has any of "/?#@%", percent-encode it.'


class Location(Struct, frozen=True):
    kind: str  # "", "sentinel" or "cluster"
    addresses: list[Address]
    service: str
    tls: bool
    options: dict[str, Any]  # for redis-py's connections
    sentinel_options: dict[str, Any]

    def __repr__(self) -> str:
        return f"Location({self.kind!r}, {self.addresses})"


def parse_url(url: str) -> Location:
    """Raises ValueError, with the fix."""
    try:
        parts = urlsplit(url.replace("[", "%5B").replace("]", "%5D"))  # it would take only one IPv6 host
    except ValueError:
        raise ValueError(f"is not a URL. {_ESCAPING}") from None
    scheme, _, kind = parts.scheme.partition("+")
    tls = scheme in ("rediss", "valkeys")
    credentials, _, hosts = parts.netloc.rpartition("@")
    username, _, password = map(unquote, credentials.partition(":"))
    query = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
    if parts.fragment or ("@" in parts.path and scheme != "unix"):
        raise ValueError(f"has something after its host that does not belong. {_ESCAPING}")

    service, db = "", unquote(parts.path).strip("/")
    if scheme == "unix":
        if hosts or not db:
            raise ValueError('needs the whole path of a socket, like "unix:///run/redis/redis.sock".')
        addresses, db = [(unquote(parts.path), 0)], ""
    else:
        addresses = [_address(host, 26379 if kind == "sentinel" else 6379) for host in hosts.split(",")]
    if len(addresses) > 1 and not kind:
        raise ValueError('has several hosts. Start it with "redis+sentinel://" or "redis+cluster://".')
    if kind == "sentinel":
        service, _, db = db.partition("/")
        if not service:
            raise ValueError('needs the name of the service, like "redis+sentinel://host:26379/mymaster".')
    db = query.pop("db", db) or "0"
    if not db.isdecimal() or (kind == "cluster" and int(db)):
        raise ValueError('needs a database number, like "redis://host:6379/0". On a Cluster it is always 0.')

    shared = _tls_options(query) if tls else {}
    options = {"username": query.pop("username", username), "password": query.pop("password", password)}
    sentinel = {name: query.pop(f"sentinel_{name}", "") for name in options if kind == "sentinel"}
    if query:
        raise ValueError(
            "has an option that is unknown or does not apply. There are db, username and password; with Sentinel, "
            f"sentinel_username and sentinel_password; with TLS, {', '.join([*_TLS_FILES, *_TLS_CHOICES])}."
        )
    return Location(kind, addresses, service, tls, shared | options | {"db": int(db)}, shared | sentinel)


def show(address: Address) -> str:
    host, port = address
    return host if not port else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _address(text: str, default_port: int) -> Address:
    try:
        parts = urlsplit(f"//{unquote(text)}")
        if parts.hostname and parts.hostname.encode("idna") and parts.port != 0:
            return parts.hostname, parts.port or default_port
    except ValueError:
        pass
    raise ValueError(f'needs a host and port, like "redis://localhost:6379". {_ESCAPING}')


def _tls_options(query: dict[str, str]) -> dict[str, Any]:
    options: dict[str, Any] = {name: query.pop(name) for name in _TLS_FILES if name in query}
    for name, path in options.items():
        if not Path(path).is_file():
            raise ValueError(f"has an {name} that is not a file.")
    if "ssl_keyfile" in options and "ssl_certfile" not in options:
        raise ValueError("has an ssl_keyfile, which needs an ssl_certfile.")
    for name, choices in _TLS_CHOICES.items():
        if name in query:
            if (choice := query.pop(name).lower()) not in choices:
                raise ValueError(f"needs {name} to be {' or '.join(choices)}.")
            options[name] = choices[choice]
    return options | {"ssl_password": ""}  # with none, OpenSSL would prompt for one
