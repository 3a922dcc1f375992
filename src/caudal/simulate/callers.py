"""Who made a logged request: its address as the live limiter would find it, and the names that the log gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from msgspec import Struct

from caudal.errors import CallError, suggest
from caudal.http.callers import Address, Callers
from caudal.policy import Policy
from caudal.policy.addresses import UNIX, pack_address
from caudal.policy.model import IP, JwtIdentity
from caudal.simulate.dialects import Dialect
from caudal.simulate.entry import Unreadable
from caudal.simulate.fields import Field
from caudal.simulate.scope import told_by_caller

USER = "user"  # the third column of the common format
FORWARDED = "forwarding header"  # it is read like a dimension

_LONGEST_ADDRESS = 100


class _Connection(Struct, gc=False):
    """`Callers` reads it as it would a live `Request`, which is slower to make."""

    peer: str
    forwarded: str | None
    peer_is_hearsay: ClassVar[bool] = False

    def header(self, _forwarded_header: str) -> str | None:
        return self.forwarded


class LoggedCallers:
    def __init__(self, policy: Policy, chosen: Mapping[str, str]) -> None:
        self._policy, self._chosen = policy, chosen
        self._wanted = {name: None for limit in policy.limits.values() for name in told_by_caller(limit, policy)}
        for name in chosen.keys() - self._wanted:
            raise CallError(f'No limit reads "{name}" from a request. {suggest(name, self._wanted)}')
        self._address_of: Callable[[Any], Address] = Callers(policy).address
        self._found: dict[str, str] = {}

    def fields(self, dialect: type[Dialect]) -> list[Field]:
        """Where to look for each dimension, the likeliest place first."""
        keys = {dimension: self._keys(dimension, dialect) for dimension in self._wanted}
        if self._policy.trusted_proxies:
            keys[FORWARDED] = dialect.header_keys(self._policy.forwarded_header)
        return [
            Field(dimension, key, path, dialect)
            for dimension in keys
            for key in keys[dimension]
            for path in dict.fromkeys([(key,), tuple(key.split("."))])  # a dot may be part of a key, or nesting
        ]

    def find(self, fields: list[Field], peer: str, values: Iterable[Any]) -> tuple[Address, dict[str, str]]:
        """`values` are what a line has for each of the fields."""
        if peer in (UNIX, "unix:", "@"):
            peer = UNIX
        elif len(peer) > _LONGEST_ADDRESS or not pack_address(peer):
            raise Unreadable("it has no IP address")
        subject = {}
        for field, value in zip(fields, values, strict=False):
            if value is not None and field.dimension not in subject and (text := field.read(value)):
                subject[field.dimension], self._found[field.dimension] = text, field.name
        return self._address_of(_Connection(peer, subject.pop(FORWARDED, None))), subject

    def fields_in_use(self) -> dict[str, str]:
        """Where each dimension has been read from so far."""
        for name, key in self._chosen.items():
            if key != IP and name not in self._found:
                raise CallError(f'The start of the log has no value in a field "{key}", to read {name} from.')
        return {name: key for name, key in {**self._chosen, **self._found}.items() if name != FORWARDED}

    def _keys(self, dimension: str, dialect: type[Dialect]) -> list[str]:
        if chosen := self._chosen.get(dimension):
            return {IP: [], USER: [USER, *dialect.user_keys]}.get(chosen, [chosen])
        keys = [dimension]
        if isinstance(how := self._policy.identities.get(dimension), JwtIdentity):
            keys += [how.claim, f"jwt_claim_{how.claim}"]
        elif how:
            keys += dialect.header_keys(how.header)
        # With two dimensions, nothing tells which of them the logged user is.
        return [*keys, *dialect.user_keys] if len(self._wanted) == 1 else keys
