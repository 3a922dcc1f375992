"""What crosses the gateway, byte for byte, and what it says when the upstream fails."""

import gzip
import http.client
import json
import queue
import re
import socket
import struct
import threading
import time
from contextlib import suppress

import pytest

from tests.server.rig import (
    NEIGHBOUR,
    OK,
    ScriptedUpstream,
    answer_on,
    get,
    head_on,
    is_closed,
    read_until,
    resident_bytes,
    serving,
    upgrade,
)
from tests.support.processes import free_port, wait_until

POLICY = f"""
trusted_proxies = ["{NEIGHBOUR}"]
identity.client = {{ header = "X-Client-Id" }}
limits.all = {{ rate = "1000000/month", per = "ip", match = ["/**"] }}
limits.once = {{ rate = "1/month", per = "ip", match = ["/once"] }}
"""
MIB = 1 << 20
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
EVENTS = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"


@pytest.fixture(scope="module")
def shared_upstream():
    with ScriptedUpstream() as upstream:
        yield upstream


@pytest.fixture
def upstream(shared_upstream):
    shared_upstream.heads.clear()
    shared_upstream.answer_with(OK)
    return shared_upstream


@pytest.fixture(scope="module")
def gateway(shared_upstream, tmp_path_factory):
    nowhere = f"http://127.0.0.1:{free_port()}"
    proxies = dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy"), nowhere) | {"no_proxy": ""}
    folder = tmp_path_factory.mktemp("gateway")
    with serving(folder, POLICY, "--upstream", shared_upstream.url, env=proxies) as server:
        yield server
        assert "Traceback" not in server.process.output()


@pytest.fixture(scope="module")
def impatient(shared_upstream, tmp_path_factory):
    timeouts = "--stall-timeout", 1, "--header-timeout", 1
    with serving(
        tmp_path_factory.mktemp("gateway"), POLICY, "--upstream", shared_upstream.url, *timeouts
    ) as server:
        yield server
        assert "Traceback" not in server.process.output()


def lines_of(head):
    return head.split(b"\r\n")[1:-2]


def post(headers, body=b"", method=b"POST"):
    return b"%b / HTTP/1.1\r\nhost: shop.test\r\n%b\r\n\r\n%b" % (method, headers, body)


def echo_body(line, head):
    if length := re.search(rb"content-length: (\d+)", head):
        body = line.recv(int(length[1]), socket.MSG_WAITALL)
        line.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
    else:
        line.sendall(CHUNKED + read_until(line, b"0\r\n\r\n"))


@pytest.mark.parametrize(
    "target", ["/a/../b", "//a//b/", "/%2e%2E/a%2Fb%zz", "/a\\b;c=d", "/{a}|^`?q='\"<&q=%20+", "//elsewhere.test/"]
)
def test_the_target_arrives_as_it_was_spelled(gateway, upstream, target):
    assert gateway.get(target).status == 200
    assert upstream.heads[0].startswith(f"GET {target} HTTP/1.1\r\n".encode())


def test_a_refused_request_never_reaches_the_upstream_however_it_is_spelled(gateway, upstream):
    targets = ["/once", "/once", "/a/../once", "/%6fnce/", "/once#x", "http://shop.test/once"]
    assert [gateway.get(target).status for target in targets] == [200, 429, 429, 429, 429, 429]
    assert gateway.send(upgrade("/once")).status == 429
    assert len(upstream.heads) == 1


def test_hop_by_hop_headers_stop_and_only_forwarding_ones_are_added(gateway, upstream):
    hops = b"connection: x-hop\r\nx-hop: 1\r\nkeep-alive: 5\r\nte: trailers\r\nproxy-authorization: x\r\n"
    gateway.get(headers=hops + b"cookie: a=caf\xe9\r\ncookie: b=2\r\n")
    assert lines_of(upstream.heads[0]) == [
        b"host: shop.test",
        b"cookie: a=caf\xe9",
        b"cookie: b=2",
        b"x-forwarded-for: 127.0.0.1",
        b"x-forwarded-proto: http",
        b"x-forwarded-host: shop.test",
    ]


