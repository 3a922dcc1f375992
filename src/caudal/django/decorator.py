"""Limits on one view."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction, sync_to_async

from caudal.django.configuration import USER, counts_by_user, get_limiter, require_middleware
from caudal.django.messages import raw_of, user_of
from caudal.http.named import NamedLimits

View = TypeVar("View", bound=Callable[..., Any])


def limit(*names: str, **arguments: Any) -> Callable[[View], View]:
    """A decorator for a view, or a view's method, that charges these limits, all or none.

    Each dimension, and `cost`, is a value or a function of the request. A caller of None is counted by address.
    """
    limits = named_limits(names, arguments)

    def decorate(view: View) -> View:
        def limited(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            request = getattr(first, "request", first)  # a method gets its view first
            limits.require(raw_of(request), limits.find(request))
            return view(first, *args, **kwargs)

        async def limited_async(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            request = getattr(first, "request", first)
            # In a thread, as finding the caller may use the database.
            found = await sync_to_async(limits.find)(request) if limits.finders else {}
            await limits.require_async(raw_of(request), found)
            return await view(first, *args, **kwargs)

        return cast(View, wraps(view)(limited_async if iscoroutinefunction(view) else limited))

    return decorate


def named_limits(names: tuple[str, ...], arguments: Mapping[str, Any]) -> NamedLimits:
    require_middleware()
    limiter = get_limiter()
    defaults = {USER: user_of} if counts_by_user(limiter, names) else {}
    return NamedLimits(limiter, names, {**defaults, **arguments})
