"""What happened in a soak, as its workers saw it. Times are epoch seconds on this host."""

import os
import time
from contextlib import contextmanager

from msgspec import Struct, json

from caudal.engine.steps import LEASE_US

WINDOW_S = 2
RATE = 10
SMOOTH_RATE = 4  # of the sliding window and the bucket, which all workers share
HOLDS = 2
JOBS = 4
JOB_LIFE_S = 5
JOB_KEPT_S = 40
LEASE_S = LEASE_US / 1e6
RECOVERY_S = 3  # how soon Caudal promises to be back on Redis

POLICY = f"""
store_timeout = "1s"

[limits.calls]
rate = "{RATE}/{WINDOW_S}s"
per = "client"

[limits.sliding]
rate = "{SMOOTH_RATE}/{WINDOW_S}s"
algorithm = "sliding-window"
per = "client"

[limits.bucket]
rate = "{SMOOTH_RATE}/{WINDOW_S}s"
algorithm = "token-bucket"
per = "client"

[limits.exports]
concurrent = {HOLDS}
per = "client"

[jobs.work]
running = {JOBS}
per = "client"
phases = [{{ name = "run", within = "{JOB_LIFE_S}s" }}]
keep_for = "{JOB_KEPT_S}s"
"""


class Call(Struct, tag=True, omit_defaults=True):
    """Written as it begins and again as it ends, so that one cut short by a kill is still on record."""

    id: str
    action: str  # rate, sliding, bucket, grant, hold, release, start or end
    client: str
    worker: int
    began: float
    ended: float | None = None
    answer: str | None = None  # yes, no, missing or unavailable; None if the worker died first
    window_end: float | None = None  # of the window that a rate call was counted in
    ceiling: int | None = None  # that a rate call reported, or a grant set
    slot: str | None = None  # the id of the hold or start that a release or end follows
    state: str | None = None  # that an end left its job in

    @property
    def in_doubt(self):
        return self.answer not in ("yes", "no")


class Fault(Struct, tag=True):
    action: str  # kill or freeze
    worker: int | None  # None for Redis
    began: float
    ended: float


class Census(Struct, tag=True):
    """What another process reads from the store."""

    began: float
    ended: float
    jobs: dict[str, str]  # the state of each
    slots_in_use: int
    final: bool = False  # taken once every worker has gone and every lease has had time to run out


class Gauge(Struct, tag=True):
    name: str
    at: float
    bytes: int
    slack: int  # the growth that is noise


class Ledger:
    """One file, to which each process appends whole lines."""

    def __init__(self, path):
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def write(self, entry):
        os.write(self._file, json.encode(entry) + b"\n")

    @contextmanager
    def call(self, action, client, worker, **details):
        call = Call(os.urandom(8).hex(), action, client, worker, time.time(), **details)
        self.write(call)
        yield call
        call.ended = time.time()
        self.write(call)


def read(path):
    """Every entry, with only the last line of each call."""
    decode = json.Decoder(Call | Fault | Census | Gauge).decode
    # A kill can cut a line short, and the next is then appended to it.
    entries = (decode(line[line.rfind(b'{"type":') :]) for line in path.read_bytes().split(b"\n")[:-1])
    return list({getattr(entry, "id", number): entry for number, entry in enumerate(entries)}.values())
