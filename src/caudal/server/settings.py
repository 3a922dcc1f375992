"""What `caudal serve` was asked to do."""

from __future__ import annotations

from pathlib import Path

from msgspec import Struct


class Settings(Struct, frozen=True, kw_only=True):
    policy: Path
    upstream: str | None  # with neither this nor `app`, the decision service
    app: str | None
    host: str
    port: int
    workers: int
    admin_host: str
    admin_port: int | None
    tls_cert: Path | None
    tls_key: Path | None
    header_timeout_s: float
    stall_timeout_s: float
    drain_timeout_s: int
