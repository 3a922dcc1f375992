"""The parts of a policy, once they are checked. All are immutable."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Literal

from msgspec import Struct

from caudal.policy.patterns import Pattern
from caudal.policy.units import Rate

Algorithm = Literal["fixed-window", "sliding-window", "token-bucket"]
RefusalFormat = Literal["problem", "retry-in"]
FailureMode = Literal["local", "allow", "deny"]

IP = "ip"
# Names that Caudal uses itself, and a policy may not.
BAN = "ban"
NEW_KEYS = "new-keys"
SEEN = "seen:"  # and a dimension


class RefusalStyle(Struct, frozen=True):
    format: RefusalFormat = "problem"
    type: str = "about:blank"


class Rule(Struct, frozen=True, kw_only=True):
    """What limits and kinds of job have in common: a default ceiling for each subject."""

    name: str
    ceiling: int
    per: tuple[str, ...]
    refusal: RefusalStyle = RefusalStyle()
    shadow: bool = False


class RequestLimit(Rule, frozen=True, kw_only=True):
    match: tuple[Pattern, ...] = ()
    exclude: tuple[Pattern, ...] = ()

    def beyond_the_path(self, known: Collection[str]) -> dict[str, Pattern]:
        """Each dimension that is not `known`, with a pattern that has no {segment} to give it."""
        return {
            dimension: pattern
            for pattern in self.match
            for dimension in self.per
            if dimension not in known and dimension not in dict(pattern.parameters)
        }


class RateLimit(RequestLimit, frozen=True, kw_only=True):
    rate: Rate
    algorithm: Algorithm = "fixed-window"
    burst: int | None = None
    cost: int = 1
    penalize_retries: bool = False
    count_statuses: frozenset[int] = frozenset()


class ConcurrencyLimit(RequestLimit, frozen=True, kw_only=True):
    retry_after: int


class JobKind(Rule, frozen=True, kw_only=True):
    retry_after: int
    charges: tuple[str, ...]
    phases_us: Mapping[str, int]  # in order
    keep_for_us: int


class Allowance(Struct, frozen=True):
    """What a plan or grant changes about one rule."""

    ceiling: int | None = None
    within_us: dict[str, int] = {}


class JwtIdentity(Struct, frozen=True):
    claim: str
    algorithms: tuple[str, ...]
    secret_env: str | None
    jwks_url: str | None
    issuer: str | None
    audience: str | None


class ApiKeyIdentity(Struct, frozen=True):
    header: str


class HeaderIdentity(Struct, frozen=True):
    header: str


Identity = JwtIdentity | ApiKeyIdentity | HeaderIdentity


class GuardLimits(Struct, frozen=True):
    connections: int | None
    connection_rate: Rate | None
    request_rate: Rate | None
    error_rate: Rate | None
