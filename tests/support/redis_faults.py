"""Steady traffic to break Redis under, and a relay that counts round trips and loses replies."""

import asyncio
import select
import socket
import socketserver
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from caudal.asgi import RateLimitMiddleware
from tests.support.processes import wait_until

TIMEOUT = "500ms"
LONGEST_WAIT_S = 2.0  # the timeout, and room for a busy machine
# No test runs across the end of a ten-year window.
POLICY = """
[limits.standard]
rate = "1000000/10y"
per = "ip"
match = ["/api"]
"""
ADDRESSES = [f"192.0.2.{number}" for number in range(1, 13)]


class Traffic:
    """One caller for each address: two in threads, the rest as requests through the ASGI middleware."""

    def __init__(self, limiter):
        self.limiter = limiter
        self.shared, self.degraded = Counter(), Counter()  # admissions, by address
        self.statuses = set()
        self.longest_wait_s = 0
        self.free_requests = 0  # to a route with no limit
        self._app = RateLimitMiddleware(_say_ok, limiter=limiter)
        limiter.watch(self._count)

    def __enter__(self):
        self._stopping = False
        self._threads = ThreadPoolExecutor(3)
        self._callers = [self._threads.submit(self._call, address) for address in ADDRESSES[:2]]
        self._callers.append(self._threads.submit(asyncio.run, self._browse()))
        try:
            self.wait_for(self.shared)
        except BaseException:
            self._stopping = True
            raise
        return self

    def __exit__(self, *_):
        self._stopping = True
        self._threads.shutdown()
        for caller in self._callers:
            caller.result()
        assert self.statuses == {200}
        assert self.longest_wait_s < LONGEST_WAIT_S

    def wait_for(self, counts, addresses=ADDRESSES):
        """Until each of these callers has had a few more such decisions."""
        goals = {address: counts[address] + 3 for address in addresses}
        wait_until(
            lambda: (
                any(caller.done() and not caller.result() for caller in self._callers)
                or all(counts[address] >= goal for address, goal in goals.items())
            ),
            what="the traffic",
        )

    def overcharges(self):
        """For each caller, what Redis counted beyond the admissions that it reported."""
        usage = {address: self.limiter.usage(ip=address)["standard"] for address in ADDRESSES}
        assert not any(each.degraded for each in usage.values())
        return {usage[address].used - self.shared[address] for address in ADDRESSES}

    def _count(self, decision):
        (self.degraded if decision.degraded else self.shared)[decision.subject.get("ip")] += 1

    @contextmanager
    def _timed(self):
        start = time.monotonic()
        yield
        self.longest_wait_s = max(self.longest_wait_s, time.monotonic() - start)

    def _call(self, address):
        while not self._stopping:
            with self._timed():
                self.limiter.require("standard", ip=address)
            time.sleep(0.005)

    async def _browse(self):
        async def send(message):
            if "status" in message:
                self.statuses.add(message["status"])

        async def visit(address, path):
            while not self._stopping:
                scope = {"type": "http", "method": "GET", "path": path, "headers": [], "client": (address, 1)}
                with self._timed():
                    await self._app(scope, None, send)
                self.free_requests += path == "/free"
                await asyncio.sleep(0.005)

        await asyncio.gather(visit(ADDRESSES[0], "/free"), *(visit(address, "/api") for address in ADDRESSES[2:]))


async def _say_ok(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b"ok"})


def counters_without_expiry(server):
    names = [name for kind in "cs" for name in server.client.scan_iter(f"caudal:*}}{kind}:*")]
    assert names
    return [name for name in names if server.client.pttl(name) == -1]


@contextmanager
def relay(server):
    """Yields a relay with `.url` and `.trips`. Set `.lose_replies` to hang up in place of that many."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", server.port)) as upstream, suppress(OSError):
                answered = True
                while True:
                    source = select.select([self.request, upstream], [], [])[0][0]
                    if not (data := source.recv(1 << 20)):
                        return
                    if source is self.request:
                        middle.trips += answered
                        answered = False
                        upstream.sendall(data)
                    elif middle.lose_replies > 0:
                        middle.lose_replies -= 1
                        return
                    else:
                        answered = True
                        self.request.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as middle:
        middle.daemon_threads, middle.trips, middle.lose_replies = True, 0, 0
        middle.url = f"redis://127.0.0.1:{middle.server_address[1]}"
        threading.Thread(target=middle.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield middle
        finally:
            middle.shutdown()
