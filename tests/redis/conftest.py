import pytest

from caudal import Limiter
from tests.support.redis_servers import RedisServer, cluster


@pytest.fixture
def server():
    """A Redis of this test's own, to break."""
    with RedisServer() as running:
        yield running


@pytest.fixture(scope="module")
def shared_cluster():
    with cluster() as nodes:
        yield nodes


@pytest.fixture
def limiter_on(policy_file, tmp_path, monkeypatch):
    """Makes limiters on a URL and the server's clock. Those with the same `host` share a host store."""
    made = []

    def make(url, toml, timeout="10s", host="host", **options):
        monkeypatch.setenv("CAUDAL_HOST_STORE", str(tmp_path / host))
        made.append(Limiter(policy_file(f'store_timeout = "{timeout}"\n{toml}'), store=url, **options))
        return made[-1]

    yield make
    for limiter in made:
        limiter.close()
