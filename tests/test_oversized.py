"""Oversized input gets a quick, clear refusal, and input within the limits costs time in step with its size.

Each check runs in a process of its own, under caps on memory and CPU time.
"""

import asyncio
import os
import resource
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import jwt
import pytest

from caudal import CallError, JobNotFound, Limiter, Policy, PolicyError, asgi
from caudal.server.admin import AdminApp

MEMORY_BYTES = 1536 << 20
CPU_SECONDS = 30
HUGE = "x" * (16 << 20)
SECRET = "s" * 32
POLICY = """
trusted_proxies = ["10.0.0.1"]
[identity]
client = { jwt_claim = "client_id", secret_env = "JWT_SECRET" }
key = { api_key_header = "X-Api-Key" }
user = { header = "X-User" }
[limits.standard]
rate = "1000/minute"
per = ["client", "key", "user"]
match = ["POST /api/**"]
[limits.plain]
rate = "1000/minute"
per = "client"
[jobs.export]
running = 5
per = "client"
phases = [{ name = "run", within = "1h" }]
"""
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


@contextmanager
def quickly():
    """In CPU time, which a busy machine does not stretch."""
    started = time.process_time()
    yield
    assert time.process_time() - started < 1


def refused(kind, saying, function, /, *arguments, **options):
    with quickly(), pytest.raises(kind, match=saying) as raised:
        function(*arguments, **options)
    assert len(str(raised.value)) < 1500


def grows_linearly(work, make, most):
    """Eight times the input may take 24 times as long, where a square would take 64."""

    def seconds(given):
        started = time.process_time()
        work(given)
        return time.process_time() - started

    small = seconds(make(most // 8))
    large = seconds(make(most))
    assert large < 24 * small + 0.1, (small, large)


def new_limiter():
    return Limiter(Policy.parse(POLICY), store="memory://")


def answer(app, target, headers=(), chunks=(b"",)):
    """The status and body for a POST from the trusted proxy."""
    sent, chunks = [], iter(chunks)

    async def receive():
        chunk = next(chunks, b"")
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": unquote(target), "raw_path": target.encode()}
    lines = [(name.encode(), value.encode("latin-1")) for name, value in headers]
    asyncio.run(app(scope | {"headers": lines, "client": ("10.0.0.1", 50000)}, receive, send))
    return sent[0]["status"], sent[1]["body"]


def protected_app():
    """The app, and the subjects that it has counted."""

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b""})

    limiter, subjects = new_limiter(), []
    limiter.watch(lambda decision: subjects.append(decision.subject))
    return asgi.RateLimitMiddleware(app, limiter), subjects


@check
def ids():
    limiter = new_limiter()
    jobs = limiter.jobs
    assert limiter.admit("plain", client="x" * 4096)
    refused(CallError, "1 to 4096 characters", limiter.admit, "plain", client="x" * 4097)
    refused(CallError, "1 to 4096 characters", limiter.grant, "plain", 5, client=HUGE)
    refused(CallError, "1 to 4096 characters", limiter.ban, ip=HUGE)
    refused(CallError, "no limit", limiter.admit, HUGE, client="acme")
    refused(CallError, "no dimension", limiter.admit, "plain", **{HUGE: "acme"})
    refused(CallError, "must be text", limiter.admit, "plain", **{HUGE: None})
    refused(CallError, "cost names", limiter.admit, "plain", client="acme", cost={HUGE: 1})
    refused(CallError, "whole number", limiter.admit, "plain", client="acme", cost=10**100)
    refused(CallError, "no plan", limiter.set_plan, HUGE, client="acme")
    refused(CallError, "not a duration", limiter.ban, client="acme", duration="1s" * (8 << 20))
    refused(CallError, "1 to 64", jobs.start, "export", client="acme", id=HUGE)
    refused(CallError, "1 to 4096", jobs.start, "export", client="acme", idempotency_key=HUGE)
    refused(CallError, "at most 65536 bytes", jobs.start, "export", client="acme", data=HUGE)
    refused(JobNotFound, "no job", jobs.get, HUGE)


@check
def paths():
    app, subjects = protected_app()
    for target in ("/api/" + "x" * 16_380, "/api" + "/%2525252e" * 100_000, "/" + HUGE):
        with quickly():
            status, body = answer(app, target)
        assert (status, b"at most 16,384" in body, len(body) < 8192) == (414, True, True)
    for piece in ("/x", "/%2525252e", "/..", "/;", "\\"):
        grows_linearly(
            lambda target: answer(app, target), lambda n, p=piece: "/api/" + p * n, 16_379 // len(piece)
        )
    assert len(subjects) == 10


@check
def headers():
    """A name that is too long names nobody, so the address is counted."""
    app, subjects = protected_app()
    for lines in (
        [("x-api-key", HUGE), ("x-user", HUGE)],
        [("x-api-key", "k"), ("x-user", "u")] * 100_000,
        [("x-forwarded-for", HUGE)],
        [("x-forwarded-for", "10.0.0.1," * 1_000_000)],
        [("x-forwarded-for", "10.0.0.1")] * 200_000,
        [("x-http-method-override", "PUT," * 1_000_000)],
    ):
        with quickly():
            assert answer(app, "/api/x", lines)[0] == 200
        assert subjects.pop() == dict.fromkeys(["ip", "client@ip", "key@ip", "user@ip"], "10.0.0.1")


