import json
from typing import NamedTuple

import pytest

from caudal import Limiter
from caudal.cli import main

# Commands run on the real clock, so the windows are too long to end during a test.
POLICY = """
[identity]
client = { jwt_claim = "client_id", jwks_url = "https://id.example/jwks" }
key = { api_key_header = "X-Api-Key" }

[limits]
standard = { rate = "600/10years", per = "client", match = "/api/**", exclude = "/api/health" }
evidence = { rate = "60/10years", per = "client", match = "GET /api/v1/evidence/**" }
partners = { rate = "5/10years", per = "key", match = "/partners/**" }
tokens = { rate = "60/10years", per = "ip", match = "/connect/token" }

[jobs.assembly]
running = 2
per = ["workspace", "region"]
phases = [{ name = "upload", within = "8h" }, { name = "execution", within = "8h" }]

[plans.enterprise]
standard = 6000
evidence = 600
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def row(self, first_word):
        (row,) = [line.split() for line in self.out.splitlines() if line.split()[:1] == [first_word]]
        return row


@pytest.fixture
def caudal(capsys, tmp_path, monkeypatch):
    """Runs a command in this test's folder. The first argument is split at spaces, and the others are not."""
    monkeypatch.chdir(tmp_path)

    def run(command, *arguments):
        with pytest.raises(SystemExit) as ending:
            main([*command.split(), *map(str, arguments)])
        return Result(ending.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def app(policy_file, store, monkeypatch):
    """The application's limiter, on the store that commands reach."""
    monkeypatch.setenv("CAUDAL_STORE", store)
    with Limiter(policy_file(f'store_timeout = "10s"\n{POLICY}')) as limiter:
        yield limiter
