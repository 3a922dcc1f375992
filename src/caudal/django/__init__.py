"""Django: middleware and a view decorator, sync and async. The dimension `user` is `request.user`.

MIDDLEWARE = [..., "caudal.django.RateLimitMiddleware"]

@limit("search")
def search(request): ...
"""

from caudal.django.configuration import get_limiter
from caudal.django.decorator import limit
from caudal.django.middleware import RateLimitMiddleware

__all__ = ["RateLimitMiddleware", "get_limiter", "limit"]
