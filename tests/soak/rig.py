"""One store, its workers, and the faults that they suffer."""

import signal
import sys
import time
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from random import choice, uniform

import psutil

from caudal import Limiter, StoreUnavailable
from tests.soak.ledger import LEASE_S, POLICY, RECOVERY_S, Census, Fault, Gauge, Ledger
from tests.soak.worker import CLIENTS, RUSH_S, SURVIVOR, WORKERS
from tests.support.processes import running, wait_until

KIB, MIB = 1 << 10, 1 << 20


class Rig:
    def __init__(self, folder, redis=None):
        folder.mkdir()
        (folder / "caudal.toml").write_text(POLICY)
        self.folder, self.redis = folder, redis
        self.store = redis.url if redis else str(folder / "store")
        self.limiter = Limiter(folder / "caudal.toml", store=self.store)
        self.ledger = Ledger(folder / "ledger.jsonl")
        self.workers = {}
        self.exits = [ExitStack() for _ in range(WORKERS)]

    def run(self, seconds, interrupted):
        of_workers = [self.kill_worker, self.freeze_worker]
        # In turn, so that even a short run has each kind.
        faults = cycle(
            [*of_workers, self.kill_redis, *of_workers, self.freeze_redis] if self.redis else of_workers
        )
        try:
            for number in range(WORKERS):
                self.start_worker(number)
            self.wait_until_ready()
            ends_at = time.monotonic() + seconds
            while not interrupted.wait(uniform(3, 6)) and time.monotonic() < ends_at:
                self.take_census()
                self.read_gauges()
                next(faults)()
                self.require_workers_alive()
        finally:
            for number in self.workers:
                self.stop_worker(number)
        if not interrupted.wait(LEASE_S + 1):
            self.take_census(final=True)
        self.limiter.close()

    def start_worker(self, number):
        command = [sys.executable, "-m", "tests.soak.worker", self.folder, number]
        worker = running(command, env={"CAUDAL_STORE": self.store}, cwd=Path(__file__).parents[2])
        self.workers[number] = self.exits[number].enter_context(worker)

    def stop_worker(self, number):
        began = time.time()
        self.exits[number].close()
        self.ledger.write(Fault("kill", number, began, time.time()))

    def require_workers_alive(self):
        for number, worker in self.workers.items():
            assert worker.poll() is None, f"Worker {number} crashed:\n{worker.output()}"

    def wait_until_ready(self):
        def are_ready():
            self.require_workers_alive()
            return all("ready" in worker.output() for worker in self.workers.values())

        wait_until(are_ready, 120, "the workers to start")

    def rush(self, *numbers):
        self.wait_until_ready()
        for number in numbers:
            self.workers[number].send_signal(signal.SIGUSR1)
        time.sleep(uniform(0.2, 0.8) * RUSH_S)

    def kill_worker(self):
        number = choice([number for number in self.workers if number != SURVIVOR])
        self.rush(number)
        self.stop_worker(number)
        self.start_worker(number)

    def freeze_worker(self):
        self.rush(number := choice(range(WORKERS)))
        began = time.time()
        self.workers[number].send_signal(signal.SIGSTOP)
        time.sleep(uniform(0.2, 3))
        self.workers[number].send_signal(signal.SIGCONT)
        self.ledger.write(Fault("freeze", number, began, time.time()))

    def kill_redis(self):
        self.rush(*self.workers)
        began = time.time()
        self.redis.kill()
        time.sleep(uniform(0, 3))
        self.redis.start()
        self.declare_outage("kill", began)

    def freeze_redis(self):
        self.rush(*self.workers)
        began = time.time()
        with self.redis.frozen():
            time.sleep(uniform(0.5, 4))
        self.declare_outage("freeze", began)

    def declare_outage(self, action, began):
        time.sleep(RECOVERY_S)
        self.ledger.write(Fault(action, None, began, time.time()))

    def take_census(self, final=False):
        try:
            self._take_census(final)
        except StoreUnavailable:  # the first call since a restart finds its connection gone
            time.sleep(RECOVERY_S)
            self._take_census(final)

    def _take_census(self, final):
        began = time.time()
        jobs = {job.id: job.state for job in self.limiter.jobs.list()}
        usages = [self.limiter.usage(client=client) for client in CLIENTS]
        in_use = sum(usage[name].used for usage in usages for name in ("exports", "work"))
        self.ledger.write(Census(began, time.time(), jobs, in_use, final))

    def read_gauges(self):
        gauges = {"worker memory": (psutil.Process(self.workers[SURVIVOR].pid).memory_info().rss, MIB)}
        if self.redis:
            gauges["Redis memory"] = self.redis.client.info()["used_memory"], 384 * KIB
        else:
            # The counter file is allocated ahead of need, so a leak shows in its pages long before its size.
            databases = self.limiter.store._databases()
            pages = [databases.records.env.stat(), databases.counters.env.stat()]
            gauges["live pages"] = sum(stat["leaf_pages"] * stat["psize"] for stat in pages), 256 * KIB
        gauges["files"] = sum(path.stat().st_blocks * 512 for path in self.folder.rglob("*.mdb")), MIB
        for name, (size, slack) in gauges.items():
            self.ledger.write(Gauge(name, time.time(), size, slack))
