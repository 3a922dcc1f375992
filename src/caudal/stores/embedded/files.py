"""A store's folder, and this process's one handle on it.

records.mdb   grants, plans, bans, jobs and checkpoints: synced before a call returns
counters.mdb  hot and never synced: it outlives any process, but after a reboot it is rebuilt
"""

from __future__ import annotations

import os
import resource
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import lmdb

from caudal.errors import StoreFault
from caudal.stores.embedded import checkpoints
from caudal.stores.embedded.database import Database, allocate, file_lock, lock_path
from caudal.stores.embedded.layout import BOOT_KEY, FORMAT, FORMAT_KEY

# Every process must agree on this: LMDB sets the file's length to it.
COUNTER_MAP_BYTES = 512 << 20
HEADROOM_BYTES = 4 << 20
_RECORD_MAP_BYTES = 32 << 30


class Databases(NamedTuple):
    records: Database
    counters: Database


class Files:
    """LMDB allows one handle on a file in each process, so all stores on a folder share one of these."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.databases: Databases | None = None  # None until opened, and again after a fork
        self.users = 0

    @staticmethod
    def at(folder: Path) -> Files:
        folder.mkdir(mode=0o770, parents=True, exist_ok=True)
        status = folder.stat()
        with _registry.lock:
            files = _registry.files.setdefault((status.st_dev, status.st_ino), Files(folder))
            files.users += 1
        return files

    def open(self) -> Databases:
        with _registry.lock:
            if self.databases is None:
                with file_lock(self.folder / "open.lock"):
                    (self.folder / ".gitignore").write_text("*\n")
                    records = _open_records(self.folder / "records.mdb")
                    try:
                        self.databases = Databases(records, _open_counters(self.folder / "counters.mdb", records))
                    finally:
                        if self.databases is None:
                            records.env.close()
            return self.databases

    def release(self) -> None:
        with _registry.lock:
            self.users -= 1
            if not self.users:
                self.close()

    def close(self) -> None:
        databases, self.databases = self.databases, None
        for database in databases or ():
            database.env.close()


def boot_id() -> bytes:
    if sys.platform == "linux":
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    name = "kern.bootsessionuuid" if sys.platform == "darwin" else "kern.boot_id"
    return subprocess.check_output(["/usr/sbin/sysctl" if sys.platform == "darwin" else "sysctl", "-b", name])


def _open_records(path: Path) -> Database:
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    map_bytes = _RECORD_MAP_BYTES if address_space == resource.RLIM_INFINITY else address_space // 8
    records = Database(path, map_bytes, synced=True)
    records.env.reader_check()
    with records.write() as transaction:
        transaction.put(FORMAT_KEY, FORMAT, overwrite=False)
        found = transaction.get(FORMAT_KEY, FORMAT)
    if found != FORMAT:
        records.env.close()
        raise StoreFault(
            f"{path} has format {found.decode()}, and this Caudal reads format {FORMAT.decode()}. "
            "Upgrade Caudal, or set CAUDAL_STORE to another folder."
        )
    return records


def _open_counters(path: Path, records: Database) -> Database:
    boot = boot_id()
    with records.read() as transaction:
        trusted = transaction.get(BOOT_KEY) == boot
    if trusted:
        with suppress(lmdb.InvalidError, lmdb.VersionMismatchError, lmdb.CorruptedError):
            counters = _map_counters(path)
            with counters.read() as transaction:
                if transaction.get(BOOT_KEY) == boot:
                    return counters
            counters.env.close()
    path.unlink(missing_ok=True)
    lock_path(path).unlink(missing_ok=True)
    counters = _map_counters(path, spare_bytes=checkpoints.size(records))
    checkpoints.restore(records, counters)
    # Marked last, so that a rebuild which is cut short starts again.
    for database in (counters, records):
        with database.write() as transaction:
            transaction.put(BOOT_KEY, boot)
    return counters


def _map_counters(path: Path, spare_bytes: int = 0) -> Database:
    counters = Database(path, COUNTER_MAP_BYTES, synced=False)
    if counters.writes_through_map:
        try:
            allocate(path, min(HEADROOM_BYTES + 3 * spare_bytes, COUNTER_MAP_BYTES))
        except OSError:
            counters.env.close()
            raise
    return counters


class _Registry:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.files: WeakValueDictionary[tuple[int, int], Files] = WeakValueDictionary()

    def forget_parents_handles(self) -> None:
        for files in self.files.values():
            files.close()
        self.lock = threading.RLock()


_registry = _Registry()
# The lock is held across a fork, so that a child never inherits a half-opened file.
os.register_at_fork(
    before=lambda: _registry.lock.acquire(),
    after_in_parent=lambda: _registry.lock.release(),
    after_in_child=_registry.forget_parents_handles,
)
