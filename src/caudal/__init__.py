"""Exact rate limiting and admission control for API providers."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from caudal.engine.decision import Decision as Decision
    from caudal.engine.decision import Refused as Refused
    from caudal.engine.jobs import Job as Job
    from caudal.errors import CallError as CallError
    from caudal.errors import CaudalError as CaudalError
    from caudal.errors import JobNotFound as JobNotFound
    from caudal.errors import PolicyError as PolicyError
    from caudal.errors import StoreFault as StoreFault
    from caudal.errors import StoreUnavailable as StoreUnavailable
    from caudal.http.refusals import Refusal as Refusal
    from caudal.http.request import Request as Request
    from caudal.limiter import Limiter as Limiter
    from caudal.policy import Jobs as Jobs
    from caudal.policy import Limit as Limit
    from caudal.policy import Policy as Policy

# Loaded on first use, so that a caller who only wants `caudal.client` loads nothing of the server side.
_EXPORTS = {
    "engine.decision": ("Decision", "Refused"),
    "engine.jobs": ("Job",),
    "errors": ("CallError", "CaudalError", "JobNotFound", "PolicyError", "StoreFault", "StoreUnavailable"),
    "http.refusals": ("Refusal",),
    "http.request": ("Request",),
    "limiter": ("Limiter",),
    "policy": ("Jobs", "Limit", "Policy"),
}
_MODULES = ("asgi", "client", "django", "fastapi", "flask", "metrics", "testing", "wsgi")

__all__ = sorted(name for names in _EXPORTS.values() for name in names)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return import_module(f"caudal.{name}")
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"caudal.{module}"), name)
        raise AttributeError(f"module 'caudal' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, *_MODULES]
