"""`caudal serve --decide` at the wire, where a plain yes takes a shorter way than other answers."""

import itertools
import re
import time

import pytest

from caudal import Limiter, StoreFault
from caudal.server.connections import Ticket
from caudal.server.decide import DecisionService
from caudal.server.decide_protocol import DecisionProtocol
from tests.server.rig import Server, answer_on, get, is_closed, serving
from tests.support.threads import serving_asgi

POLICY = """
trusted_proxies = ["127.0.0.1"]
limits.calls = { rate = "2/month", per = "ip", match = ["/limited"] }
limits.plenty = { rate = "1000/month", per = "ip", match = ["/plenty"] }
"""
callers = (b"192.0.2.%d" % number for number in itertools.count(1))


def question(caller, uri=b"/limited", more=b""):
    return get(
        "/", b"x-forwarded-method: GET\r\nx-forwarded-uri: %b\r\nx-forwarded-for: %b\r\n%b" % (uri, caller, more)
    )


@pytest.fixture(scope="module", params=["embedded", "redis"])
def server(request, tmp_path_factory):
    store = request.getfixturevalue("shared_redis").url if request.param == "redis" else ""
    with serving(tmp_path_factory.mktemp("decide"), POLICY, "--decide", env={"CAUDAL_STORE": store}) as server:
        yield server
        assert "Traceback" not in server.process.output()


def test_pipelined_answers_keep_their_order_and_each_is_charged_once(server):
    caller = next(callers)
    uris = [b"/limited", b"/free", b"/limited", b"/limited", b"/free", b""]
    last = question(caller, b"/free", b"connection: close\r\n")
    with server.connect() as line, line.makefile("rb") as answers:
        line.sendall(b"".join([question(caller, uri) for uri in uris]) + last)
        received = answers.read()
    assert re.findall(rb"HTTP/1.1 (\d+)", received) == b"200 200 200 429 200 400 200".split()
    assert re.findall(rb'"calls";r=(\d)', received) == [b"1", b"0", b"0"]


def test_a_yes_has_the_same_headers_whichever_way_it_goes(server):
    short, usual = (server.send(question(next(callers), more=more)) for more in (b"", b"connection: close\r\n"))
    assert sorted([*short.headers, "connection"]) == sorted(usual.headers)
    assert short.headers["ratelimit-policy"] == usual.headers["ratelimit-policy"]


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (b"content-length: 200000\r\n", b"x" * 200_000),
        (b"transfer-encoding: chunked\r\n", b"2\r\nhi\r\n0\r\nx-trailer: 1\r\n\r\n"),
        (b"connection: upgrade\r\nupgrade: h2c\r\n", b""),
    ],
    ids=["long body", "chunks", "h2c"],
)
def test_an_odd_question_is_charged_once_and_the_connection_goes_on(server, headers, body):
    caller = next(callers)
    with server.connect() as line:
        for left in (1, 0):
            line.sendall(question(caller, more=headers) + body)
            assert answer_on(line).headers["ratelimit"].startswith(f'"calls";r={left};')


@pytest.mark.parametrize("target", [b"/caf\xc3\xa9", b"http://", b"http://host"])
def test_a_url_that_uvicorn_cannot_read_gets_an_answer(server, target):
    assert server.send(b"GET %b HTTP/1.1\r\nhost: shop.test\r\n\r\n" % target).status == 400


def test_many_pipelined_answers_keep_their_order(server):
    with server.connect() as line, line.makefile("rb") as answers:
        line.sendall(question(next(callers), b"/plenty") * 200)
        left = [int(re.search(rb";r=(\d+)", b"".join(iter(answers.readline, b"\r\n")))[1]) for _ in range(200)]
    assert left == list(range(999, 799, -1))


def test_a_caller_may_name_the_proxys_own_socket(server):
    with server.connect() as line:
        line.sendall(question(b"127.0.0.1:%d, %b" % (line.getsockname()[1], next(callers))))
        assert answer_on(line).status == 200


@pytest.fixture
def in_process(policy_file):
    with Limiter(policy_file(POLICY), store="memory://") as limiter:

        def protocol(config, server_state, app_state, _loop):
            config.timeout_keep_alive = 0.2
            return DecisionProtocol(config, server_state, app_state, 2, DecisionService(limiter), Ticket())

        with serving_asgi(lambda *_: None, http=protocol) as port:
            yield limiter, Server(None, port, None)


def test_an_idle_connection_is_closed_after_a_yes(in_process):
    with in_process[1].connect() as line:
        line.sendall(question(next(callers)))
        assert answer_on(line).status == 200
        assert is_closed(line)


def test_a_question_that_has_begun_gets_the_header_timeout_and_no_more(in_process):
    asked = question(next(callers))
    with in_process[1].connect() as line:
        line.sendall(asked + asked[:20])
        assert answer_on(line).status == 200
        time.sleep(0.4)
        line.sendall(asked[20:] + asked[:20])
        assert answer_on(line).status == 200
        assert is_closed(line)


def test_a_broken_store_is_a_500_and_not_a_bad_request(in_process, monkeypatch):
    limiter, server = in_process

    def fail(_):
        raise StoreFault("The disk is gone.")

    monkeypatch.setattr(limiter.store, "apply", fail)
    assert server.send(question(next(callers))).status == 500
