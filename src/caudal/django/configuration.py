"""What Caudal takes from Django's settings, and checks in them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from caudal.http.named import dimensions_of, identified_by
from caudal.limiter import Limiter

USER = "user"

_OURS = "caudal.django.middleware.RateLimitMiddleware"
_AUTHENTICATION = "django.contrib.auth.middleware.AuthenticationMiddleware"

_default_limiter = cache(Limiter)


def get_limiter() -> Limiter:
    """The setting CAUDAL_LIMITER, which is a `Limiter` or the dotted path of one. Default: `Limiter()`."""
    limiter = getattr(settings, "CAUDAL_LIMITER", None) or _default_limiter()
    return limiter if isinstance(limiter, Limiter) else import_string(limiter)


def counts_by_user(limiter: Limiter, names: Iterable[str]) -> bool:
    """Whether these limits need `request.user`. The policy's own idea of `user` comes first."""
    return USER in dimensions_of(limiter, names) - identified_by(limiter)


def require_middleware() -> None:
    if not _places_of(_OURS):
        raise ImproperlyConfigured('Limits on views need "caudal.django.RateLimitMiddleware" in MIDDLEWARE.')


def require_authentication_first() -> None:
    if any(ours < theirs for ours in _places_of(_OURS) for theirs in _places_of(_AUTHENTICATION)):
        raise ImproperlyConfigured(
            "A limit with `match` counts per user, who is not known before AuthenticationMiddleware. "
            'Move "caudal.django.RateLimitMiddleware" below it in MIDDLEWARE.'
        )


def _places_of(class_path: str) -> list[int]:
    """Subclasses count. They are told by name, as importing `contrib.auth` fails where it is not installed."""
    return [
        place
        for place, middleware in enumerate(map(import_string, settings.MIDDLEWARE))
        if class_path in (f"{base.__module__}.{base.__name__}" for base in getattr(middleware, "__mro__", ()))
    ]
