"""Waiting for a job, whose failure arrives in a status that is still HTTP 200.

Only the status is ever asked for. A replay is charged as a new job, so it is left to the caller.
"""

from collections.abc import Awaitable, Callable
from math import inf
from time import monotonic
from typing import Any, TypeAlias

from .call import DEFAULT_TIMEOUT_S, run_blocking, sleep_blocking
from .hints import json_object

Status: TypeAlias = dict[str, Any]

DAY_S = 86_400

_FINISHED = ("ASSEMBLY_COMPLETED", "finished")
_EXPIRED = ("ASSEMBLY_EXPIRED", "expired")
_STOPPED = ("ASSEMBLY_CANCELED", "REQUEST_ABORTED", "cancelled")


class JobError(Exception):
    """A job's status could not be read, or shows that it will not finish."""

    def __init__(self, message: str, status: Status | None = None) -> None:
        super().__init__(message)
        self.status = status or {}


class JobFailed(JobError):
    """The job ended in an error, or was cancelled."""


class JobExpired(JobFailed):
    """The job passed a deadline. Waiting will not revive it; a replay starts a new one."""


def wait_for_job(
    client: Any,
    url: str,
    *,
    timeout: float = DAY_S,
    interval: float = 1.0,
    done: Callable[[Status], bool] | None = None,
) -> Status:
    """Poll `url` with a requests or httpx client, and return the status of the finished job."""
    # requests alone has no timeout of its own.
    settings = {} if hasattr(client, "timeout") else {"timeout": DEFAULT_TIMEOUT_S}

    async def fetch() -> tuple[int, bytes]:
        response = client.get(url, **settings)
        return response.status_code, response.content

    return run_blocking(_poll(fetch, sleep_blocking, timeout, interval, done or _is_finished))


async def wait_for_job_async(
    client: Any,
    url: str,
    *,
    timeout: float = DAY_S,
    interval: float = 1.0,
    done: Callable[[Status], bool] | None = None,
) -> Status:
    """`wait_for_job` for an async httpx client or an aiohttp session."""
    import asyncio  # Slow to import, and of no use to a blocking caller.

    async def fetch() -> tuple[int, bytes]:
        response = await client.get(url)
        if hasattr(response, "status_code"):
            return response.status_code, response.content
        return response.status, await response.read()

    return await _poll(fetch, asyncio.sleep, timeout, interval, done or _is_finished)


async def _poll(
    fetch: Callable[[], Awaitable[tuple[int, bytes]]],
    sleep: Callable[[float], Awaitable[None]],
    timeout_s: float,
    interval_s: float,
    done: Callable[[Status], bool],
) -> Status:
    if not 0 < interval_s < inf:
        raise ValueError(f"interval is {interval_s!r}. Use a number of seconds above 0.")
    deadline = monotonic() + timeout_s
    while not done(status := _checked(*await fetch())):
        left_s = deadline - monotonic()
        if not left_s > 0:
            raise TimeoutError(f"The job had not finished after {timeout_s:g} s. It may still be running.")
        await sleep(min(interval_s, left_s))
    return status


def _checked(http_status: int, body: bytes) -> Status:
    status = json_object(body, max_bytes=inf)
    if not 200 <= http_status < 300:
        raise JobError(f"The job's status could not be read: HTTP {http_status}.", status)
    if not status:
        raise JobError("The job's status is not a JSON object with fields.")
    outcome = status.get("error") or _state(status)
    if outcome in _EXPIRED:
        raise JobExpired("The job expired. Waiting will not revive it; replay it to start a new one.", status)
    if status.get("error") or outcome in _STOPPED:
        raise JobFailed(f"The job ended with {outcome!r:.200}.", status)
    return status


def _is_finished(status: Status) -> bool:
    if _state(status) is None:
        raise JobError('The job\'s status has no "ok" or "state". Pass done= to say when it is over.', status)
    return _state(status) in _FINISHED


def _state(status: Status) -> object:
    return status.get("state", status.get("ok"))
