import asyncio
import inspect
import json
import ssl
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from caudal import client
from tests.client.servers import Server, script
from tests.support.threads import in_a_thread

FACTORIES = [
    client.requests_session,
    client.httpx_client,
    client.httpx_async_client,
    client.httpx2_client,
    client.httpx2_async_client,
    client.aiohttp_session,
]
# httpx would load the system's certificates for every client, which is most of a test's time.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Answer(NamedTuple):
    status: int
    body: object


class Caller:
    """Any of the six clients, behind one blocking face."""

    def __init__(self, factory, runner, options):
        self.name, self.run = factory.__name__, runner.run
        self.is_httpx = self.name.startswith("httpx")
        self.is_async = "async" in self.name or "aiohttp" in self.name
        if self.is_httpx:
            options = {"follow_redirects": True, "verify": NO_CERTIFICATES, **options}
        self.client = self.run(_settled(lambda: factory(**options)))

    def get(self, url, **settings):
        return self.run(self.request("GET", url, **settings))

    def post(self, url, body=b"", **settings):
        return self.run(self.request("POST", url, **{"content" if self.is_httpx else "data": body}, **settings))

    def get_together(self, urls):
        async def gather():
            if self.is_async:
                return await asyncio.gather(*(self.request("GET", url) for url in urls))
            calls = (asyncio.to_thread(asyncio.run, self.request("GET", url)) for url in urls)
            return await asyncio.gather(*calls)

        return self.run(gather())

    async def request(self, method, url, **settings):
        response = await _settled(lambda: self.client.request(method, url, **settings))
        if hasattr(response, "status_code"):
            return Answer(response.status_code, json.loads(response.content))
        return Answer(response.status, await response.json())

    def wait_for_job(self, url, **settings):
        wait = client.wait_for_job_async if self.is_async else client.wait_for_job
        return self.run(_settled(lambda: wait(self.client, url, interval=0.005, **settings)))

    def close(self):
        self.run(_settled(getattr(self.client, "aclose", None) or self.client.close))


async def _settled(function):
    result = function()
    return await result if inspect.isawaitable(result) else result


@pytest.fixture(params=FACTORIES, ids=lambda factory: factory.__name__)
def connect(request):
    with asyncio.Runner() as runner, ExitStack() as stack:

        def connect(**options):
            caller = Caller(request.param, runner, options)
            stack.callback(caller.close)
            return caller

        yield connect


@pytest.fixture
def serve():
    """Starts a server for an application, or for a script of replies."""
    with ExitStack() as stack:
        yield lambda *app: stack.enter_context(in_a_thread(Server(app[0] if callable(app[0]) else script(*app))))
