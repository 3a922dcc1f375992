"""Callers who wait, and callers who do not, against both examples with the minute cut to a few seconds."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice

import pytest

from caudal import Limiter
from caudal.client import ClientCredentials, httpx_client
from examples.callers import CLIENT_SECRET, bearer, signed_form
from examples.launch import assembly_api, evidence_api
from examples.windows import seconds_left
from tests.examples.callers import new_address, new_name

WINDOW_S = 3
QUOTA = 40
EVIDENCE = "/api/v1/evidence/7?size=1"
EVENTS = "/api/v1/events?limit=1"


@pytest.fixture(scope="module")
def evidence():
    edits = {"600/minute": f"{QUOTA}/minute", "/minute": f"/{WINDOW_S}s"}
    with evidence_api(workers=4, edits=edits) as server:
        yield server


@pytest.fixture
def client_with_two_calls(evidence):
    with evidence.client() as http, Limiter(evidence.policy, store=evidence.store) as limiter:
        limiter.grant("standard", 2, client=(name := new_name()))
        http.headers.update(bearer(http, name))
        yield http


def start_of_a_window():
    time.sleep(seconds_left(WINDOW_S) + 0.01)
    return time.time() // WINDOW_S * WINDOW_S


def sleep_until(moment):
    time.sleep(max(0, moment - time.time()))


@contextmanager
def never_waiting(call):
    """Yields the answers so far of a loop that calls again at once."""
    answers, stopping = [], threading.Event()

    def loop():
        while not stopping.is_set():
            answers.append(call())

    with ThreadPoolExecutor() as pool:
        running = pool.submit(loop)
        try:
            yield answers
        finally:
            stopping.set()
        running.result()


def spend_five_windows(method, urls, *, beside, oauth=None, **request):
    """16 threads share one `caudal.client`. Returns the answers that the loop beside them got."""
    waits = []
    with httpx_client(oauth=oauth, on_wait=waits.append, timeout=30) as client, ThreadPoolExecutor(16) as pool:
        began = start_of_a_window()
        with never_waiting(beside) as impatient:
            answers = list(
                pool.map(lambda url: client.request(method, url, **request), islice(cycle(urls), 5 * QUOTA))
            )
            took_s = time.time() - began
    refusals = sum(wait.reason == "refused" for wait in waits)
    print(f"{len(answers)} calls, {refusals} refusals, {took_s:.2f} s; the loop beside made {len(impatient)}")
    assert [answer.status_code for answer in answers] == [200] * 5 * QUOTA
    assert refusals < len(answers) / 100
    shortest_s = 4 * WINDOW_S  # until the fifth window opens
    assert shortest_s <= took_s <= 1.1 * shortest_s
    return impatient


def test_4_a_window_does_not_refill_gradually_and_is_whole_again_after_retry_after(client_with_two_calls):
    def status():
        return client_with_two_calls.get(EVENTS).status_code

    start = start_of_a_window()
    assert [status(), status()] == [200, 200]
    sleep_until(start + WINDOW_S * 0.6)  # by now a bucket would have one back
    refusal = client_with_two_calls.get(EVENTS)
    assert refusal.status_code == 429
    time.sleep(int(refusal.headers["retry-after"]))
    assert [status(), status(), status()] == [200, 200, 429]


def test_7_on_the_evidence_api_a_paced_client_gets_every_window_and_a_loop_only_its_first(
    evidence, client_with_two_calls, caplog
):
    oauth = ClientCredentials(f"{evidence.url}/connect/token", new_name(), CLIENT_SECRET)
    # Mostly cheap calls, so that the time is the client's waiting and not the server's work.
    urls = [evidence.url + path for path in [EVIDENCE] + [EVENTS] * 9]
    with caplog.at_level(logging.INFO, "httpx"):
        impatient = spend_five_windows("GET", urls, oauth=oauth, beside=lambda: client_with_two_calls.get(EVENTS))
    assert caplog.text.count("/connect/token") == 1
    statuses = [answer.status_code for answer in impatient]
    assert statuses[:2] == [200, 200]
    assert set(statuses[2:]) == {429}


def test_on_the_assembly_api_a_paced_client_gets_every_window_and_the_guard_shuts_a_loop_out():
    edits = {'"250/minute"': f'"{QUOTA}/{WINDOW_S}s"', '"1000/10s"': '"250/10s"'}
    with assembly_api(edits=edits) as server, server.client(new_address()) as http:
        patient, hasty = (signed_form(new_name(), server.secret) for _ in range(2))
        impatient = spend_five_windows(
            "POST", [f"{server.url}/assemblies"], data=patient, beside=lambda: http.post("/assemblies", data=hasty)
        )
    errors = [answer.json().get("error") for answer in impatient]
    assert errors[:QUOTA] == [None] * QUOTA
    assert set(errors[errors.index("429 Too Many Requests") :]) == {"429 Too Many Requests"}
    assert errors.count(None) <= 3 * QUOTA
