"""Store keys: a prefix that names the kind of thing, then each dimension of its subject.

    standard/f1m ¦ client=acme                 a counter; ¦ is the byte 0xFF
    assembly/slots ¦ workspace=acme ¦ region=eu  a set of leases
    ¦ client=acme                              the subject's plan, grants and ban

UTF-8 never holds 0xFF, so no value can pass for a separator and none needs escaping.
"""

from __future__ import annotations

from collections.abc import Mapping
from hashlib import sha256

SEPARATOR = b"\xff"
# The dimension `client@ip` stands in for `client` when a caller has no valid credential.
BY_ADDRESS = "@ip"
DIGEST_PREFIX = "sha256:"
MAX_PLAIN_BYTES = 72
MAX_VALUE_LENGTH = 4096


def digest(value: str) -> str:
    """How a secret or very long value is stored and shown."""
    return DIGEST_PREFIX + sha256(value.encode("utf-8", "surrogatepass")).hexdigest()[:32]


def key_part(dimension: str, value: str) -> bytes:
    encoded = value.encode("utf-8", "surrogatepass")
    if len(encoded) > MAX_PLAIN_BYTES:
        encoded = digest(value).encode()
    return b"\xff%b=%b" % (dimension.encode(), encoded)


def subject_key(subject: Mapping[str, str]) -> bytes:
    return b"".join([key_part(*item) for item in subject.items()]) or SEPARATOR


def subject_of(key: bytes) -> dict[str, str]:
    parts = (part.decode(errors="surrogatepass") for part in key.split(SEPARATOR)[1:] if part)
    return {dimension: value for dimension, _, value in (part.partition("=") for part in parts)}


def overflow_key(key: bytes) -> bytes:
    """The counter that a limit's new callers share while the store is full."""
    return key.partition(SEPARATOR)[0] + b"\xff(overflow)="


def slots_prefix(name: str) -> bytes:
    return f"{name}/slots".encode()
