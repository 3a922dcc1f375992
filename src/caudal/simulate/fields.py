"""Fields beyond those that every request has: the ones that name the caller, and the forwarding header."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import defstruct, field

from caudal.engine.keys import MAX_VALUE_LENGTH, digest
from caudal.simulate.dialects import Caddy, CaddyRequest, Dialect, Nginx, Object, Traefik

_CREDENTIAL = re.compile(r"authorization|cookie|key|secret|token", re.IGNORECASE)
_NOTHING = frozenset({"", "-", '""', "REDACTED"})
_SCALAR = str | int | float | bool | None
_LIST = tuple[_SCALAR | Object, ...]
_DECLARED = {
    key: attribute
    for kind in (Nginx, Caddy, CaddyRequest, Traefik)
    for key, attribute in zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True)
}


class Field:
    def __init__(self, dimension: str, name: str, path: Sequence[str], dialect: type[Dialect]) -> None:
        self.dimension, self.name = dimension, name
        self.path = path  # through nested objects
        attributes = list(map(_attribute, path))
        sure = 2 if dialect is Caddy and path[0] == "request" else 1  # any other object may be missing
        self.attribute, self._below = ".".join(attributes[:sure]), attributes[sure:]
        self._secret = bool(_CREDENTIAL.search(name))

    def read(self, value: Any) -> str | None:
        """`value` is what a line has in `attribute`."""
        for attribute in self._below:
            value = getattr(value, attribute, None)
        if type(value) is not str:
            items = value if type(value) is tuple else [value]  # Caddy's headers are lists
            value = ",".join([str(item) for item in items if type(item) in (str, int)])
        text: str = value.strip()
        if text in _NOTHING or len(text) > MAX_VALUE_LENGTH:
            return None
        return digest(text.split()[-1]) if self._secret else text


def also_keeping(base: type[Object], paths: Iterable[Sequence[str]]) -> Any:
    """A subclass that keeps what lies along these paths too. Its values can be hashed."""
    below = defaultdict(list)
    for path in filter(None, paths):
        below[path[0]].append(path[1:])
    added: list[Any] = []
    for key, rest in below.items():
        if base is Caddy and key == "request":
            added.append((key, also_keeping(CaddyRequest, rest)))
        elif any(rest) or key not in base.__struct_encode_fields__:
            kind = also_keeping(Object, rest) | _SCALAR | _LIST
            added.append((_attribute(key), kind, field(default=None, name=key)))
    return defstruct(base.__name__, added, bases=(base,))


def _attribute(key: str) -> str:
    return _DECLARED.get(key) or f"field_{key.encode(errors='replace').hex()}"
