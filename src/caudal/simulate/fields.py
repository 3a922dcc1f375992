"""Where in a log line to look for the caller. nginx, Caddy and Traefik each name things in their own way."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec import Struct

from caudal.engine.keys import MAX_VALUE_LENGTH, digest
from caudal.errors import CallError, suggest
from caudal.policy import Policy
from caudal.policy.model import IP, JwtIdentity, RequestLimit

USER = "user"  # the third column of the common format

_USER_FIELDS = (USER, "remote_user", "user_id", "ClientUsername")
_CREDENTIAL = re.compile(r"authorization|cookie|key|secret|token", re.IGNORECASE)
_NOTHING = frozenset({"", "-", '""', "REDACTED"})


class Field(Struct, frozen=True, gc=False):
    name: str
    path: tuple[str, ...]  # through nested objects
    secret: bool

    def read(self, line: Mapping[str, Any]) -> str | None:
        value: Any = line
        for key in self.path:
            value = value.get(key) if value.__class__ is dict else None
        if value.__class__ is not str:
            items = value if value.__class__ is list else [value]  # Caddy's headers are lists
            value = ",".join([str(item) for item in items if item.__class__ in (str, int)])
        text: str = value.strip()
        if text in _NOTHING or len(text) > MAX_VALUE_LENGTH:
            return None
        return digest(text.split()[-1]) if self.secret else text


def fields_named(names: Sequence[str]) -> tuple[Field, ...]:
    return tuple(Field(name, tuple(name.split(".")), bool(_CREDENTIAL.search(name))) for name in names)


def fields_among(fields: Sequence[Field], keys: Collection[str]) -> tuple[Field, ...]:
    """Those that a line with these keys can have. The dots in a name may be nesting, or part of one key."""
    flat = [Field(field.name, (field.name,), field.secret) for field in fields if field.name in keys]
    return (*flat, *(field for field in fields if len(field.path) > 1 and field.path[0] in keys))


def header_field_names(header: str) -> list[str]:
    plain = header.replace("-", "_")
    return [f"http_{plain}", plain, f"request.headers.{header.title()}", f"request_{header.title()}"]


def told_by_caller(limit: RequestLimit, policy: Policy) -> list[str]:
    """The dimensions that neither the address nor the path gives. A path never stands in for an identity."""
    beyond = limit.beyond_the_path({IP})
    return [name for name in limit.per if name in beyond or (limit.match and name in policy.identities)]


def caller_fields(policy: Policy, chosen: Mapping[str, str]) -> dict[str, tuple[Field, ...]]:
    """For each dimension that does not come from the path, the fields that may hold it, the likeliest first."""
    from_callers = {name: None for limit in policy.limits.values() for name in told_by_caller(limit, policy)}
    for dimension in chosen.keys() - from_callers:
        raise CallError(f'No limit reads "{dimension}" from a request. {suggest(dimension, from_callers)}')
    return {
        dimension: fields_named(
            _chosen_names(chosen[dimension])
            if dimension in chosen
            else _usual_names(policy, dimension, alone=len(from_callers) == 1)
        )
        for dimension in from_callers
    }


def _chosen_names(name: str) -> Sequence[str]:
    return {IP: (), USER: _USER_FIELDS}.get(name, (name,))


def _usual_names(policy: Policy, dimension: str, alone: bool) -> list[str]:
    names = [dimension]
    if isinstance(how := policy.identities.get(dimension), JwtIdentity):
        names += [how.claim, f"jwt_claim_{how.claim}"]
    elif how:
        names += header_field_names(how.header)
    # With two dimensions, nothing tells which of them the logged user is.
    return [*names, *_USER_FIELDS] if alone else names
