"""The public object, its jobs and its records. Sync and async differ only in the line that does I/O."""

from caudal.limiter.limiter import Limiter

__all__ = ["Limiter"]
