"""Prometheus metrics, summed over every process on the host that shares the limiter's store.

caudal.metrics.enable(limiter)                              in each process that decides
REGISTRY.register(caudal.metrics.collector(limiter))        in an app that serves its own /metrics
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from caudal.errors import needs_extra
from caudal.limiter import Limiter
from caudal.metrics.recorder import Recorder

if TYPE_CHECKING:
    from caudal.metrics.prometheus import LimiterCollector

__all__ = ["collector", "enable"]


def enable(limiter: Limiter) -> None:
    """Count this limiter's decisions from now on, in this process and its forks. It is safe to repeat."""
    Recorder.of(limiter)


def collector(limiter: Limiter) -> LimiterCollector:
    """A collector for a prometheus-client registry. It enables the metrics too."""
    with needs_extra("server"):
        from caudal.metrics.prometheus import LimiterCollector

    return LimiterCollector(limiter)
