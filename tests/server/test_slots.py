"""However a request ends on a real server, its slot and its connection stop counting."""

import os
import re
import signal
import sys

import pytest

from caudal import Limiter
from tests.server.rig import ROOT, get, read_until, serving, upgrade
from tests.support.processes import free_port, running, wait_until

APP = "tests.server.apps:plain"
POLICY = """
limits.work = { concurrent = 1, per = "ip", match = ["/work/**"] }
guard.connections = 2
"""
SOONER_THAN_EXPIRY_S = 8


@pytest.fixture(scope="module", params=["--app", "--upstream"])
def server(request, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("slots"), free_port()
    if request.param == "--app":
        with serving(folder, POLICY, "--app", APP) as server:
            yield server
    else:
        with (
            running([sys.executable, "-m", "uvicorn", APP, "--port", port], port, cwd=ROOT),
            serving(folder, POLICY, "--upstream", f"http://127.0.0.1:{port}") as server,
        ):
            yield server


def all_is_free(server):
    """The one slot, and both connections."""
    with server.connect():
        return server.get("/work/quick").status == 200


@pytest.fixture
def held(server):
    """How many slots and connections the server's store counts. A test starts with none."""
    with Limiter(server.policy) as limiter:

        def count():
            return sum(holders for _, holders in limiter.store.scan_leases(b""))

        wait_until(lambda: not count())
        yield count


@pytest.mark.parametrize(
    "sent",
    [
        get("/work/stream"),
        get("/work/stream") + get("/"),
        get("/work/hang"),
        upgrade("/work/hang"),
        upgrade("/work/chat"),
    ],
    ids=["stream", "pipelined", "unanswered", "mid-handshake", "websocket"],
)
def test_a_disconnect_leaks_nothing(server, held, sent):
    with server.connect() as line:
        line.sendall(sent)
        wait_until(lambda: held() == 2)
        assert b"Limit reached: work" in server.get("/work/quick").body
    wait_until(lambda: not held(), SOONER_THAN_EXPIRY_S)
    assert all_is_free(server)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (get("/work/raise"), 500),
        (get("/work/cancel"), 500),
        (upgrade("/work/raise"), 500),
        (upgrade("/work/deny"), 403),
        (upgrade("/work/chat", key=b"short"), 400),
    ],
    ids=["exception", "cancelled", "handshake-raises", "handshake-denied", "handshake-malformed"],
)
def test_a_failure_leaks_nothing(server, held, sent, status):
    assert server.send(sent).status == status
    wait_until(lambda: not held(), SOONER_THAN_EXPIRY_S)
    assert all_is_free(server)


def test_a_killed_worker_leaks_nothing_while_a_live_one_keeps_its_slots(tmp_path):
    with serving(tmp_path, POLICY, "--app", APP, "--workers", 2) as server:

        def stream(source):
            line = server.connect(source)
            line.sendall(get("/work/stream"))
            return line, int(re.search(rb"pid (\d+);", read_until(line, b"pid ") + read_until(line, b";"))[1])

        survivor, surviving_pid = stream("127.0.0.2")
        os.kill(surviving_pid, signal.SIGSTOP)  # so that the other worker takes the next
        doomed, doomed_pid = stream("127.0.0.1")
        with survivor, doomed:
            os.kill(surviving_pid, signal.SIGCONT)
            os.kill(doomed_pid, signal.SIGKILL)
            assert b"Limit reached: work" in server.get("/work/quick").body
            assert wait_until(lambda: all_is_free(server), 40)
            assert b"Limit reached: work" in server.get("/work/quick", "127.0.0.2").body
        assert server.logs(f"Worker {doomed_pid} ended")