def test_only_a_trusted_proxy_may_say_who_is_calling(gateway, upstream):
    claims = (
        b"x-forwarded-for: 203.0.113.9\r\nx-forwarded-for: 10.0.0.1\r\nx-forwarded-proto: https\r\n"
        b"forwarded: for=10.0.0.1\r\nx_real_ip: 203.0.113.9\r\nx-client-id: acme\r\n"
    )
    gateway.get()
    gateway.get(headers=claims)
    gateway.get(headers=claims, source=NEIGHBOUR)
    honest, forged, proxied = upstream.heads
    assert forged == honest
    assert sorted(lines_of(proxied)) == [
        b"forwarded: for=10.0.0.1, for=127.0.0.2",
        b"host: shop.test",
        b"x-client-id: acme",
        b"x-forwarded-for: 203.0.113.9, 10.0.0.1, 127.0.0.2",
        b"x-forwarded-host: shop.test",
        b"x-forwarded-proto: https",
        b"x_real_ip: 203.0.113.9",
    ]


def test_bodies_cookies_and_redirects_come_back_untouched(gateway, upstream):
    packed = gzip.compress(b"moved")
    upstream.answer_with(
        b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 302 Found\r\nLocation: /caf\xc3\xa9\r\nSet-Cookie: a=\xe9\r\n"
        b"Set-Cookie: b=2\r\nConnection: X-Hop\r\nX-Hop: 1\r\nContent-Encoding: gzip\r\n"
        b"Content-Length: %d\r\n\r\n%b" % (len(packed), packed)
    )
    answer = gateway.get()
    assert (answer.status, answer.body) == (302, packed)
    assert answer.headers["location"] == "/caf\xc3\xa9"
    assert answer.headers.get_all("set-cookie") == ["a=\xe9", "b=2"]
    assert "x-hop" not in answer.headers
    assert answer.headers["ratelimit"].startswith('"all";r=')
    gateway.get()
    assert upstream.heads == [upstream.heads[0]] * 2  # nothing followed, and no cookie kept


@pytest.mark.parametrize(("method", "status"), [(b"HEAD", 200), (b"GET", 304)])
def test_an_answer_with_a_length_but_no_body_leaves_the_connection_usable(gateway, upstream, method, status):
    upstream.answer_with(b"HTTP/1.1 %d X\r\ncontent-length: 99\r\n\r\n" % status)
    with gateway.connect() as line:
        for _ in range(2):
            line.sendall(post(b"accept: */*", method=method))
            assert answer_on(line, method.decode()).status == status


@pytest.mark.parametrize(
    "sent",
    [
        post(b"content-length: 5", b"hello"),
        post(b"content-length: 5", b"hello", method=b"GET"),
        post(b"content-length: 5\r\nexpect: 100-continue", b"hello"),
        post(b"content-length: 5\r\nconnection: content-length", b"hello"),
        post(b"content-length: 5\r\nconnection: upgrade\r\nupgrade: h2c", b"hello"),
        post(b"transfer-encoding: chunked", b"2\r\nhe\r\n3\r\nllo\r\n0\r\nx-trailer: 1\r\n\r\n"),
    ],
    ids=["length", "get", "expect", "length-named-as-a-hop", "h2c-offer", "chunked"],
)
def test_a_body_arrives_whole_however_it_is_framed(gateway, upstream, sent):
    upstream.script = echo_body
    assert gateway.send(sent).body == b"hello"
    assert not re.search(rb"expect|upgrade|x-trailer", upstream.heads[0])


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (post(b"content-length: 5\r\ntransfer-encoding: chunked", b"0\r\n\r\n"), 400),
        (post(b"transfer-encoding: gzip, chunked", b"0\r\n\r\n"), 501),
        (b"CONNECT shop.test:443 HTTP/1.1\r\n\r\n", 400),
        (b"not http\r\n\r\n", 400),
        (get(headers=b"x: %b\r\n" % (b"a" * 66_000)), 431),
    ],
    ids=["two-framings", "coding", "connect", "noise", "huge-head"],
)
def test_a_request_that_cannot_be_passed_on_safely_is_turned_down(gateway, upstream, sent, status):
    assert gateway.send(sent).status == status
    assert not upstream.heads


def test_a_large_head_within_the_limit_passes(gateway, upstream):
    assert gateway.get(headers=b"x: %b\r\n" % (b"a" * 65_000)).status == 200


