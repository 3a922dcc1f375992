"""WebSockets through the gateway."""

import queue
import threading

import pytest
from websockets import ConnectionClosed
from websockets.sync.server import serve

from tests.server.rig import read_until, serving, upgrade
from tests.support.processes import free_port

POLICY = 'limits.all = { rate = "1000000/month", per = "ip", match = ["/**"] }'
closes = queue.Queue()


def converse(line):
    try:
        if line.request.path != "/echo":
            headers = line.request.headers
            line.send(
                f"{line.request.path} {headers['host']} {headers['x-forwarded-for']} {headers.get('cookie')}"
            )
        while (message := line.recv()) != "goodbye":
            line.send(message)
        line.close(4001, "as asked")
    except ConnectionClosed as closed:
        if closed.rcvd and closed.rcvd.code == 4002:
            closes.put(closed.rcvd.reason)


def redirect_some(line, request):
    if request.path != "/moved":
        return None
    response = line.respond(302, "see there")
    response.headers["Location"] = "/echo"
    return response


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    port = free_port()
    with serve(
        converse,
        "127.0.0.1",
        port,
        process_request=redirect_some,
        process_response=lambda line, request, response: response.headers.update({"Set-Cookie": "seen=1"}),
        select_subprotocol=lambda line, offered: offered[-1] if offered else None,
        max_size=None,
    ) as upstream:
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        with serving(tmp_path_factory.mktemp("ws"), POLICY, "--upstream", f"http://127.0.0.1:{port}") as server:
            yield server
            assert "Traceback" not in server.process.output()


def test_messages_keep_their_kind_and_order(gateway):
    with gateway.websocket("/echo", max_size=None) as line:
        for message in "café", b"\x00\xff", "", b"", bytes(3_000_000):
            line.send(message)
            assert line.recv(30) == message


def test_the_handshake_carries_headers_and_subprotocols_both_ways(gateway):
    headers = {"Cookie": "a=1", "X-Forwarded-For": "203.0.113.9"}
    with gateway.websocket("/room?x=1", subprotocols=["v1", "v2"], additional_headers=headers) as line:
        assert line.recv(30) == f"/room?x=1 127.0.0.1:{gateway.port} 127.0.0.1 a=1"
        assert line.subprotocol == "v2"
        assert line.response.headers["set-cookie"] == "seen=1"
        assert line.response.headers["ratelimit"].startswith('"all";r=')


def test_the_target_arrives_as_it_was_spelled(gateway):
    with gateway.connect() as line:
        line.sendall(upgrade("/a/../%2e;b//?q='"))
        assert read_until(line, b" shop.test").endswith(b"/a/../%2e;b//?q=' shop.test")


def test_either_side_hears_how_the_other_closed(gateway):
    with gateway.websocket("/echo") as line:
        line.send("goodbye")
        with pytest.raises(ConnectionClosed, match=r"4001 .* as asked"):
            line.recv(30)
    with gateway.websocket("/echo") as line:
        line.close(4002, "enough")
    assert closes.get(timeout=30) == "enough"


def test_a_denial_comes_back_whole_and_is_not_followed(gateway):
    answer = gateway.send(upgrade("/moved"))
    assert (answer.status, answer.headers["location"], answer.body) == (302, "/echo", b"see there")
