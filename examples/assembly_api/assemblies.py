"""An assembly is a Caudal job. The caps and the deadlines are in caudal.toml."""

import os
from pathlib import Path
from typing import Annotated, Any

from fastapi import BackgroundTasks, Depends, Request

from caudal import Job, Limiter

from .files import Files

limiter = Limiter(os.environ.get("CAUDAL_POLICY") or Path(__file__).with_name("caudal.toml"))
jobs = limiter.jobs

_OUTCOMES = {
    "upload": {"ok": "ASSEMBLY_UPLOADING"},
    "execution": {"ok": "ASSEMBLY_EXECUTING"},
    "finished": {"ok": "ASSEMBLY_COMPLETED"},
    "cancelled": {"ok": "ASSEMBLY_CANCELED"},
    "expired": {"error": "ASSEMBLY_EXPIRED"},
}


async def _named_in_path(assembly_id: str) -> Job:
    return await jobs.get_async(assembly_id)


Assembly = Annotated[Job, Depends(_named_in_path)]


async def execute_if_uploaded(job: Job, background: BackgroundTasks) -> Job:
    if job.state == "running" and job.phase == "upload" and Files(job).have_arrived():
        job = await jobs.advance_async(job.id, to="execution")
        if job.state == "running":
            background.add_task(_execute, job)
    return job


def _execute(job: Job) -> None:
    Files(job).pack()
    jobs.finish(job.id)  # if it expired or was cancelled meanwhile, that stands


def status_of(job: Job, request: Request) -> dict[str, Any]:
    url = f"{request.base_url}assemblies/{job.id}"
    return {
        **_OUTCOMES[job.phase if job.state == "running" else job.state],
        "assembly_id": job.id,
        "parent_id": job.replay_of,
        "assembly_url": url,
        "assembly_ssl_url": url,
        "tus_url": f"{url}/uploads",
        "archive_url": f"{url}/archive" if job.state == "finished" else None,
        "phase": job.phase,
        "deadline": job.deadline,
    }
