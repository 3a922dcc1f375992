"""Django REST framework: `throttle_classes = [throttle("search")]`."""

from __future__ import annotations

from typing import Any

from rest_framework.throttling import BaseThrottle

from caudal.django.decorator import named_limits
from caudal.django.messages import raw_of


def throttle(*names: str, **arguments: Any) -> type[BaseThrottle]:
    """A throttle class. It takes what `caudal.django.limit` takes, and sees the user that DRF authenticated."""
    limits = named_limits(names, arguments)

    class Throttle(BaseThrottle):
        def allow_request(self, request: Any, view: Any) -> bool:
            # A refusal is raised, so that the caller gets the policy's answer and not DRF's.
            limits.require(raw_of(request._request), limits.find(request))
            return True

    return Throttle
