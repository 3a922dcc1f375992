import asyncio
import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import aiohttp
import pytest

from tests.support.processes import free_port, running, wait_until

POLICY = """
store_timeout = "20s"
[limits.standard]
rate = "600/minute"
per = "ip"
match = ["/api/**"]
"""
GUNICORN = "gunicorn tests.workers.apps:wsgi --workers 4 --bind 127.0.0.1:{port}"
SERVERS = {
    "uvicorn": "uvicorn tests.workers.apps:asgi --workers 4 --port {port} --lifespan off --no-access-log",
    "gunicorn": GUNICORN,
    "gunicorn-preload-threads": GUNICORN + " --preload --threads 4",
}


@contextmanager
def serving(server, env, root):
    port = free_port()
    with running([sys.executable, "-m", *SERVERS[server].format(port=port).split()], port, env, root):
        url, workers = f"http://127.0.0.1:{port}", set()
        wait_until(
            lambda: workers.update(body for _, body in storm(url, 40)) or len(workers) == 4, 90, "four workers"
        )
        yield url


def storm(url, requests, headers=lambda number: {}):
    async def send_all():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=100, force_close=True)) as session:

            async def send(number):
                async with session.get(url, headers=headers(number)) as reply:
                    return reply.status, await reply.text()

            return await asyncio.gather(*map(send, range(requests)))

    return asyncio.run(send_all())


@pytest.mark.parametrize("server", SERVERS)
def test_3000_requests_on_four_workers_admit_exactly_600_and_a_raise_100_more(
    server, policy_file, store, pytestconfig
):
    policy = policy_file(POLICY)

    def forged(number):
        return {"X-Forwarded-For": f"203.0.{number // 250}.{number % 250}" + ":4711" * (number % 2)}

    env = {"CAUDAL_POLICY": str(policy), "CAUDAL_STORE": store}
    with serving(server, env, pytestconfig.rootpath) as url:
        replies = storm(f"{url}/api/x", 3000, forged)
        assert Counter(status for status, _ in replies) == {200: 600, 429: 2400}
        assert len({pid for status, pid in replies if status == 200}) > 1
        grant = ["-m", "caudal", "grant", "standard", "700", "ip=127.0.0.1"]
        subprocess.run([sys.executable, *grant], check=True, env=os.environ | env)
        assert Counter(status for status, _ in storm(f"{url}/api/x", 500)) == {200: 100, 429: 400}
