"""Each trigger trips by itself on real sockets, leaves another address alone, and clears by itself."""

import json
import socket
import time
from contextlib import ExitStack

import pytest

from caudal.server.connections import MOST_REFUSED
from tests.server.rig import NEIGHBOUR, answer_on, get, is_closed, serving, upgrade
from tests.support.processes import wait_until

APP = "--app", "tests.server.apps:plain"


def assert_is_flood_refusal(answer, words):
    body = json.loads(answer.body)
    assert (answer.status, body["error"], body["hostname"]) == (429, "429 Too Many Requests", socket.gethostname())
    assert words in body["message"]


def hold_open(stack, server, source="127.0.0.1"):
    line = stack.enter_context(server.connect(source))
    line.sendall(get("/stream"))
    assert line.recv(12) == b"HTTP/1.1 200"
    return line


@pytest.mark.parametrize(
    ("trigger", "path", "words"),
    [
        ("connection_rate", "/", "connections were opened"),
        ("request_rate", "/", "requests came"),
        ("error_rate", "/missing", "ended in errors"),
    ],
)
def test_a_rate_trips_spares_the_neighbour_and_clears(tmp_path, trigger, path, words):
    with serving(tmp_path, f'guard.{trigger} = "10/1s"', *APP) as server:
        answers = [server.get(path) for _ in range(40)]
        assert 429 not in [answer.status for answer in answers[:10]]
        assert_is_flood_refusal(answers[-1], words)
        assert server.get(source=NEIGHBOUR).status == 200
        time.sleep(int(answers[-1].headers["retry-after"]))
        assert server.get().status == 200


def test_open_connections_trip_across_workers_spare_the_neighbour_and_clear(tmp_path):
    with serving(tmp_path, "guard.connections = 8", *APP, "--workers", 2) as server, ExitStack() as stack:
        held = [hold_open(stack, server) for _ in range(8)]
        for _ in range(10):
            refusal = server.get()
            assert_is_flood_refusal(refusal, "connections are open")
            assert refusal.will_close
        assert_is_flood_refusal(server.send(upgrade("/")), "connections are open")
        assert server.get(source=NEIGHBOUR).status == 200
        held[0].close()
        assert wait_until(lambda: server.get().status == 200, 10)


def test_the_connection_rate_counts_connections_and_not_requests(tmp_path):
    with serving(tmp_path, 'guard.connection_rate = "3/hour"', *APP, "--workers", 2) as server:
        server.connect().close()
        with server.connect() as line:
            for _ in range(10):
                line.sendall(get())
                assert answer_on(line).status == 200
        server.connect().close()
        assert wait_until(lambda: server.get().status == 429, 10)
        waits = [int(server.get().headers["retry-after"]) for _ in range(10)]
        assert waits[-1] > waits[0]  # refused connections count too


@pytest.fixture(scope="module")
def one_each(tmp_path_factory):
    policy = f'trusted_proxies = ["{NEIGHBOUR}"]\nexempt = ["127.0.0.3"]\nguard.connections = 1'
    with serving(tmp_path_factory.mktemp("guard"), policy, *APP) as server:
        yield server


@pytest.mark.parametrize("source", [NEIGHBOUR, "127.0.0.3"], ids=["trusted", "exempt"])
def test_proxies_and_exempt_callers_may_open_any_number(one_each, source):
    with ExitStack() as stack:
        hold_open(stack, one_each, source)
        assert one_each.get(source=source).status == 200


def test_a_refused_connection_counts_while_it_is_open(one_each):
    with one_each.connect("127.0.0.4") as admitted, one_each.connect("127.0.0.4"):
        admitted.shutdown(socket.SHUT_WR)
        assert is_closed(admitted)
        assert one_each.get(source="127.0.0.4").status == 429
    assert wait_until(lambda: one_each.get(source="127.0.0.4").status == 200, 10)


def test_a_flood_of_idle_connections_is_closed_unanswered(one_each):
    with ExitStack() as stack:
        *_, last_kept, surplus = [
            stack.enter_context(one_each.connect("127.0.0.5")) for _ in range(MOST_REFUSED + 2)
        ]
        assert is_closed(surplus)
        last_kept.sendall(get())
        assert answer_on(last_kept).status == 429


def test_a_websocket_counts_until_it_ends(one_each):
    with one_each.websocket("/"):
        assert one_each.get().status == 429
    assert wait_until(lambda: one_each.get().status == 200, 10)
