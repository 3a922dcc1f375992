"""One worker's traffic, until it is killed: `python -m tests.soak.worker FOLDER NUMBER`."""

import asyncio
import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from random import choice, expovariate, random, uniform

from caudal import JobNotFound, Limiter, Refused, StoreUnavailable
from tests.soak.ledger import JOB_LIFE_S, RATE, Ledger

WORKERS = 4
SURVIVOR = 0  # never killed, so that its memory tells a story
CLIENTS = [f"client-{number}" for number in range(WORKERS)]
RUSH_S = 0.1
CACHED_CALLERS = 20_000  # more than a limiter keeps
BANNED = "192.0.2.1"


class Worker:
    def __init__(self, folder, number):
        self.limiter = Limiter(folder / "caudal.toml")
        self.ledger = Ledger(folder / "ledger.jsonl")
        self.number = number

    async def run(self):
        if self.number == SURVIVOR:
            self.fill_caches()
        per_second = {self.call: 8, self.visit: 8, self.smooth: 1.2, self.hold: 2, self.job: 1.5, self.grant: 0.1}
        async with asyncio.TaskGroup() as tasks:
            for activity, rate in per_second.items():
                tasks.create_task(self.repeat(activity, rate, tasks))
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGUSR1, lambda: tasks.create_task(self.rush(tasks)))
            print("ready", flush=True)

    def fill_caches(self):
        """They are bounded, but while they fill they look like a leak. Banned calls leave nothing in the store."""
        self.limiter.ban(ip=BANNED)
        for _ in range(CACHED_CALLERS):
            self.limiter.admit("calls", client=stranger(), ip=BANNED)

    async def rush(self, tasks):
        """Call without a pause, so that the fault which is about to come lands in the middle of one."""
        ends_at = time.monotonic() + RUSH_S
        while time.monotonic() < ends_at:
            if random() < 0.1:
                tasks.create_task(choice([self.smooth, self.hold, self.job])())
            await self.call()

    async def repeat(self, activity, per_second, tasks):
        while True:
            await asyncio.sleep(expovariate(per_second))
            task = tasks.create_task(activity())
            if activity == self.grant:  # one at a time, so that the audit knows their order
                await task

    async def call(self, client=None):
        with self.recorded("rate", client or choice(CLIENTS)) as call:
            decision = await either_way(self.limiter, "admit", "calls", client=call.client)
            call.answer = answer_of(decision)
            if not decision.degraded:
                call.window_end = decision.outcome.states[0][0] / 1e6
                call.ceiling = decision.ceilings["calls"]

    async def smooth(self):
        with self.recorded(limit := choice(["sliding", "bucket"]), CLIENTS[0]) as call:
            call.answer = answer_of(await either_way(self.limiter, "admit", limit, client=call.client))

    async def visit(self):
        """A caller who never returns, and leaves a key to expire."""
        await self.call(stranger())

    async def grant(self):
        with self.recorded("grant", CLIENTS[self.number], ceiling=choice(range(RATE // 2, 2 * RATE))) as call:
            await either_way(self.limiter, "grant", "calls", call.ceiling, client=call.client)

    async def hold(self):
        client, held = choice(CLIENTS), None
        hold, is_async = self.limiter.hold("exports", client=client), random() < 0.5
        with self.recorded("hold", client) as call:
            held = await (hold.__aenter__() if is_async else asyncio.to_thread(hold.__enter__))
            call.answer = answer_of(held)
        if held:
            await asyncio.sleep(20 if random() < 0.01 else uniform(0, 1))  # a few outlast an unrenewed lease
            with self.recorded("release", client, slot=call.id):
                await (hold.__aexit__() if is_async else asyncio.to_thread(hold.__exit__))

    async def job(self):
        with self.recorded("start", choice(CLIENTS)) as start:
            await either_way(self.limiter.jobs, "start", "work", id=start.id, client=start.client)
        if start.answer == "yes" and random() < 0.9:  # the rest are left to expire
            await asyncio.sleep(uniform(0, 1.1 * JOB_LIFE_S))
            with self.recorded("end", start.client, slot=start.id) as end:
                end.state = (await either_way(self.limiter.jobs, choice(["finish", "cancel"]), start.id)).state

    @contextmanager
    def recorded(self, action, client, **details):
        with self.ledger.call(action, client, self.number, **details) as call:
            try:
                yield call
                call.answer = call.answer or "yes"
            except Refused as refusal:
                call.answer = answer_of(refusal.decision)
            except JobNotFound:
                call.answer = "missing"
            except StoreUnavailable:
                call.answer = "unavailable"


def either_way(owner, method, *arguments, **keywords):
    if random() < 0.5:
        return getattr(owner, f"{method}_async")(*arguments, **keywords)
    return asyncio.to_thread(getattr(owner, method), *arguments, **keywords)


def answer_of(decision):
    return "unavailable" if decision.degraded else "yes" if decision else "no"


def stranger():
    return f"stranger-{os.urandom(8).hex()}"


if __name__ == "__main__":
    asyncio.run(Worker(Path(sys.argv[1]), int(sys.argv[2])).run())
