import uuid

import pytest

from caudal import Limiter, Policy
from caudal.testing import ManualClock

# 2027-01-15 08:00:00 UTC, a Friday.
START = 1_800_000_000


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in ("CAUDAL_STORE", "CAUDAL_HOST_STORE", "CAUDAL_POLICY", "CAUDAL_ADMIN_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture(params=["embedded"])
def store(request, tmp_path):
    """Where to keep things, as `store=` or CAUDAL_STORE takes it. A test that asks for it runs on each store."""
    return str(tmp_path / "store")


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
