import pytest

from caudal.client import JobError, JobExpired, JobFailed, requests_session, wait_for_job
from tests.client.servers import refusal, reply

RUNNING = reply(200, {"ok": "ASSEMBLY_EXECUTING"})


def test_a_job_is_polled_through_a_refusal_to_its_end(connect, serve):
    server = serve(RUNNING, refusal(), reply(200, {"ok": "ASSEMBLY_COMPLETED", "results": [1]}))
    assert connect().wait_for_job(server.url)["results"] == [1]
    assert len(server.seen) == 3


def test_an_expired_job_raises_and_is_neither_retried_nor_replayed(connect, serve):
    expired = {"error": "ASSEMBLY_EXPIRED", "assembly_id": "7", "info": {"retryIn": 0.01}}
    server = serve(RUNNING, reply(200, expired))
    with pytest.raises(JobExpired) as raised:
        connect().wait_for_job(server.url)
    assert raised.value.status == expired
    assert [request.method for request in server.seen] == ["GET", "GET"]


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (reply(200, {"error": "INVALID_FILE", "ok": "ASSEMBLY_COMPLETED"}), JobFailed),
        (reply(200, {"error": {"code": 7}}), JobFailed),
        (reply(200, {"ok": "ASSEMBLY_CANCELED"}), JobFailed),
        (reply(200, {"state": "expired"}), JobExpired),
        (reply(404, {"error": "ASSEMBLY_NOT_FOUND"}), JobError),
        (reply(200, "text"), JobError),
        (reply(200, {"progress": 5}), JobError),
    ],
)
def test_a_job_that_cannot_finish_raises_at_once(serve, answer, error):
    server = serve(answer)
    with requests_session() as session, pytest.raises(JobError) as raised:
        wait_for_job(session, server.url)
    assert type(raised.value) is error
    assert len(server.seen) == 1


def test_another_api_says_when_it_is_done(serve):
    server = serve(reply(200, {"progress": 5}), reply(200, {"progress": 100}))
    with requests_session() as session:
        status = wait_for_job(session, server.url, interval=0.001, done=lambda job: job["progress"] == 100)
    assert status == {"progress": 100}


def test_the_wait_is_bounded(serve):
    with requests_session() as session, pytest.raises(TimeoutError):
        wait_for_job(session, serve(RUNNING).url, timeout=0.05, interval=1000)
