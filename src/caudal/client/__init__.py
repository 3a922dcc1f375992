"""HTTP clients that stay under an API's rate limits, and wait as told when refused."""

from .courier import Wait
from .factories import (
    aiohttp_session,
    httpx2_async_client,
    httpx2_client,
    httpx_async_client,
    httpx_client,
    requests_session,
)
from .jobs import JobError, JobExpired, JobFailed, wait_for_job, wait_for_job_async
from .oauth import ClientCredentials, TokenError
from .pacer import Pacer

__all__ = [
    "ClientCredentials",
    "JobError",
    "JobExpired",
    "JobFailed",
    "Pacer",
    "TokenError",
    "Wait",
    "aiohttp_session",
    "httpx2_async_client",
    "httpx2_client",
    "httpx_async_client",
    "httpx_client",
    "requests_session",
    "wait_for_job",
    "wait_for_job_async",
]
