from contextlib import ExitStack

import pytest

from caudal import Limiter
from examples.launch import assembly_api
from tests.support.redis_servers import RedisServer


@pytest.fixture(scope="module", params=["embedded", "redis"])
def assembly_server(request):
    """The policy as shipped, but for the advice at the cap, which the SDKs really wait out."""
    edits = {'retry_after = "5s"': 'retry_after = "2s"'}
    # A machine that stalls must not look like a Redis that is down.
    edits["[limits.creations]"] = 'store_timeout = "10s"\n[limits.creations]'
    with ExitStack() as stack:
        store = stack.enter_context(RedisServer()).url if request.param == "redis" else None
        yield stack.enter_context(assembly_api(edits=edits, store=store))


@pytest.fixture
def assembly_limiter(assembly_server):
    """An operator's view of the server's store."""
    with Limiter(assembly_server.policy, store=assembly_server.store) as limiter:
        yield limiter
