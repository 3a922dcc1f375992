"""API A on four uvicorn workers, with its policy as shipped. Point 7 needs real waits: see test_real_waits.py."""

import math
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import jwt
import pytest

from examples.callers import CLIENT_SECRET, bearer
from examples.launch import evidence_api, one_client_per_worker
from examples.windows import remaining, within_one_minute
from tests.examples.callers import new_address, new_name

EVIDENCE = "/api/v1/evidence/7?size=1"
EVENTS = "/api/v1/events?limit=1"
GRANT = {"grant_type": "client_credentials"}


@pytest.fixture(scope="module")
def server():
    with evidence_api(workers=4) as server:
        yield server


@pytest.fixture(scope="module")
def workers(server):
    with one_client_per_worker(server) as clients:
        yield clients


@pytest.fixture(scope="module")
def http(workers):
    return workers[0]


def statuses_across(workers, calls_each, path, headers):
    def calls(worker):
        return [worker.get(path, headers=headers).status_code for _ in range(calls_each)]

    with ThreadPoolExecutor(len(workers)) as pool:
        return Counter(status for batch in pool.map(calls, workers) for status in batch)


def test_1_an_evidence_call_takes_one_from_both_counters(workers, http):
    def scenario():
        token = bearer(http, new_name())
        assert statuses_across(workers, 16, EVIDENCE, token) == {200: 60, 429: 4}
        ordinary = http.get(EVENTS, headers=token)
        assert (ordinary.status_code, remaining(ordinary)) == (200, {"standard": 539})

    within_one_minute(scenario)


def test_2_one_client_id_has_one_count_wherever_it_calls_from_and_a_neighbour_has_its_own(server, workers, http):
    def scenario():
        name = new_name()
        assert statuses_across(workers, 155, EVENTS, bearer(http, name)) == {200: 600, 429: 20}
        with server.client(new_address()) as elsewhere:
            assert elsewhere.get(EVENTS, headers=bearer(elsewhere, name)).status_code == 429
        assert remaining(http.get(EVENTS, headers=bearer(http, new_name()))) == {"standard": 599}

    within_one_minute(scenario)


def test_3_a_raise_holds_from_the_next_request_on_every_worker(server, workers, http):
    def scenario():
        name = new_name()
        token = bearer(http, name)
        assert statuses_across(workers, 15, EVIDENCE, token) == {200: 60}
        server.caudal("grant", "evidence", "64", f"client={name}")
        assert [worker.get(EVIDENCE, headers=token).status_code for worker in workers * 2] == [200] * 4 + [429] * 4
        server.caudal("plan", "enterprise", f"client={name}")
        assert remaining(http.get(EVENTS, headers=token)) == {"standard": 6000 - 65}

    within_one_minute(scenario)


def test_4_5_6_a_refusal_comes_at_once_as_a_problem_with_the_wait_until_the_next_clock_minute(server, http):
    def scenario():
        name = new_name()
        server.caudal("grant", "evidence", "1", f"client={name}")
        token = bearer(http, name)
        assert http.get(EVIDENCE, headers=token).status_code == 200
        sent = time.time()
        refusal = http.get(EVIDENCE, headers=token)
        received = time.time()
        assert refusal.status_code == 429
        wait = int(refusal.headers["retry-after"])
        next_minute = sent // 60 * 60 + 60
        assert math.ceil(next_minute - received) <= wait <= math.ceil(next_minute - sent)
        assert received < next_minute
        assert refusal.headers["content-type"] == "application/problem+json"
        assert refusal.json() == {
            "type": "https://docs.example/problems/rate-limit",
            "title": "Too many requests",
            "status": 429,
            "detail": f"Limit reached: evidence. Retry in {wait} second{'s' * (wait > 1)}.",
            "instance": "/api/v1/evidence/7",
            "violated-policies": ["evidence"],
        }

    within_one_minute(scenario)


def test_8_a_page_of_500_costs_one_call_like_a_page_of_100(http):
    def scenario():
        token = bearer(http, new_name())
        pages = [http.get(f"/api/v1/events?limit={size}", headers=token) for size in (100, 500)]
        assert [(len(page.json()["items"]), remaining(page)["standard"]) for page in pages] == [
            (100, 599),
            (500, 598),
        ]
        assert http.get("/api/v1/events?limit=501", headers=token).status_code == 422

    within_one_minute(scenario)


def test_8_a_token_lives_an_hour(http):
    form = GRANT | {"client_id": new_name(), "client_secret": CLIENT_SECRET}
    before = int(time.time())
    answer = http.post("/connect/token", data=form).json()
    claims = jwt.decode(answer["access_token"], options={"verify_signature": False})
    assert answer["expires_in"] == 3600
    assert before <= claims["exp"] - 3600 <= time.time()


def test_tokens_are_counted_by_address_whatever_the_client(server, http):
    def scenario():
        with server.client(new_address()) as caller:
            answers = [
                caller.post("/connect/token", data=GRANT, auth=(new_name(), CLIENT_SECRET)) for _ in range(61)
            ]
        assert [answer.status_code for answer in answers] == [200] * 60 + [429]
        assert bearer(http, new_name())

    within_one_minute(scenario)


@pytest.mark.parametrize(
    ("form", "auth", "status", "error"),
    [
        (GRANT, ("demo-acme", "wrong"), 401, "invalid_client"),
        (GRANT, ("acme", CLIENT_SECRET), 401, "invalid_client"),
        (GRANT, None, 401, "invalid_client"),
        ({"grant_type": "password"}, ("demo-acme", CLIENT_SECRET), 400, "unsupported_grant_type"),
    ],
)
def test_a_bad_token_request_gets_no_token(http, form, auth, status, error):
    answer = http.post("/connect/token", data=form, auth=auth)
    assert (answer.status_code, answer.json()) == (status, {"error": error})


def test_a_forged_token_gets_a_401_and_spends_nothing_of_the_client_it_names(http):
    name = new_name()
    forged = jwt.encode({"client_id": name, "aud": "evidence-api", "exp": time.time() + 60}, "x" * 32)
    assert http.get(EVENTS, headers={"Authorization": f"Bearer {forged}"}).status_code == 401
    assert remaining(http.get(EVENTS, headers=bearer(http, name))) == {"standard": 599}


def test_a_full_report_is_a_pdf_whose_signature_covers_it(http):
    with warnings.catch_warnings(action="ignore"):  # pyHanko imports names that cryptography has deprecated
        from pyhanko.pdf_utils.reader import PdfFileReader
        from pyhanko.sign.validation import validate_pdf_signature
        from pyhanko_certvalidator import ValidationContext

    def is_intact(pdf):
        (signature,) = PdfFileReader(BytesIO(pdf)).embedded_signatures
        status = validate_pdf_signature(signature, ValidationContext(trust_roots=[signature.signer_cert]))
        return status.intact and status.valid

    report = http.get("/api/v1/evidence/0", headers=bearer(http, new_name())).content
    assert PdfFileReader(BytesIO(report)).root["/Pages"]["/Count"] > 10
    assert is_intact(report)
    assert not is_intact(report.replace(b"Evidence for", b"Evidence not"))
