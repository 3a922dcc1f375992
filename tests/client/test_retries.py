"""Every client, at the wire."""

import asyncio
import io
import logging
import os
import time

import aiohttp
import httpx
import httpx2
import pytest
import requests

from caudal.client import httpx_async_client, requests_session
from tests.client.servers import HANG_UP, refusal, reply

OK = reply(200, "done")


def test_a_refusal_is_waited_out_and_told(connect, serve, caplog):
    server, waits = serve(refusal(0.05), OK), []
    url = server.url.replace("//", "//ana:hunter2@") + "/x?key=s3cret"
    with caplog.at_level(logging.DEBUG, "caudal.client"):
        assert connect(on_wait=waits.append).post(url, b"body") == (200, "done")
    assert [request.body for request in server.seen] == [b"body", b"body"]
    assert server.seen[1].at - server.seen[0].at >= 0.05
    [wait] = waits
    assert (wait.reason, wait.method, wait.url, wait.attempt) == ("refused", "POST", f"{server.url}/x", 2)
    assert 0.05 <= wait.seconds <= 0.055
    [line] = [record.getMessage() for record in caplog.records if record.name == "caudal.client"]
    assert line.startswith(f"POST {server.url}/x refused: waiting 0.0")


def test_attempts_are_bounded_and_the_last_refusal_is_readable(connect, serve):
    server = serve(refusal(0.001))
    assert connect(max_attempts=3).get(server.url) == (429, refusal(0.001)[2])
    assert len(server.seen) == 3


def test_the_total_wait_is_bounded(serve):
    server = serve(refusal(0.1))
    with requests_session(max_wait=0.25) as session:
        assert session.get(server.url).status_code == 429
    assert len(server.seen) == 3


def test_an_absurd_wait_is_returned_at_once_and_holds_nothing_up(connect, serve):
    server, waits = serve(reply(429, Retry_After=10**12), OK), []
    caller = connect(on_wait=waits.append)
    assert [caller.get(server.url).status for _ in range(2)] == [429, 200]
    assert waits == []


def test_with_no_usable_hint_the_backoff_doubles(serve):
    server, waits = serve(reply(429, Retry_After="soon"), reply(503), OK), []
    with requests_session(on_wait=waits.append) as session:
        assert session.get(server.url).ok
    assert 0.25 <= waits[0].seconds <= 0.375
    assert 0.5 <= waits[1].seconds <= 0.75


def test_a_403_is_a_refusal_only_with_a_spent_limit(serve):
    spent = reply(403, X_RateLimit_Remaining=0, X_RateLimit_Reset=0.01)
    server = serve(spent, reply(403, X_RateLimit_Remaining=5, X_RateLimit_Reset=1, Retry_After=1), OK)
    with requests_session() as session:
        assert session.get(server.url).status_code == 403
    assert len(server.seen) == 2


@pytest.mark.parametrize("status", [500, 503])
def test_a_post_that_may_have_worked_is_not_resent(connect, serve, status):
    server = serve(reply(status, Retry_After=1), OK)
    assert connect().post(server.url, b"x").status == status
    assert len(server.seen) == 1


def test_a_lost_connection_is_not_retried_and_frees_its_turn(connect, serve):
    server, waits = serve(HANG_UP, OK), []
    caller = connect(on_wait=waits.append)
    with pytest.raises((requests.ConnectionError, httpx.HTTPError, httpx2.HTTPError, aiohttp.ClientError)):
        caller.post(server.url, b"x")
    assert len(server.seen) == 1
    assert caller.post(server.url, b"x").status == 200
    assert waits == []


def test_only_the_refused_hop_of_a_redirect_is_resent(connect, serve):
    server = serve(reply(303, Location="/result"), refusal(), OK)
    assert connect().post(server.url + "/create", b"x").status == 200
    assert [request.path for request in server.seen] == ["/create", "/result", "/result"]


def test_an_upload_is_resent_whole(connect, serve, tmp_path):
    content, path = os.urandom(300_000), tmp_path / "video"
    path.write_bytes(content)
    server, caller = serve(refusal(), OK), connect()
    with path.open("rb") as file:
        form = {"data" if "aiohttp" in caller.name else "files": {"video": file}}
        assert caller.run(caller.request("POST", server.url, **form)).status == 200
    first, second = server.seen
    assert content in first.body
    assert second.body == first.body


def test_a_file_body_is_rewound_to_where_it_was(connect, serve):
    server, caller = serve(refusal(), OK), connect()
    file = io.BytesIO(b"skip:content")
    if caller.is_httpx:  # It declares a file's whole length, wherever the file is.
        file = io.BytesIO(b"content")
    else:
        file.seek(5)
    body = file.getvalue() if caller.is_httpx and caller.is_async else file  # Async httpx takes no file.
    assert caller.post(server.url, body).status == 200
    assert [request.body for request in server.seen] == [b"content", b"content"]


def test_a_spent_stream_is_not_resent(connect, serve):
    async def chunks():
        yield b"once"

    server, caller = serve(refusal(), OK), connect()
    assert caller.post(server.url, chunks() if caller.is_async else iter([b"once"])) == (429, refusal()[2])
    assert [request.body for request in server.seen] == [b"once"]


def test_an_oversized_refusal_reaches_the_caller_whole(connect, serve):
    server = serve(reply(429, "x" * 200_000, Retry_After=0.01))
    assert connect(max_attempts=2).get(server.url) == (429, "x" * 200_000)
    assert len(server.seen) == 2


def test_a_spent_limit_on_a_repeated_header_line_paces_the_next_call(connect, serve):
    server, waits = serve(reply(RateLimit=['"standard";r=5;t=60', '"evidence";r=0;t=60'])), []

    def give_up(wait):
        waits.append(wait)
        raise InterruptedError

    caller = connect(on_wait=give_up)
    caller.get(server.url + "/evidence/1")
    assert caller.get(server.url + "/items").status == 200
    with pytest.raises(OSError):
        caller.get(server.url + "/evidence/2")
    assert [(wait.reason, wait.limits) for wait in waits] == [("paced", ("evidence",))]
    assert len(server.seen) == 2


def test_a_run_of_successes_counts_down_to_the_limit_and_no_further(connect, serve):
    server, waits = serve(*(reply(RateLimit=f'"standard";r={left};t=60') for left in (3, 2, 1, 0))), []

    def give_up(wait):
        waits.append(wait)
        raise InterruptedError

    caller = connect(on_wait=give_up)
    with pytest.raises(OSError):
        for number in range(5):
            caller.get(f"{server.url}/items/{number}")
    assert (len(server.seen), [wait.reason for wait in waits]) == (4, ["paced"])


def test_a_cancelled_call_frees_its_turn(serve):
    server, waits = serve(lambda request: time.sleep(0.2) or OK), []

    async def cancel_then_call():
        async with httpx_async_client(on_wait=waits.append) as client:
            scout = asyncio.create_task(client.get(server.url))
            while not server.seen:
                await asyncio.sleep(0.005)
            scout.cancel()
            await asyncio.wait([scout])
            return await client.get(server.url)

    assert asyncio.run(cancel_then_call()).status_code == 200
    assert waits == []
