"""`caudal serve` as an operator meets it: starting, workers, TLS, reloading and stopping."""

import json
import os
import signal
import socket
import ssl
import subprocess
from contextlib import suppress

import pytest
from websockets import ConnectionClosed, ServerProtocol

from tests.server.rig import (
    OWN_SETTINGS,
    ROOT,
    SERVE,
    ScriptedUpstream,
    Server,
    answer_on,
    get,
    head_on,
    is_closed,
    read_until,
    serving,
    upgrade,
)
from tests.support.processes import free_port, is_listening, program, wait_until
from tests.support.redis_servers import RedisServer

APP = "--app", "tests.server.apps:plain"
LIMITED_APP = "--app", "tests.server.limited_app:app"


def quota(amount, per="ip"):
    return f'limits.calls = {{ rate = "{amount}/month", per = "{per}", match = ["/**"] }}\n'


def admitted(server, attempts, path="/"):
    return [server.get(path).status for _ in range(attempts)].count(200)


def complaint(folder, toml, *arguments, env=None):
    (policy := folder / "caudal.toml").write_text(toml)
    command = map(str, [*SERVE, "--policy", policy, "--port", 0, *arguments])
    env = os.environ | OWN_SETTINGS | (env or {})
    ended = subprocess.run(list(command), env=env, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert ended.returncode
    return ended.stderr


@pytest.mark.parametrize(
    ("toml", "arguments", "words"),
    [
        ("", [], "Choose one of"),
        (quota("many"), APP, "many/month"),
        (quota(3, "client"), [*APP, "--workers", 2], '"client" cannot be read'),
        ('store = "memory://"', [*APP, "--workers", 2], "cannot share"),
        ("", ["--app", "nowhere:app", "--workers", 2], 'Could not import module "nowhere"'),
        ("", ["--app", "os:sep"], "neither an ASGI nor a WSGI"),
        ("", ["--app", "tempfile:mkdtemp"], "Name the application object"),
        ("", ["--upstream", "http://me:hunter2@127.0.0.1:1"], "like http://"),
        ("", [*APP, "--tls-cert", "missing.pem"], "missing.pem"),
        ("", [*APP, "--admin-port", 0], "CAUDAL_ADMIN_TOKEN"),
    ],
)
def test_a_mistake_stops_the_start_with_one_line(tmp_path, toml, arguments, words):
    [line] = complaint(tmp_path, toml, *arguments).splitlines()
    assert words in line
    assert "hunter2" not in line


def test_a_port_in_use_stops_the_start_with_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        [line] = complaint(tmp_path, "", *APP, "--port", taken.getsockname()[1]).splitlines()
    assert "already in use" in line


def test_a_wrong_password_stops_the_start_and_an_outage_does_not(tmp_path):
    with RedisServer(password="right") as redis:
        store = {"CAUDAL_STORE": f"redis://:hunter2@127.0.0.1:{redis.port}"}
        [line] = complaint(tmp_path, quota(1), *APP, env=store).splitlines()
        assert "refused the login" in line
        redis.kill()
        with serving(tmp_path, quota(1), *APP, env=store) as server:
            assert admitted(server, 2) == 1


def test_an_app_whose_startup_fails_is_not_served(tmp_path):
    said = complaint(tmp_path, "", "--app", "tests.server.apps:failing_startup")
    assert "no database" in said
    assert "Serving" not in said


def test_an_app_with_its_own_middleware_is_charged_once_keeps_its_identity_and_reloads(tmp_path):
    with serving(tmp_path, quota(3, "client") + "guard.connections = 50", *LIMITED_APP) as server:
        assert [admitted(server, 5, "/?ann"), admitted(server, 5, "/?bob")] == [3, 3]
        server.edit(quota(4, "client"))
        server.logs("Reloaded")
        assert admitted(server, 5, "/?ann") == 1


def test_an_app_whose_middleware_has_another_policy_is_not_served(tmp_path):
    (other := tmp_path / "other.toml").write_text(quota(3, "client"))
    assert "charged twice" in complaint(tmp_path, quota(3), *LIMITED_APP, env={"APP_POLICY": str(other)})


def test_a_caller_who_closes_its_sending_side_still_gets_a_prompt_answer(tmp_path):
    with serving(tmp_path, "", *APP) as server, server.connect() as line:
        line.sendall(get())
        line.shutdown(socket.SHUT_WR)
        assert answer_on(line).status == 200


def test_a_wsgi_app_is_served(tmp_path):
    with serving(tmp_path, quota(1), "--app", "tests.server.apps:wsgi") as server:
        assert (server.get().body, server.get().status) == (b"from wsgi", 429)
        server.logs("The body was closed.")


def test_a_reload_keeps_the_usage_and_a_bad_edit_keeps_the_policy(tmp_path):
    with serving(tmp_path, quota(3), *APP) as server:
        about = json.loads(server.get(headers=b"x-forwarded-for: 203.0.113.9\r\n").body)
        assert about["client"] == "127.0.0.1"
        assert admitted(server, 5) == 2
        for toml, why in [
            (quota("many"), "many/month"),
            (quota(9, "client"), '"client" cannot be read'),
            ('store = "elsewhere"\n' + quota(9), "store: cannot change while running. Restart"),
            ('namespace = "other"\n' + quota(9), "namespace: cannot change while running. Restart"),
        ]:
            server.edit(toml)
            server.logs(why)
            assert server.get().status == 429
        server.process.send_signal(signal.SIGHUP)
        server.edit(quota(5))
        server.logs("Reloaded")
        assert admitted(server, 5) == 2


def test_workers_share_counts_and_a_new_one_starts_on_the_last_good_policy(tmp_path):
    with serving(tmp_path, quota(5), *APP, "--workers", 2) as server:
        server.edit(quota(20))
        server.logs("Reloaded", times=2)
        server.edit("broken")
        server.logs("The old policy stays", times=2)
        first = json.loads(server.get().body)["pid"]
        os.kill(first, signal.SIGKILL)
        second = json.loads(server.get().body)["pid"]
        os.kill(second, signal.SIGKILL)
        assert admitted(server, 25) == 18
        server.process.kill()
        wait_until(lambda: not is_listening(server.port), what="the orphaned workers to stop")


def test_the_decision_service_turns_down_an_edit_that_it_cannot_enforce(tmp_path):
    trusting = 'trusted_proxies = ["127.0.0.1"]\n'
    described = b"x-forwarded-method: GET\r\nx-forwarded-uri: /\r\nx-forwarded-for: 203.0.113.9\r\n"
    with serving(tmp_path, trusting + quota(1), "--decide") as server:
        assert server.get(headers=described).status == 200
        server.edit(trusting + quota(9) + "guard.connections = 5")
        server.logs("cannot be enforced by the decision service")
        assert server.get(headers=described).status == 429
        server.edit(trusting + quota(2))
        server.logs("Reloaded")
        assert [server.get(headers=described).status for _ in range(2)] == [200, 429]


def test_the_admin_port_stands_apart_and_sums_the_workers(tmp_path):
    token, port = "a-long-enough-token-for-this-test", free_port()
    bearer = f"authorization: Bearer {token}\r\n".encode()
    arguments = *APP, "--workers", 2, "--admin-port", port
    with serving(tmp_path, quota(7), *arguments, env={"CAUDAL_ADMIN_TOKEN": token}) as server:
        admin = Server(server.process, port, server.policy)
        assert "pid" in json.loads(server.get("/metrics", headers=bearer).body)
        assert admitted(server, 10) == 6
        assert admin.get("/metrics").status == 401
        total = b'caudal_decisions_total{limit="calls",outcome="refused"} 4'
        assert wait_until(lambda: total in admin.get("/metrics", headers=bearer).body)


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_closes_the_port_and_lets_requests_finish(tmp_path, workers):
    with serving(tmp_path, "", *APP, "--workers", workers) as server, server.connect() as line:
        line.sendall(b"POST /slow HTTP/1.1\r\ncontent-length: 1\r\n\r\n")
        with head_on(line) as answer:
            server.process.terminate()
            wait_until(lambda: not is_listening(server.port))
            line.sendall(b"!")
            assert answer.read().endswith(b"}")
        assert server.process.wait(30) == 0


def test_connections_that_arrive_during_sigterm_do_not_hold_up_the_stop(tmp_path):
    with serving(tmp_path, "", *APP, "--drain-timeout", 600) as server:
        for attempt in range(20_000):
            if attempt == 50:
                server.process.terminate()
            if not is_listening(server.port):
                break
        assert server.process.wait(20) == 0


def test_a_drain_ends_on_time_and_frees_the_slots(tmp_path, store):
    policy = f'store = "{store}"\nstore_timeout = "5s"\n'
    policy += 'limits.work = { concurrent = 1, per = "ip", match = ["/**"] }\nguard.connections = 1'
    with serving(tmp_path, policy, *APP, "--drain-timeout", 1) as server, server.connect() as line:
        line.sendall(get("/stream"))
        assert line.recv(12) == b"HTTP/1.1 200"
        server.process.terminate()
        assert server.process.wait(20) == 0
    with serving(tmp_path, policy, *APP) as server:
        assert server.get().status == 200


@pytest.fixture
def certificate(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    openssl = program("openssl", "install the openssl package")
    subprocess.run(
        [openssl, *request.split(), *names, "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    return cert, key


def test_tls_serves_and_a_stalled_handshake_counts_until_it_is_dropped(tmp_path, certificate):
    cert, key = certificate
    trust = ssl.create_default_context(cafile=cert)
    arguments = *APP, "--tls-cert", cert, "--tls-key", key, "--header-timeout", 2
    with serving(tmp_path, "guard.connections = 1", *arguments) as server:

        def secure_get():
            with trust.wrap_socket(server.connect(), server_hostname="127.0.0.1") as line:
                line.sendall(get())
                return answer_on(line)

        with server.connect() as stalled:
            assert secure_get().status == 429
            assert is_closed(stalled)
        answer = wait_until(lambda: (answer := secure_get()).status == 200 and answer, 10)
        assert json.loads(answer.body)["scheme"] == "https"
        assert "Traceback" not in server.process.output()


def test_a_websocket_that_is_closing_does_not_break_the_drain(tmp_path, certificate):
    cert, key = certificate
    trust = ssl.create_default_context(cafile=cert)
    with (
        serving(tmp_path, "", *APP, "--tls-cert", cert, "--tls-key", key, "--drain-timeout", 1) as server,
        trust.wrap_socket(server.connect(), server_hostname="127.0.0.1") as line,
    ):
        line.sendall(upgrade("/"))
        read_until(line, b"\r\n\r\n")
        line.sendall(b"\x88\x80mask")  # a close frame; TLS then keeps the connection until we hang up
        read_until(line, b"\x88\x00")
        server.process.terminate()
        assert server.process.wait(20) == 0, server.process.output()


@pytest.mark.parametrize(("trusted", "status"), [(True, 200), (False, 502)])
def test_an_https_upstream_is_verified(tmp_path, certificate, trusted, status):
    cert, key = certificate
    (inner := tmp_path / "inner").mkdir()
    with serving(inner, "", *APP, "--tls-cert", cert, "--tls-key", key) as upstream:
        env = {"SSL_CERT_FILE": str(cert)} if trusted else {}
        with serving(tmp_path, "", "--upstream", f"https://127.0.0.1:{upstream.port}", env=env) as server:
            assert server.get().status == status
            if trusted:
                with server.websocket("/") as line:
                    line.send("hello")
                    assert line.recv(30) == "hello"


@pytest.mark.parametrize("length", [b"", b"content-length: 3000000\r\n"], ids=["no-length", "length"])
def test_an_https_upstream_that_hangs_up_after_a_long_answer_loses_none_of_it(tmp_path, certificate, length):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate)

    class Abrupt(ScriptedUpstream):
        def finish_request(self, line, _):
            with tls.wrap_socket(line, server_side=True) as secure:
                read_until(secure, b"\r\n\r\n")
                secure.sendall(b"HTTP/1.1 200 OK\r\nconnection: close\r\n%b\r\n%b" % (length, bytes(3_000_000)))

    env = {"SSL_CERT_FILE": str(certificate[0])}
    with (
        Abrupt() as upstream,
        serving(tmp_path, "", "--upstream", upstream.url.replace("http", "https"), env=env) as server,
    ):
        assert {len(server.get().body) for _ in range(20)} == {3_000_000}


def test_a_wss_upstream_that_hangs_up_with_no_close_loses_no_message(tmp_path, certificate):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate)

    class Abrupt(ScriptedUpstream):
        def finish_request(self, line, _):
            with tls.wrap_socket(line, server_side=True) as secure:
                protocol = ServerProtocol()
                protocol.receive_data(read_until(secure, b"\r\n\r\n"))
                protocol.send_response(protocol.accept(*protocol.events_received()))
                for _ in range(300):
                    protocol.send_binary(bytes(10_000))
                secure.sendall(b"".join(protocol.data_to_send()))

    def messages_from(server):
        messages = []
        with server.websocket("/") as line, suppress(ConnectionClosed):
            messages.extend(line)
        return len(messages)

    env = {"SSL_CERT_FILE": str(certificate[0])}
    with (
        Abrupt() as upstream,
        serving(tmp_path, "", "--upstream", upstream.url.replace("http", "https"), env=env) as server,
    ):
        assert {messages_from(server) for _ in range(20)} == {300}
