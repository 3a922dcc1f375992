"""Resumable uploads: the core of the tus protocol, which Transloadit's SDKs speak."""

from base64 import b64decode
from contextlib import suppress
from typing import Annotated

from anyio import open_file
from fastapi import APIRouter, BackgroundTasks, Depends, Header, Request, Response
from pydantic import Field
from starlette.requests import ClientDisconnect

from caudal import Job

from .assemblies import Assembly, execute_if_uploaded
from .errors import ApiError
from .files import Files, safe_name

Length = Annotated[int, Field(ge=1, le=1 << 30)]

router = APIRouter(prefix="/assemblies/{assembly_id}/uploads")


async def _still_uploading(job: Assembly) -> Job:
    if (job.state, job.phase) != ("running", "upload"):
        raise ApiError(410, "ASSEMBLY_NOT_UPLOADING", "This assembly takes no more uploads.")
    return job


Uploading = Annotated[Job, Depends(_still_uploading)]


@router.post("")
def begin_upload(
    job: Uploading,
    request: Request,
    upload_length: Annotated[Length, Header()],
    upload_metadata: Annotated[str, Header()] = "",
) -> Response:
    name = safe_name(_filename(upload_metadata))
    Files(job).arriving(name).write_bytes(b"")
    return _tus_response(201, location=f"{request.url.replace(query='')}/{upload_length}/{name}")


@router.head("/{length}/{name}")
def show_progress(job: Assembly, length: Length, name: str) -> Response:
    return _tus_response(200, upload_offset=_bytes_received(Files(job), name), upload_length=length)


@router.patch("/{length}/{name}")
async def continue_upload(
    job: Uploading,
    length: Length,
    name: str,
    upload_offset: Annotated[int, Header()],
    request: Request,
    background: BackgroundTasks,
) -> Response:
    files = Files(job)
    if upload_offset != _bytes_received(files, name) or upload_offset >= length:
        raise ApiError(409, "UPLOAD_OFFSET_MISMATCH", "Ask with HEAD where to go on from.")
    async with await open_file(files.arriving(name), "ab") as file:
        with suppress(ClientDisconnect):  # what has come is kept, for the caller to resume
            async for chunk in request.stream():
                upload_offset += await file.write(chunk[: length - upload_offset])
    if upload_offset == length:
        files.accept(name)
        await execute_if_uploaded(job, background)
    return _tus_response(204, upload_offset=upload_offset)


def _bytes_received(files: Files, name: str) -> int:
    for path in (files.arriving(name), files.input(name)):
        with suppress(FileNotFoundError):
            return path.stat().st_size
    raise ApiError(404, "UPLOAD_NOT_FOUND", "No such upload was begun.")


def _filename(metadata: str) -> str:
    try:
        pairs = (pair.strip().partition(" ") for pair in metadata.split(","))
        return {key: b64decode(value).decode() for key, _, value in pairs}["filename"]
    except (KeyError, ValueError):
        raise ApiError(400, "INVALID_UPLOAD_METADATA", "Upload-Metadata needs a filename, in base64.") from None


def _tus_response(status: int, **headers: object) -> Response:
    named = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return Response(status_code=status, headers={"tus-resumable": "1.0.0", "cache-control": "no-store", **named})
