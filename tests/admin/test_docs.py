"""The examples in docs/admin.md."""

import json
import logging

import prometheus_client
import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from tests.support.manual import IN_THIS_VENV, examples, run
from tests.support.processes import free_port, program, running

PAGE = "docs/admin.md"
POLICY = 'limits.standard = { rate = "1/10years", per = "client" }'


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("CAUDAL_ADMIN_TOKEN", "a-token-for-tests")


def test_the_commands_run(policy_file, tmp_path, monkeypatch):
    program("curl", "apt install curl")
    monkeypatch.setenv("no_proxy", "*")
    policy_file(POLICY)
    port = free_port()
    first, grant = examples(PAGE, "sh", {"9090": str(port), "9000": str(free_port())})
    _, serve, heavy_callers = first.splitlines()
    with running([*serve.split(), "--port", 0], port, IN_THIS_VENV, tmp_path):
        assert json.loads(run(heavy_callers, tmp_path)) == []
        assert json.loads(run(grant, tmp_path))["new"]["ceiling"] == 900


@pytest.mark.parametrize("store", ["embedded"], indirect=True)
def test_the_python_runs(limiter_for, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(prometheus_client, "REGISTRY", registry := prometheus_client.CollectorRegistry())
    caplog.set_level(logging.INFO)
    limiter, app = limiter_for(POLICY), Starlette()
    names = {"limiter": limiter, "app": app, "log": logging.getLogger("shop")}
    exec("\n".join(examples(PAGE, "python")), names)

    limiter.require("standard", client="acme")
    assert registry.get_sample_value("caudal_decisions_total", {"limit": "standard", "outcome": "allowed"}) == 1
    with TestClient(app, headers={"authorization": "Bearer a-token-for-tests"}) as client:
        assert client.get("/caudal/api/heavy-callers").json()[0]["subject"] == {"client": "acme"}
    with names["limiter"] as hooked:
        hooked.admit("standard", client="acme", cost=2)
    assert "('standard',) refused {'client': 'acme'}" in caplog.text
