"""An assembly's files on disk, and the work itself: packing its inputs into a ZIP archive."""

import os
import re
from pathlib import Path
from shutil import copyfileobj
from uuid import uuid4
from zipfile import ZIP_LZMA, ZipFile

from starlette.datastructures import UploadFile

from caudal import Job

_ROOT = Path(os.environ.get("ASSEMBLY_FILES") or Path(__file__).with_name(".files"))


class Files:
    """The job's data says where they are, so a replay finds the same inputs."""

    def __init__(self, job: Job) -> None:
        self.folder = _ROOT / str(job.data["folder"])
        self.archive = self.folder / f"{job.id}.zip"
        self._expected = int(job.data["expected"])

    @staticmethod
    def job_data(expected: int) -> dict[str, str | int]:
        return {"folder": uuid4().hex, "expected": expected}

    def receive(self, attached: list[UploadFile]) -> None:
        for part in ("arriving", "inputs"):
            (self.folder / part).mkdir(parents=True, exist_ok=True)
        for upload in attached:
            name = upload.filename or ""
            with self.arriving(name).open("wb") as file:
                copyfileobj(upload.file, file)
            self.accept(name)

    def accept(self, name: str) -> None:
        self.arriving(name).replace(self.input(name))

    def arriving(self, name: str) -> Path:
        return self.folder / "arriving" / safe_name(name)

    def input(self, name: str) -> Path:
        return self.folder / "inputs" / safe_name(name)

    def inputs(self) -> list[Path]:
        return sorted(self.folder.glob("inputs/*"))

    def have_arrived(self) -> bool:
        return len(self.inputs()) >= self._expected

    def pack(self) -> None:
        # Two uploads that end together may both pack, so each writes a file of its own.
        draft = self.folder / f"{uuid4().hex}.draft"
        with ZipFile(draft, "w", ZIP_LZMA) as archive:
            for path in self.inputs():
                archive.write(path, path.name)
        draft.replace(self.archive)


def safe_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name)[-100:].lstrip(".") or "file"
