"""The tables of a policy as Python sees them. They list the keys for the file too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from caudal.policy.model import Algorithm, FailureMode


class Limit(TypedDict, total=False):
    """A `[limits.NAME]` table: `Limit(rate="600/minute", per="client")`."""

    rate: str
    concurrent: int
    per: str | Sequence[str]
    match: str | Sequence[str]
    exclude: str | Sequence[str]
    algorithm: Algorithm
    burst: int
    cost: int
    penalize_retries: bool
    count_statuses: Sequence[int]
    shadow: bool
    retry_after: str
    refusal: Mapping[str, str]


class Jobs(TypedDict, total=False):
    """A `[jobs.NAME]` table."""

    running: int
    per: str | Sequence[str]
    charges: str | Sequence[str]
    phases: Sequence[Mapping[str, str]]
    keep_for: str
    retry_after: str
    refusal: Mapping[str, str]


class PolicyTables(TypedDict, total=False):
    store: str
    namespace: str
    store_timeout: str
    on_store_failure: FailureMode
    trusted_proxies: Sequence[str]
    forwarded_header: str
    ipv6_prefix: int
    exempt: Sequence[str]
    cors_origins: Sequence[str]
    x_ratelimit_headers: bool
    new_keys_rate: str
    identity: Mapping[str, Mapping[str, Any]]
    limits: Mapping[str, Limit]
    jobs: Mapping[str, Jobs]
    plans: Mapping[str, Mapping[str, Any]]
    guard: Mapping[str, Any]
    refusal: Mapping[str, str]
