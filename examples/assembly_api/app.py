"""The assembly API, which packs uploaded files into an archive. Transloadit's SDKs can call it.

No handler deals with a limit: a refused start raises, and the middleware answers as caudal.toml says.
"""

import os
from typing import Annotated, Any

from fastapi import BackgroundTasks, FastAPI, Form, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse
from pydantic import Field
from starlette.datastructures import UploadFile

from caudal import CallError, JobNotFound
from caudal.asgi import RateLimitMiddleware

from . import uploads
from .assemblies import Assembly, execute_if_uploaded, jobs, limiter, status_of
from .errors import ApiError
from .files import Files
from .signatures import Signed

api = FastAPI(title="Assembly API")
api.include_router(uploads.router)


@api.post("/assemblies")
@api.post("/assemblies/{assembly_id}")
async def create(
    params: Signed,
    request: Request,
    background: BackgroundTasks,
    tus_num_expected_upload_files: Annotated[int, Form(ge=0)] = 0,
    # Long enough not to be guessed, as knowing it is the right to read and cancel.
    assembly_id: Annotated[str | None, Field(pattern="^[0-9a-f]{32}$")] = None,
) -> dict[str, Any]:
    """Files come attached or by tus. A caller that chooses the id can safely send this again."""
    attached = [field for _, field in (await request.form()).multi_items() if isinstance(field, UploadFile)]
    job = await jobs.start_async(
        "assembly",
        workspace=params.auth.key,
        region=params.region,
        id=assembly_id,
        data=Files.job_data(expected=len(attached) + tus_num_expected_upload_files),
    )
    if job.phase == "upload":
        await run_in_threadpool(Files(job).receive, attached)
    return status_of(await execute_if_uploaded(job, background), request)


@api.get("/assemblies/{assembly_id}")
async def status(job: Assembly, request: Request) -> dict[str, Any]:
    return status_of(job, request)


@api.delete("/assemblies/{assembly_id}")
async def cancel(assembly_id: str, request: Request) -> dict[str, Any]:
    return status_of(await jobs.cancel_async(assembly_id), request)


@api.post("/assemblies/{assembly_id}/replay")
async def replay(params: Signed, old: Assembly, request: Request, background: BackgroundTasks) -> dict[str, Any]:
    """A new assembly, which has the old one's inputs and waits for any that never came."""
    if old.subject["workspace"] != params.auth.key:
        raise ApiError(403, "ASSEMBLY_NOT_YOURS", "This assembly belongs to another workspace.")
    if not Files(old).folder.exists():
        raise ApiError(410, "ASSEMBLY_INPUTS_GONE", "This assembly's inputs are no longer kept.")
    return status_of(await execute_if_uploaded(await jobs.replay_async(old.id), background), request)


@api.get("/assemblies/{assembly_id}/archive")
def download(job: Assembly) -> FileResponse:
    if job.state != "finished" or not Files(job).archive.exists():
        raise ApiError(404, "ARCHIVE_NOT_FOUND", "This assembly has no archive.")
    return FileResponse(Files(job).archive)


@api.get("/health")
async def health() -> dict[str, int]:
    return {"worker": os.getpid()}


@api.exception_handler(ApiError)
async def explain(_: Request, error: ApiError) -> JSONResponse:
    return JSONResponse({"error": error.code, "message": str(error)}, error.status)


@api.exception_handler(JobNotFound)
async def explain_unknown_id(request: Request, error: JobNotFound) -> JSONResponse:
    return await explain(request, ApiError(404, "ASSEMBLY_NOT_FOUND", str(error)))


@api.exception_handler(CallError)
async def explain_conflict(request: Request, error: CallError) -> JSONResponse:
    """The id is another workspace's, or the assembly to replay is still running."""
    return await explain(request, ApiError(409, "ASSEMBLY_CONFLICT", str(error)))


app = RateLimitMiddleware(api, limiter=limiter)
