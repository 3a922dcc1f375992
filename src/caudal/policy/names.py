"""What may name a rule or a dimension. The lengths keep every store key under LMDB's 511 bytes."""

from __future__ import annotations

import keyword
import re

from caudal.policy.model import BAN, NEW_KEYS
from caudal.policy.table import text

MAX_DIMENSIONS = 4
_ARGUMENTS = frozenset({"cost", "data", "duration", "id", "idempotency_key", "timeout", "to", "within"})


def plain_name(value: object) -> str:
    name = text(value)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}", name):
        raise ValueError('is not a name. Use up to 48 letters, digits, "_", "." and "-".')
    return name


def rule_name(value: object) -> str:
    name = plain_name(value)
    if name.lower() in (BAN, NEW_KEYS):
        raise ValueError("is a name that Caudal uses itself. Choose another.")
    return name


def dimension_name(value: object) -> str:
    name = text(value).lower()
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,23}", name) or keyword.iskeyword(name):
        raise ValueError("cannot name a dimension. Use a Python identifier of up to 24 characters.")
    if name in _ARGUMENTS:
        raise ValueError(f'cannot name a dimension, as calls take it as an argument. Try "item_{name}".')
    return name


def header_name(value: object) -> str:
    name = text(value).lower()
    if not re.fullmatch(r"[a-z0-9_-]+", name):
        raise ValueError('is not a header name. Write it like "X-Api-Key".')
    return name
