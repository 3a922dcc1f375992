"""A subject's terms: its plan, grants and ban, kept as one JSON record."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct, json

from caudal.engine.steps import NEVER_US
from caudal.policy.model import Allowance


class Grant(Allowance, frozen=True, omit_defaults=True):
    expires_us: int = NEVER_US


class Terms(Struct, frozen=True, omit_defaults=True):
    plan: str | None = None
    grants: dict[str, Grant] = {}
    banned_until_us: int = 0

    def at(self, now_us: int) -> Terms:
        """Without what has expired."""
        grants = {name: grant for name, grant in self.grants.items() if grant.expires_us > now_us}
        return Terms(self.plan, grants, self.banned_until_us if self.banned_until_us > now_us else 0)

    def expiries_us(self) -> list[int]:
        """When each part runs out."""
        parts = [self.banned_until_us, NEVER_US if self.plan else 0]
        return [*filter(None, parts), *(grant.expires_us for grant in self.grants.values())]

    def encode(self) -> bytes | None:
        return json.encode(self) if self.expiries_us() else None


NO_TERMS = Terms()
_decoder = json.Decoder(Terms)


def decode_terms(record: bytes | None, now_us: int) -> Terms:
    return _decoder.decode(record).at(now_us) if record else NO_TERMS


def allowances(
    rule: str, terms: Sequence[Terms], plans: Mapping[str, Mapping[str, Allowance]]
) -> Iterator[tuple[Allowance, str]]:
    """What overrides a rule's defaults and where it comes from, strongest first.

    `terms` runs from the narrowest subject to the widest.
    """
    for held in terms:
        if rule in held.grants:
            yield held.grants[rule], "grant"
    for held in terms:
        if held.plan and rule in plans.get(held.plan, ()):
            yield plans[held.plan][rule], f"plan {held.plan}"
