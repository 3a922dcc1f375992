"""A store's folder, and this process's one handle on it.

records.mdb   grants, plans, bans, jobs and checkpoints: synced before a call returns
counters.mdb  hot and never synced: it outlives any process, but after a reboot it is rebuilt
"""

from __future__ import annotations

import os
import resource
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from weakref import WeakValueDictionary

import lmdb
from msgspec import Struct

from caudal.errors import StoreFault
from caudal.stores.embedded import checkpoints
from caudal.stores.embedded.checks import Checker
from caudal.stores.embedded.database import Database, allocate, lock_path
from caudal.stores.embedded.layout import BOOT_KEY, FORMAT, FORMAT_KEY
from caudal.stores.embedded.locks import FileLock, Lock, transaction_locks

# Every process must agree on this: LMDB sets the file's length to it.
COUNTER_MAP_BYTES = 512 << 20
HEADROOM_BYTES = 4 << 20
_RECORD_MAP_BYTES = 32 << 30


class Databases(Struct):
    records: Database
    counters: Database
    checker: Checker


class Files:
    """LMDB allows one handle on a file in each process, so all stores on a folder share one of these."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.databases: Databases | None = None  # None until opened, and again after a fork
        self.users = 0
        self.deciding, self.in_use = transaction_locks(folder)

    @staticmethod
    def at(folder: Path) -> Files:
        folder.mkdir(mode=0o770, parents=True, exist_ok=True)
        status = folder.stat()
        with _registry.lock:
            files = _registry.files.setdefault((status.st_dev, status.st_ino), Files(folder))
            if not files.users and files.folder != folder:  # a deleted folder's inode has been used again
                files = _registry.files[status.st_dev, status.st_ino] = Files(folder)
            files.users += 1
        return files

    def open(self) -> Databases:
        with _registry.lock:
            if self.databases is None:
                with FileLock(self.folder / "open.lock"), self.in_use:
                    (self.folder / ".gitignore").write_text("*\n")
                    records = _open_records(self.folder / "records.mdb", self.in_use)
                    try:
                        checker = Checker(records, self.folder / "last-write")
                        self.databases = Databases(
                            records, _open_counters(self.folder / "counters.mdb", records), checker
                        )
                    finally:
                        if self.databases is None:
                            records.env.close()
            return self.databases

    def both(self) -> tuple[Database, Database]:
        databases = self.databases or self.open()
        return databases.records, databases.counters

    def release(self) -> None:
        with _registry.lock:
            self.users -= 1
            if not self.users:
                self.close()

    def close(self) -> None:
        databases, self.databases = self.databases, None
        if databases:
            with self.in_use, self.deciding:
                databases.records.env.close()
                databases.counters.env.close()


def boot_id() -> bytes:
    if sys.platform == "linux":
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    name = "kern.bootsessionuuid" if sys.platform == "darwin" else "kern.boot_id"
    with os.popen(f"PATH=/usr/sbin:/sbin sysctl -n {name}") as output:
        return output.read().encode()


def _open_records(path: Path, in_use: Lock) -> Database:
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    map_bytes = _RECORD_MAP_BYTES if address_space == resource.RLIM_INFINITY else address_space // 8
    records = Database(path, map_bytes, in_use, synced=True)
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
            counters = _map_counters(path, records)
            with counters.read() as transaction:
                if transaction.get(BOOT_KEY) == boot:
                    return counters
            counters.env.close()
    path.unlink(missing_ok=True)
    lock_path(path).unlink(missing_ok=True)
    counters = _map_counters(path, records, spare_bytes=checkpoints.size(records))
    checkpoints.restore(records, counters)
    # Marked last, so that a rebuild which is cut short starts again.
    for database in (counters, records):
        with database.write() as transaction:
            transaction.put(BOOT_KEY, boot)
    return counters


def _map_counters(path: Path, records: Database, spare_bytes: int = 0) -> Database:
    counters = Database(path, COUNTER_MAP_BYTES, records.in_use, synced=False)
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

    def before_fork(self) -> None:
        with ExitStack() as quiet:
            quiet.enter_context(self.lock)
            for files in self.files.values():
                quiet.enter_context(files.in_use)
                quiet.enter_context(files.deciding)
            self._quiet = quiet.pop_all()

    def in_parent(self) -> None:
        self._quiet.close()

    def in_child(self) -> None:
        self._quiet.close()
        for files in self.files.values():
            files.close()


_registry = _Registry()
os.register_at_fork(
    before=_registry.before_fork, after_in_parent=_registry.in_parent, after_in_child=_registry.in_child
)
