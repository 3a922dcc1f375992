"""A refusal, as OpenAPI describes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from caudal.limiter import Limiter

_HEADERS = {
    "Retry-After": ("integer", "Seconds to wait. Absent if waiting will not help."),
    "RateLimit": ("string", "For each limit, what is left (r) and the seconds until it resets (t)."),
    "RateLimit-Policy": ("string", "For each limit, its quota (q) and its window in seconds (w)."),
}


def too_many_requests(limiter: Limiter, names: Sequence[str]) -> dict[str, Any]:
    """The 429 response of an operation that is under these limits."""
    response: dict[str, Any] = {
        "description": f"Too many requests. Limits: {', '.join(names)}.",
        "headers": {
            name: {"description": meaning, "schema": {"type": kind}} for name, (kind, meaning) in _HEADERS.items()
        },
    }
    if not limiter.renderer:  # whose bodies we cannot know
        response["content"] = dict(_content(limiter.policy.limits[name].refusal.format) for name in names)
    return response


def _content(refusal_format: str) -> tuple[str, dict[str, Any]]:
    text, number = {"type": "string"}, {"type": "integer"}
    if refusal_format == "retry-in":
        return "application/json", {"schema": _object(error=text, message=text, info=_object(retryIn=number))}
    names = {"violated-policies": {"type": "array", "items": text}}
    problem = _object(type=text, title=text, status=number, detail=text, instance=text, **names)
    return "application/problem+json", {"schema": problem}


def _object(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties}
