"""Loopback servers, and the applications that the client's tests put on them."""

import json
import math
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG_UP = object()


@dataclass
class Seen:
    method: str
    path: str
    headers: Message
    body: bytes
    at: float


def reply(status=200, body=None, **headers):
    return status, {name.replace("_", "-"): value for name, value in headers.items()}, body


def refusal(wait=0.02):
    return reply(429, {"error": "RATE_LIMIT_REACHED", "info": {"retryIn": wait}})


def script(*replies):
    """Gives each reply in turn, and the last for ever."""
    left = list(replies)
    return lambda _: left.pop(0) if len(left) > 1 else left[0]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def answer(self):
        request = Seen(self.command, self.path, self.headers, self.read_body(), time.monotonic())
        self.server.seen.append(request)
        answer = self.server.app(request)
        if answer is HANG_UP:
            self.close_connection = True
            return
        status, headers, document = answer
        body = json.dumps(document).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            **headers,
        }.items():
            for line in value if isinstance(value, list) else [value]:
                self.send_header(name, line)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = answer

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, app):
        super().__init__(("127.0.0.1", 0), Handler)
        self.app, self.seen = app, []
        self.url = f"http://127.0.0.1:{self.server_port}"


class EvidenceApi:
    """Clock-aligned fixed windows with Caudal's headers, penalties for early retries, and tokens."""

    def __init__(self, window_s, **quotas):
        self.window_s, self.quotas = window_s, quotas
        self.used, self.first_refused_at = Counter(), {}
        self.refusals = self.tokens = 0
        self.lock = threading.Lock()

    def __call__(self, request):
        with self.lock:
            if request.path == "/connect/token":
                self.tokens += 1
                return reply(200, {"access_token": "t0ken", "expires_in": 3600})
            if request.headers["Authorization"] != "Bearer t0ken":
                return reply(401)
            names = ["standard", "evidence"] if "/evidence/" in request.path else ["standard"]
            return self.charge(names, time.time())

    def charge(self, names, now):
        window = int(now // self.window_s)
        reset_s = math.ceil((window + 1) * self.window_s - now)
        spent = [name for name in names if self.used[name, window] >= self.quotas[name]]
        for name in spent:
            if now - self.first_refused_at.setdefault((name, window), now) > 1:
                self.used[name, window + 1] += 1
        if not spent:
            self.used.update((name, window) for name in names)
        left = {name: max(0, self.quotas[name] - self.used[name, window]) for name in names}
        headers = {
            "RateLimit": ", ".join(f'"{name}";r={left[name]};t={reset_s}' for name in names),
            "RateLimit-Policy": ", ".join(f'"{n}";q={self.quotas[n]};w={self.window_s}' for n in names),
        }
        if not spent:
            return 200, headers, {}
        self.refusals += 1
        return 429, {**headers, "Retry-After": reset_s}, {"violated-policies": spent}
