"""A million keys, 100,000 jobs, and start-up: `python -m bench.scale`."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import repeat
from pathlib import Path
from statistics import median
from time import thread_time_ns

from bench.sides import with_throttled
from bench.turns import percentile_us, print_table, take_turns, time_each
from caudal import Jobs, Limit, Limiter, Policy
from caudal.testing import ManualClock
from tests.support.redis_servers import RedisServer

MILLION = 1_000_000
SCATTER = 387_413  # it shares no factor with a million, so every id still comes once
MIB = 1 << 20


def private_mib() -> float:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) / 1024


def clients(generation: str, stride: int = 1):
    """With a stride of 1 they come in order, which leaves a B-tree's pages half empty."""
    return (f"{generation}-{number * stride % MILLION}" for number in range(MILLION))


def million_keys(title: str, stride: int) -> list[object]:
    clock, most_cpu_ns = ManualClock(), 0
    policy = Policy(limits={"standard": Limit(rate="600/minute", per="client")})

    def admit(client: str) -> None:
        nonlocal most_cpu_ns
        start_ns = thread_time_ns()
        limiter.admit("standard", client=client)
        most_cpu_ns = max(most_cpu_ns, thread_time_ns() - start_ns)

    with tempfile.TemporaryDirectory() as folder, Limiter(policy, store=folder, clock=clock) as limiter:
        before = private_mib()
        for client in clients("client", stride):
            limiter.admit("standard", client=client)
        shared = sum(file.stat().st_blocks * 512 for file in Path(folder).rglob("*")) / MIB
        own = private_mib() - before
        clock.advance(180)
        times_ns = time_each(admit, clients("newcomer", stride))
    slowest = [f"{time_ns / 1e6:.1f}" for time_ns in (max(times_ns), most_cpu_ns)]
    return [title, f"{shared:.0f}", f"{own:.0f}", f"{percentile_us(times_ns, 99):.0f}", *slowest]


def million_keys_in_a_peer() -> list[object]:
    call, before = with_throttled(None), private_mib()
    for client in clients("client"):
        call(client)
    return ["throttled-py, one process", 0, f"{private_mib() - before:.0f}", "-", "-", "-"]


def starting_jobs(title: str, store: str) -> list[object]:
    kind = Jobs(running=MILLION, per="workspace", phases=[{"name": "run", "within": "8h"}])

    def start_and_finish(limiter: Limiter, workspace: str) -> None:
        limiter.jobs.finish(limiter.jobs.start("assembly", workspace=workspace).id)

    sides = {}
    for running in (100, 100_000):
        limiter = Limiter(
            Policy(namespace=f"jobs-{running}", store_timeout="30s", jobs={"assembly": kind}), store=store
        )
        for _ in range(running):
            limiter.jobs.start("assembly", workspace="acme")
        sides[running] = partial(start_and_finish, limiter)
    few, many = take_turns(sides, lambda: repeat("acme")).values()
    return [title, few, many, f"{many.mean_us / few.mean_us:.2f}"]


def start_up(folder: str) -> list[list[object]]:
    # With bytecode cached, as it is in any installed package.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}

    def milliseconds(*arguments: str) -> float:
        run = partial(subprocess.run, cwd=folder, env=env, check=True, capture_output=True)
        return median(time_each(run, repeat([sys.executable, *arguments], 9))) / 1e6

    subprocess.run([sys.executable, "-m", "caudal", "init"], cwd=folder, check=True, capture_output=True)
    bare = milliseconds("-c", "")
    imports = ["import caudal", "from caudal import Limiter", "import limits", "import throttled"]
    commands = {code: ["-c", code] for code in imports} | {"caudal check": ["-m", "caudal", "check"]}
    return [[f"`{title}`", f"{milliseconds(*command) - bare:.0f}"] for title, command in commands.items()]


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        print_table(
            "A million live keys, then a million new ones while those expire.",
            [
                "",
                "MiB for the host",
                "MiB for each worker",
                "99th percentile in expiry, µs",
                "Slowest in expiry, ms",
                "Most CPU time in one, ms",
            ],
            [
                pool.apply(million_keys, ["Caudal, ids in order", 1]),
                pool.apply(million_keys, ["Caudal, ids scattered", SCATTER]),
                pool.apply(million_keys_in_a_peer),
            ],
        )
    with tempfile.TemporaryDirectory() as folder, RedisServer() as server:
        print_table(
            "Starting and finishing a job, in µs (99th percentile).",
            ["", "100 running", "100,000 running", "Ratio"],
            (starting_jobs(title, store) for title, store in {"Embedded": folder, "Redis": server.url}.items()),
        )
        print_table("Start-up, in ms on top of Python's own.", ["", "ms"], start_up(folder))


if __name__ == "__main__":
    main()
