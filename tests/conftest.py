import os
import uuid

import pytest

from caudal import Limiter, Policy
from caudal.testing import ManualClock
from tests.support.redis_servers import RedisServer

# 2027-01-15 08:00:00 UTC, a Friday.
START = 1_800_000_000


def _fail_if_skipped_under_ci(report):
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"Nothing may be skipped under CI. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_under_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped_under_ci((yield))


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in ("CAUDAL_STORE", "CAUDAL_HOST_STORE", "CAUDAL_POLICY", "CAUDAL_ADMIN_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture(scope="session")
def shared_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["embedded", "redis"])
def store(request, tmp_path):
    """Where to keep things, as `store=` or CAUDAL_STORE takes it. A test that asks for it runs on each store."""
    if request.param == "embedded":
        return str(tmp_path / "store")
    server = request.getfixturevalue("shared_redis")
    server.client.flushall()
    return server.url


@pytest.fixture
def policy_file(tmp_path):
    """Writes this test's caudal.toml, in a namespace of its own."""
    namespace = uuid.uuid4().hex

    def write(toml):
        path = tmp_path / "caudal.toml"
        path.write_text(f'namespace = "{namespace}"\n{toml}')
        return path

    return write


@pytest.fixture
def limiter_for(store, clock, policy_file):
    """Makes limiters from TOML, on each store and on the manual clock. All in one test share their counts."""
    made = []

    def make(toml, **options):
        made.append(Limiter(Policy.load(policy_file(toml)), **{"store": store, "clock": clock} | options))
        return made[-1]

    yield make
    for limiter in made:
        limiter.close()
