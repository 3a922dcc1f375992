"""A real `caudal serve`, and callers and upstreams that speak raw bytes to it."""

import http.client
import re
import socket
import socketserver
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from websockets.sync.client import connect

from tests.support.processes import free_port, running, wait_until

ROOT = Path(__file__).parents[2]
SERVE = [sys.executable, "-m", "caudal", "serve"]
OWN_SETTINGS = {"CAUDAL_STORE": "", "CAUDAL_HOST_STORE": "", "CAUDAL_ADMIN_TOKEN": ""}
NEIGHBOUR = "127.0.0.2"
OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"


class Server:
    def __init__(self, process, port, policy):
        self.process, self.port, self.policy = process, port, policy

    def connect(self, source="127.0.0.1"):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30, source_address=(source, 0))

    def send(self, request, source="127.0.0.1"):
        with self.connect(source) as line:
            line.sendall(request)
            return answer_on(line, request.split()[0].decode())

    def get(self, path="/", source="127.0.0.1", headers=b""):
        return self.send(get(path, headers), source)

    def websocket(self, path, **options):
        return connect(f"ws://127.0.0.1:{self.port}{path}", proxy=None, open_timeout=30, **options)

    def logs(self, text, times=1):
        return wait_until(lambda: self.process.output().count(text) >= times, what=f"the log line {text!r}")

    def edit(self, toml):
        draft = self.policy.with_suffix(".draft")
        draft.write_text(toml)
        draft.replace(self.policy)


@contextmanager
def serving(folder, toml, *arguments, env=None):
    policy, port = folder / "caudal.toml", free_port()
    policy.write_text(toml)
    command = [*SERVE, "--policy", policy, "--port", port, *arguments]
    with running(command, env=OWN_SETTINGS | (env or {}), cwd=ROOT) as process:
        # Not by trying the port, which the guard would count.
        wait_until(lambda: process.poll() is not None or "Serving" in process.output(), 60, "the server")
        assert process.poll() is None, process.output()
        yield Server(process, port, policy)


def get(path="/", headers=b""):
    return b"GET %b HTTP/1.1\r\nhost: shop.test\r\n%b\r\n" % (path.encode(), headers)


def upgrade(path, key=b"dGhlIHNhbXBsZSBub25jZQ=="):
    offer = b"connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\nsec-websocket-key: %b\r\n"
    return get(path, offer % key)


def head_on(line, method="GET"):
    answer = http.client.HTTPResponse(line, method=method)
    try:
        answer.begin()
    except BaseException:
        answer.close()
        raise
    return answer


def answer_on(line, method="GET"):
    with head_on(line, method) as answer:
        answer.body = answer.read()
        return answer


def read_until(line, ending):
    received = b""
    while ending not in received:
        received += (more := line.recv(1))
        assert more, f"closed after {received!r}"
    return received


def is_closed(line):
    """Waits for the other end to close or to speak."""
    try:
        return line.recv(1) == b""
    except ConnectionResetError:
        return True


def resident_bytes(pid):
    """Now, and at its peak."""
    status = Path(f"/proc/{pid}/status").read_text()
    return [int(re.search(rf"{key}:\s+(\d+) kB", status)[1]) * 1024 for key in ("VmRSS", "VmHWM")]


class ScriptedUpstream(socketserver.ThreadingTCPServer):
    """Keeps the head of each request in `heads`, then lets `script(line, head)` answer. False hangs up."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.heads = []
        self.answer_with(OK)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def answer_with(self, response):
        self.script = lambda line, head: line.sendall(response)

    def finish_request(self, line, _):
        with suppress(OSError):
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while line.recv(1, socket.MSG_PEEK):
                self.heads.append(head := read_until(line, b"\r\n\r\n"))
                if self.script(line, head) is False:
                    return

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
