"""Every failure is answered as application/problem+json."""

from __future__ import annotations

from collections.abc import Sequence
from http import HTTPStatus

from msgspec import Struct, json

from caudal.engine.decision import Refused
from caudal.errors import CallError, CaudalError, JobNotFound
from caudal.http.refusals import Response

PROBLEM_JSON = "application/problem+json"


class Problem(Struct, omit_defaults=True):
    """Why a request failed. Only a refused job has `refused_by` and `retry_after`."""

    title: str
    status: int
    detail: str
    refused_by: tuple[str, ...] = ()
    retry_after: int | None = None


class Rejected(CaudalError):
    """A request that is wrong as HTTP, whatever the policy says."""

    def __init__(self, status: int, detail: str, headers: Sequence[tuple[str, str]] = ()) -> None:
        super().__init__(detail)
        self.status = status
        self.headers = headers


def response_for(error: CaudalError) -> Response:
    status = _status_of(error)
    problem = Problem(HTTPStatus(status).phrase, status, str(error))
    headers = [("content-type", PROBLEM_JSON), *(error.headers if isinstance(error, Rejected) else ())]
    if isinstance(error, Refused):
        problem.refused_by, problem.retry_after = error.refused_by, error.retry_after
        if error.retry_after:
            headers.append(("retry-after", str(error.retry_after)))
    return Response(status, headers, json.encode(problem))


def _status_of(error: CaudalError) -> int:
    match error:
        case Rejected():
            return error.status
        case CallError():
            return 400
        case JobNotFound():
            return 404
        case Refused() if error.refused_by:
            return 429
    return 503