def test_pipelined_requests_are_answered_in_order_but_never_queued_without_end(tmp_path):
    # Its own upstream: the first of the dropped requests may reach it late, in what would be the next test.
    with (
        ScriptedUpstream() as upstream,
        serving(tmp_path, POLICY, "--upstream", upstream.url) as gateway,
        gateway.connect() as line,
    ):
        upstream.script = lambda line, head: line.sendall(OK.replace(b"ok", head[5:7]))
        line.sendall(b"".join(get(f"/{number}") for number in range(10, 30)))
        assert re.findall(rb"\r\n\r\n(..)", read_until(line, b"\r\n\r\n29")) == [b"%d" % n for n in range(10, 30)]
        line.sendall(get("/10") * 1000)
        assert is_closed(line)
        assert "Traceback" not in gateway.process.output()


def test_an_upstreams_spare_answer_goes_to_nobody(gateway, upstream):
    answered, spoken = threading.Event(), threading.Event()

    def answer_twice(line, head):
        line.sendall(OK)
        answered.wait(30)
        line.sendall(OK.replace(b"ok", b"no"))
        spoken.set()

    upstream.script = answer_twice
    assert gateway.get().body == b"ok"
    upstream.answer_with(OK)
    answered.set()
    assert spoken.wait(30)
    assert [gateway.get().body for _ in range(5)] == [b"ok"] * 5


def test_events_arrive_one_by_one_and_may_rest_past_the_timeout(impatient, upstream):
    events = queue.Queue()

    def stream(line, head):
        line.sendall(EVENTS)
        for event in iter(events.get, None):
            line.sendall(event)
        return False

    upstream.script = stream
    with impatient.connect() as line:
        line.sendall(get())
        with head_on(line) as answer:
            for rest_s in 0, 1.5:
                time.sleep(rest_s)
                events.put(b"data: 1\n\n")
                assert answer.read(9) == b"data: 1\n\n"
            events.put(None)
            assert answer.read() == b""


@pytest.mark.parametrize("method", [b"GET", b"PUT", b"POST"])
def test_a_request_lost_on_a_reused_connection_is_never_sent_again(gateway, upstream, method):
    gateway.get()
    upstream.script = lambda line, head: False
    assert gateway.send(post(b"content-length: 0", method=method)).status == 502
    assert len(upstream.heads) == 2


