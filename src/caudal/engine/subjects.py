"""One spelling for each caller, however a call names it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from uuid import UUID

from caudal.engine.keys import BY_ADDRESS, DIGEST_PREFIX, MAX_VALUE_LENGTH, digest
from caudal.errors import CallError, suggest
from caudal.policy import Policy
from caudal.policy.addresses import parse_counted_address
from caudal.policy.model import IP, ApiKeyIdentity, Rule

Value = str | int | UUID

_DIGEST = re.compile(DIGEST_PREFIX + "[0-9a-f]{32}")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Subjects:
    def __init__(self, policy: Policy) -> None:
        self._ipv6_prefix = policy.ipv6_prefix
        self._secret = {name for name, how in policy.identities.items() if isinstance(how, ApiKeyIdentity)}
        self._addresses = {IP, *(dimension + BY_ADDRESS for dimension in policy.named_dimensions)}
        self._dimensions = {IP, *policy.named_dimensions}

    def canonical(self, subject: Mapping[str, Value]) -> dict[str, str]:
        """Addresses as they are counted, and API keys as their digests."""
        result = {}
        for dimension, value in subject.items():
            if not isinstance(value, str):
                if isinstance(value, bool) or not isinstance(value, int | UUID):
                    raise CallError(f"{dimension:.80} must be text, an int or a UUID, not {type(value).__name__}.")
                value = str(value)
            if not 0 < len(value) <= MAX_VALUE_LENGTH:
                raise CallError(f"{dimension:.80} must be 1 to {MAX_VALUE_LENGTH} characters, not {len(value)}.")
            if dimension in self._addresses:
                try:
                    value = parse_counted_address(value, self._ipv6_prefix)
                except ValueError as error:
                    raise CallError(f"{dimension}={value[:80]!r} {error}") from None
            elif dimension not in self._dimensions:
                advice = suggest(dimension, self._dimensions)
                raise CallError(f"The policy has no dimension {dimension[:80]!r}. {advice}")
            elif dimension in self._secret:
                value = value if _DIGEST.fullmatch(value) else digest(value)
            elif not value.isascii() and _SURROGATE.search(value):  # a record, being UTF-8, could not hold it
                value = digest(value)
            result[dimension] = value
        return result


def spelled(dimension: str, subject: Mapping[str, object]) -> str | None:
    """How the subject gives this dimension: by name, by address, or not at all."""
    if dimension in subject:
        return dimension
    return dimension + BY_ADDRESS if dimension + BY_ADDRESS in subject else None


def counted_by(rule: Rule, subject: Mapping[str, str]) -> dict[str, str]:
    """The part of a subject that a rule counts by, in the rule's order."""
    result = {}
    for dimension in rule.per:
        name = spelled(dimension, subject)
        if name is None:
            raise CallError(f'"{rule.name}" is counted per {dimension}, so the call needs {dimension}=...')
        result[name] = subject[name]
    return result
