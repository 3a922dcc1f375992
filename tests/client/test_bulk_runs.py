"""Crowds of callers against real limiters. These wait on real clocks."""

import asyncio
import os
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import flask
import flask_limiter
import pytest
from werkzeug.serving import make_server

from caudal.client import ClientCredentials, aiohttp_session, requests_session
from tests.client.servers import EvidenceApi
from tests.support.threads import in_a_thread

NGINX_CONF = """
daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    limit_req_zone $binary_remote_addr zone=calls:1m rate=40r/s;
    server {{
        listen 127.0.0.1:{port};
        location / {{ limit_req zone=calls {burst}; limit_req_status {status}; empty_gif; }}
    }}
}}
"""


def statuses_from_16_threads(urls, **options):
    with requests_session(**options) as session, ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda url: session.get(url, timeout=10).status_code, urls))


def test_16_threads_spend_five_windows_almost_unrefused_in_almost_the_least_time(serve):
    window_s, quota = 2, 40
    api = EvidenceApi(window_s, standard=10 * quota, evidence=quota)
    server = serve(api)
    oauth = ClientCredentials(server.url + "/connect/token", "acme", "secret")
    urls = [f"{server.url}/api/v1/evidence/{number}" for number in range(5 * quota)]
    # Late in a second, where the rounding of `t` costs most, and with time left to spend the first window.
    time.sleep((0.85 - time.time()) % window_s)
    began = time.time()
    statuses = statuses_from_16_threads(urls, oauth=oauth)
    took_s = time.time() - began
    least_s = 4 * window_s - began % window_s
    assert statuses == [200] * len(urls)
    assert api.refusals < len(urls) / 100
    assert api.tokens == 1
    assert least_s <= took_s <= 1.1 * least_s


def test_tasks_started_at_once_are_paced_and_leave_room_for_ordinary_calls(serve):
    api = EvidenceApi(2, standard=1000, evidence=30)
    server = serve(api)

    async def run():
        async with aiohttp_session(oauth=ClientCredentials(server.url + "/connect/token", "a", "b")) as session:

            async def get(path):
                async with session.get(server.url + path) as response:
                    await response.read()
                    return response.status

            evidence = asyncio.gather(*(get(f"/evidence/{number}") for number in range(61)))
            while len(server.seen) <= 30:
                await asyncio.sleep(0.01)
            ordinary = await asyncio.gather(*(get(f"/items/{number}") for number in range(20)))
            assert not evidence.done()
            return ordinary + await evidence

    assert asyncio.run(run()) == [200] * 81
    assert api.refusals <= 1


@pytest.mark.parametrize("headers", [True, False], ids=["headers", "no-hints"])
def test_every_call_gets_through_flask_limiter(headers):
    app, answered = flask.Flask(__name__), []
    limiter = flask_limiter.Limiter(lambda: "all", app=app, storage_uri="memory://", headers_enabled=headers)
    app.get("/items/<number>")(limiter.limit("25/second")(lambda number: number))
    app.after_request(lambda response: answered.append(response.status_code) or response)
    with in_a_thread(make_server("127.0.0.1", 0, app, threaded=True)) as server:
        urls = [f"http://127.0.0.1:{server.port}/items/{number}" for number in range(60)]
        began = time.monotonic()
        assert statuses_from_16_threads(urls) == [200] * 60
    assert time.monotonic() - began >= 2
    if headers:
        assert answered.count(429) <= 2


@contextmanager
def nginx(directory, **settings):
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (directory / "nginx.conf").write_text(NGINX_CONF.format(port=port, **settings))
    with subprocess.Popen([program, "-p", directory, "-c", "nginx.conf", "-e", "error.log"]) as server:
        try:
            while not (directory / "nginx.pid").exists():  # Written once it is listening.
                assert server.poll() is None
                time.sleep(0.01)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.mark.parametrize(("status", "burst"), [(503, ""), (429, "burst=5 nodelay")])
def test_every_call_gets_through_nginx(tmp_path, status, burst):
    waits = []
    with nginx(tmp_path, status=status, burst=burst) as url:
        urls = [f"{url}/items/{number}" for number in range(60)]
        assert statuses_from_16_threads(urls, on_wait=waits.append) == [200] * 60
    assert any(wait.reason == "refused" for wait in waits)