@pytest.mark.parametrize(
    "nonsense",
    [
        b"hello\r\n\r\n",
        b"HTTP/1.1 999 Odd\r\ncontent-length: 0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nx-name: a\x01b\r\ncontent-length: 0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    ],
)
def test_an_upstream_that_talks_nonsense_is_a_502(gateway, upstream, nonsense):
    upstream.answer_with(nonsense)
    assert gateway.get().status == 502


def test_an_absent_upstream_is_a_502_and_the_log_keeps_no_secret(tmp_path):
    with serving(tmp_path, POLICY, "--upstream", f"http://127.0.0.1:{free_port()}") as server:
        answer = server.get("/orders?key=hunter2")
        assert (answer.status, answer.headers["content-type"]) == (502, "application/problem+json")
        assert json.loads(answer.body)["instance"] == "/orders"
        assert server.send(upgrade("/")).status == 502
        assert server.logs("The upstream gave no complete answer")
        assert "hunter2" not in server.process.output()


@pytest.mark.parametrize("sent", [get(), upgrade("/")], ids=["http", "websocket"])
def test_a_silent_upstream_is_a_504(impatient, upstream, sent):
    upstream.answer_with(b"")
    started = time.monotonic()
    assert impatient.send(sent).status == 504
    assert time.monotonic() - started > 0.9
    assert len(upstream.heads) == 1


@pytest.mark.parametrize("then", [False, None], ids=["closes", "stalls"])
def test_an_answer_cut_short_never_looks_complete(impatient, upstream, then):
    upstream.script = lambda line, head: line.sendall(CHUNKED + b"2\r\nok\r\n") or then
    with pytest.raises(http.client.IncompleteRead):
        impatient.get()


def test_a_reset_does_not_pass_for_the_end_of_an_answer_that_has_no_length(gateway, upstream):
    begun = threading.Event()

    def reset(line, head):
        line.sendall(EVENTS + b"half")
        begun.wait(30)
        line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        line.close()
        return False

    upstream.script = reset
    with gateway.connect() as line:
        line.sendall(get())
        with head_on(line) as answer, pytest.raises(http.client.IncompleteRead):
            begun.set()
            answer.read()


def test_events_that_turn_into_nonsense_are_not_awaited_for_ever(impatient, upstream):
    begun = threading.Event()

    def garble(line, head):
        line.sendall(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
        begun.wait(30)
        line.sendall(b"no chunk\r\n")

    upstream.script = garble
    with impatient.connect() as line:
        line.settimeout(10)
        line.sendall(get())
        with head_on(line) as answer, pytest.raises(http.client.IncompleteRead):
            begun.set()
            answer.read()


def test_an_upload_that_stalls_is_a_408_and_one_that_trickles_passes(impatient, upstream):
    upstream.script = echo_body
    assert impatient.send(post(b"content-length: 5", b"he")).status == 408
    with impatient.connect() as line:
        line.sendall(post(b"content-length: 7"))
        for letter in b"trickle":
            time.sleep(0.2)
            line.sendall(bytes([letter]))
        assert answer_on(line).body == b"trickle"


def test_an_upstream_may_answer_before_the_upload_ends(gateway, upstream):
    upstream.answer_with(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n")
    assert gateway.send(post(b"content-length: 1000000")).status == 413
    upstream.answer_with(OK)
    assert gateway.get().body == b"ok"


@pytest.mark.parametrize("answer", [b"", EVENTS], ids=["waiting", "streaming"])
def test_a_caller_who_hangs_up_ends_the_upstreams_request(gateway, upstream, answer):
    ended = queue.Queue()
    upstream.script = lambda line, head: line.sendall(answer) or ended.put(is_closed(line))
    with gateway.connect() as line:
        line.sendall(get())
        wait_until(lambda: upstream.heads)
        assert ended.empty()
    assert ended.get(timeout=30)


def test_a_caller_who_stops_reading_is_dropped(impatient, upstream):
    dropped = threading.Event()

    def pour(line, head):
        with suppress(OSError):
            line.sendall(EVENTS)
            for _ in range(1024):
                line.sendall(bytes(MIB))
            return
        dropped.set()

    upstream.script = pour
    with impatient.connect() as line:
        line.sendall(get())
        assert dropped.wait(30)


def test_callers_who_never_finish_their_headers_are_dropped(impatient, upstream):
    with impatient.connect() as silent, impatient.connect() as second, impatient.connect() as dripping:
        second.sendall(get())
        assert answer_on(second).status == 200
        second.sendall(b"\r\n")
        started = time.monotonic()
        dripping.sendall(b"GET / HTTP/1.1\r\n")
        with pytest.raises(ConnectionError):
            for _ in range(300):
                dripping.sendall(b"x: y\r\n")
                time.sleep(0.1)
        assert time.monotonic() - started > 0.3
        assert is_closed(silent)
        assert is_closed(second)


def test_a_gibibyte_passes_each_way_to_slow_readers_in_little_memory(gateway, upstream):
    block, blocks = bytes(range(256)) * (MIB // 256), 1024

    def write(line):
        for _ in range(blocks):
            line.sendall(block)

    def count_slowly(line):
        intact = 0
        with line.makefile("rb") as stream:
            for index in range(blocks):
                time.sleep(0.1 if index < 10 else 0)  # time enough to pour hundreds into a buffer
                intact += stream.read(MIB) == block
        return intact

    def receive_then_send(line, head):
        intact = count_slowly(line)
        line.sendall(b"HTTP/1.1 200 OK\r\nintact: %d\r\ncontent-length: %d\r\n\r\n" % (intact, blocks * MIB))
        write(line)

    upstream.script = receive_then_send
    before, _ = resident_bytes(gateway.process.pid)
    with gateway.connect() as line:
        line.sendall(post(b"content-length: %d" % (blocks * MIB)))
        write(line)
        assert b"intact: 1024\r\n" in read_until(line, b"\r\n\r\n")
        assert count_slowly(line) == blocks
    _, peak = resident_bytes(gateway.process.pid)
    print(f"grew by {(peak - before) / MIB:.1f} MiB")
    assert peak - before < 50 * MIB