@check
def tokens():
    app, subjects = protected_app()

    def signed(**claims):
        return jwt.encode({"client_id": "acme", "exp": time.time() + 3600} | claims, SECRET)

    def caller(token):
        with quickly():
            assert answer(app, "/api/x", [("authorization", f"Bearer {token}")])[0] == 200
        return subjects.pop().get("client")

    assert caller(signed(padding="x" * 12_000)) == "acme"
    nested = jwt.utils.base64url_encode(b"[" * 10_000).decode()
    for token in (
        HUGE,
        "." * 16_000,
        f"{nested}.e30.e30",
        signed(padding="x" * 13_000),
        signed(client_id="x" * 5000),
        signed() + "\xa0" * 100_000,  # each spelling would be cached whole
    ):
        assert caller(token) is None


@check
def policies():
    Path("huge.toml").write_text("#" + HUGE)
    refused(PolicyError, "over 1 MiB", Policy.load, "huge.toml")
    long, limit = "x" * 400_000, '[limits.a]\nrate = "1/s"\n'
    dimensions = ",".join(f'"d{number}"' for number in range(30_000))
    for saying, toml in [
        ("nested too deeply", "a = " + "[" * 500_000),
        ("nested too deeply", "a = " + "{a=" * 300_000),
        ("nested too deeply", "a." * 400_000 + "a = 1"),
        ("nested too deeply", "[" + "'a' . \"a\"." * 80_000 + "a]"),
        ("namespace: .* must be text", "namespace = " + "{a.a.a.a.a.a.a.a.a.a=" * 200 + "1" + "}" * 200),
        ("not a known key", f"{long} = 1"),
        ("also written as", f"{long} = 1\n{long.upper()} = 1"),
        ("over 2,048 characters", f'{limit}per = []\nmatch = "/{long}"'),
        ("not valid TOML", "ipv6_prefix = " + "9" * 400_000),
        ("ipv6_prefix: .* whole number", "ipv6_prefix = 0x" + "f" * 400_000),
        ("named twice", f'{limit}per = [{dimensions}, "d29999"]'),
        ("at most 4", f"{limit}per = [{dimensions}]"),
    ]:
        refused(PolicyError, saying, Policy.parse, toml)


@check
def large_policies():
    def times(count, template):
        return "".join(template.replace("N", str(number)) for number in range(count))

    def load(toml):
        Path("caudal.toml").write_text(toml)
        with Limiter(store="memory://") as limiter:
            asgi.RateLimitMiddleware(None, limiter)

    limits = '[limits.lN]\nrate="1/s"\nper=[]\n'
    jobs = '[jobs.jN]\nrunning=1\nper=[]\ncharges="l0"\nphases=[{name="p",within="1s"}]\n'
    one_job = "[jobs.j]\nrunning=1\nper=[]\nphases=["
    phases = '{name="pN",within="1s"},'
    for make, most in [
        (lambda n: times(n, limits + 'match="/N/**"\n'), 8000),
        (lambda n: times(n, limits + "[plans.pN]\nlN=2\n"), 8000),
        (lambda n: times(n, limits + jobs), 5000),
        (lambda n: one_job + times(n, phases) + "]\n" + times(n, "[plans.pN]\nj={within={pN='2s'}}\n"), 8000),
        (lambda n: limits + "match=[" + times(100, '"/N' + "/*" * n + '",') + "]", 1000),
    ]:
        grows_linearly(load, make, most)


@check
def admin_bodies():
    app, bearer = AdminApp(new_limiter(), SECRET), [("authorization", f"Bearer {SECRET}")]
    long = b"x" * 100_000
    for status, saying, chunks in [
        (413, b"at most 131072 bytes", iter(lambda: long, None)),  # it never ends
        (400, b"nested more than", [b"[" * 100_000]),
        (400, b"1 to 4096", [b'{"limits": ["plain"], "subject": {"client": "%b"}}' % long]),
        (400, b"no limit", [b'{"limits": ["%b"], "subject": {"client": "acme"}}' % long]),
        (400, b"unknown field", [b'{"%b": 1}' % long]),
    ]:
        with quickly():
            found, body = answer(app, "/api/admit", bearer, chunks)
        assert (found, saying in body, len(body) < 1500) == (status, True, True), body[:300]
    with quickly():
        assert answer(app, "/api/admit", [("authorization", f"Bearer {HUGE}")])[0] == 401


@pytest.mark.parametrize("name", CHECKS)
def test_under_caps_on_memory_and_time(name, tmp_path):
    environment = os.environ | {"JWT_SECRET": SECRET, "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-P", __file__, name]
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (0, "passed\n"), ended.stderr[-2000:]


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    CHECKS[sys.argv[1]]()
    print("passed")
