"""API B under `caudal serve`, on each store, with its policy as shipped but for a shorter advised wait."""

import math
import os
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from io import BytesIO
from json import loads
from shutil import rmtree
from zipfile import ZipFile

import pytest

from caudal.client import wait_for_job
from examples.callers import begin_upload, signed_form, upload
from examples.windows import remaining, within_one_minute
from tests.examples.callers import new_address, new_name
from tests.support.processes import wait_until

HOURS_8 = 8 * 3600
ADVICE_S = 2


@pytest.fixture
def http(assembly_server):
    with assembly_server.client(new_address()) as client:
        yield client


@pytest.fixture
def create(assembly_server, http):
    def create(workspace, path="/assemblies", files=None, **options):
        return http.post(path, data=signed_form(workspace, assembly_server.secret, **options), files=files)

    return create


def refusal_with(retry_in):
    return {"error": "RATE_LIMIT_REACHED", "message": "Request limit reached", "info": {"retryIn": retry_in}}


def unpacked(http, assembly):
    finished = wait_for_job(http, assembly["assembly_url"], timeout=60, interval=0.1)
    archive = ZipFile(BytesIO(http.get(finished["archive_url"]).content))
    return {name: archive.read(name) for name in archive.namelist()}


def expired(http, assembly):
    def poll():
        time.sleep(0.1)
        return "error" in (status := http.get(assembly["assembly_url"])).json() and status

    return wait_until(poll, what="the assembly to expire")


def test_1_4_a_workspace_creates_250_a_minute_and_is_told_the_exact_wait(assembly_server):
    def scenario():
        form = signed_form(new_name(), assembly_server.secret, uploads=1)
        with assembly_server.client(new_address()) as http, ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(lambda _: http.post("/assemblies", data=form), range(255)))
            sent = time.time()
            refusal = http.post("/assemblies", data=form)
        assert Counter(answer.status_code for answer in answers) == {200: 250, 429: 5}
        assert {remaining(answer)["creations"] for answer in answers if answer.is_success} == set(range(250))
        assert refusal.status_code == 429
        wait, next_minute = int(refusal.headers["retry-after"]), sent // 60 * 60 + 60
        assert refusal.json() == refusal_with(wait)
        assert math.ceil(next_minute - time.time()) <= wait <= math.ceil(next_minute - sent)

    within_one_minute(scenario)


def test_2_4_a_workspace_runs_2500_in_each_region_and_an_enterprise_more(assembly_limiter, http, create):
    workspace = new_name()
    assembly_limiter.grant("creations", 10_000, workspace=workspace)
    for _ in range(2499):
        assembly_limiter.jobs.start("assembly", workspace=workspace, region="eu")
    assembly_limiter.revoke("creations", workspace=workspace)
    assembly_limiter.reset("creations", workspace=workspace)

    last = create(workspace, uploads=1)
    assert (last.status_code, remaining(last)["assembly"]) == (200, 0)
    refusal = create(workspace)
    assert (refusal.status_code, refusal.json()) == (429, refusal_with(ADVICE_S))
    assert create(workspace, region="us").status_code == 200

    assert http.delete(last.json()["assembly_url"]).json()["ok"] == "ASSEMBLY_CANCELED"
    assert [create(workspace, uploads=1).status_code for _ in range(2)] == [200, 429]

    assembly_limiter.set_plan("enterprise", workspace=workspace)
    raised = create(workspace)
    assert remaining(raised)["assembly"] == 10_000 - 2501
    assert '"creations";q=1000;' in raised.headers["ratelimit-policy"]


def test_3_each_phase_has_8_hours_from_its_own_start(http, create):
    before = time.time()
    assembly = create(new_name(), uploads=1).json()
    uploading = time.time()
    assert assembly["ok"] == "ASSEMBLY_UPLOADING"
    assert before <= assembly["deadline"] - HOURS_8 <= uploading
    upload(http, assembly, "a.txt", b"a")
    executing = http.get(assembly["assembly_url"]).json()
    assert executing["phase"] == "execution"
    assert uploading <= executing["deadline"] - HOURS_8 <= time.time()


def test_3_5_a_short_execution_deadline_leaves_the_upload_alone_and_a_replay_has_the_inputs(
    assembly_limiter, http, create
):
    workspace, content = new_name(), os.urandom(1 << 20)  # which takes far longer than 5 ms to compress
    assembly_limiter.grant("assembly", within={"execution": "5ms"}, workspace=workspace)
    assembly = create(workspace, uploads=1).json()
    time.sleep(0.05)
    upload(http, assembly, "noise.bin", content)
    status = expired(http, assembly)
    assert (status.status_code, status.json()["error"], status.json()["phase"]) == (
        200,
        "ASSEMBLY_EXPIRED",
        "execution",
    )

    assembly_limiter.revoke("assembly", workspace=workspace)
    replay = create(workspace, f"{assembly['assembly_url']}/replay").json()
    assert replay["assembly_id"] != assembly["assembly_id"] == replay["parent_id"]
    assert unpacked(http, replay) == {"noise.bin": content}
    assert http.get(assembly["assembly_url"]).json() == status.json()


def test_5_nothing_revives_an_expired_upload_and_a_replay_needs_its_inputs(
    assembly_server, assembly_limiter, http, create
):
    workspace = new_name()
    assembly_limiter.grant("assembly", 1, within={"upload": "100ms"}, workspace=workspace)
    assembly = create(workspace, uploads=1).json()
    status = expired(http, assembly)
    assert (status.status_code, status.json()["phase"]) == (200, "upload")
    assert http.post(assembly["tus_url"], headers={"Upload-Length": "1"}).status_code == 410
    again = create(workspace, assembly["assembly_url"], uploads=1)
    assert (again.status_code, again.json()["error"]) == (200, "ASSEMBLY_EXPIRED")

    replay_url = f"{assembly['assembly_url']}/replay"
    assert create(new_name(), replay_url).status_code == 403
    assert create(workspace, replay_url).json()["parent_id"] == assembly["assembly_id"]
    rmtree(assembly_server.folder / "files" / assembly_limiter.jobs.get(assembly["assembly_id"]).data["folder"])
    assert create(workspace, replay_url).json()["error"] == "ASSEMBLY_INPUTS_GONE"


def test_attached_and_resumed_uploads_come_back_in_the_archive(http, create):
    assembly = create(new_name(), files={"file": ("../a.txt", b"attached")}, uploads=1).json()
    url = begin_upload(http, assembly, "b.txt", len(b"in two parts"))
    http.patch(url, content=b"in two", headers={"Upload-Offset": "0"})
    assert http.patch(url, content=b"in two", headers={"Upload-Offset": "0"}).status_code == 409
    assert http.get(assembly["assembly_url"]).json()["ok"] == "ASSEMBLY_UPLOADING"
    http.patch(url, content=b" parts", headers={"Upload-Offset": http.head(url).headers["upload-offset"]})
    assert unpacked(http, assembly) == {"_a.txt": b"attached", "b.txt": b"in two parts"}


def test_bad_calls_get_the_apis_errors(http, create):
    running = create(workspace := new_name(), uploads=1).json()["assembly_url"]
    answers = [
        http.post("/assemblies", data=signed_form(workspace, "another secret")),
        create("not-a-demo"),
        create(workspace, region="mars"),
        create(workspace, auth={"key": workspace, "expires": "2020/01/01 00:00:00+00:00"}),
        create(new_name(), running),
        create(workspace, f"{running}/replay"),
        http.get("/assemblies/unknown"),
        http.get(f"{running}/archive"),
    ]
    assert [(answer.status_code, answer.json()["error"]) for answer in answers] == [
        (401, "INVALID_SIGNATURE"),
        (400, "INVALID_PARAMS_FIELD"),
        (400, "INVALID_PARAMS_FIELD"),
        (401, "AUTH_EXPIRED"),
        (409, "ASSEMBLY_CONFLICT"),
        (409, "ASSEMBLY_CONFLICT"),
        (404, "ASSEMBLY_NOT_FOUND"),
        (404, "ARCHIVE_NOT_FOUND"),
    ]


@pytest.mark.parametrize(
    ("path", "connections", "allowed", "message"),
    [
        ("/health", "kept open", 100, "Too many connections are open"),
        ("/health", "closed", 200, "Too many connections were opened"),
        ("/assemblies/unknown", "reused", 100, "ended in errors"),
        ("/health", "reused", 1000, "Too many requests came"),
    ],
    ids=["connections", "connection_rate", "error_rate", "request_rate"],
)
def test_6_each_flood_trips_the_guard_for_its_own_address(
    assembly_server, http, path, connections, allowed, message
):
    address, connection, served = new_address(), None, 0
    with ExitStack() as stack:
        while served <= 3 * allowed:
            if connections != "reused" or not connection:
                connection = HTTPConnection("127.0.0.1", assembly_server.port, 30, (address, 0))
                stack.enter_context(closing(connection))
            connection.request("GET", path)
            answer = connection.getresponse()
            body = loads(answer.read())
            if answer.status == 429:
                break
            served += 1
            if connections == "closed":
                connection.close()
        assert http.get("/health").status_code == 200
    # The windows slide, so a slow flood gets somewhat further.
    assert allowed <= served < 3 * allowed
    assert message in body.pop("message")
    assert body == {"error": "429 Too Many Requests", "hostname": socket.gethostname()}
