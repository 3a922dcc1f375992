"""Both reference APIs, running for real: `python -m examples.demo`. Every line shown is checked."""

import json
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from typing import Any
from zipfile import ZipFile

import httpx
from rich.console import Console
from rich.text import Text

from caudal.client import wait_for_job
from examples.callers import bearer, signed_form, upload
from examples.launch import Server, assembly_api, evidence_api, one_client_per_worker
from examples.windows import remaining, seconds_left, within_one_minute

EVIDENCE = "/api/v1/evidence/7?size=1"  # the smallest report, to keep the demo quick
UPLOAD_WITHIN_S = 4
NEEDS_S = 8  # of a minute, for each part that counts

console = Console(highlight=False, markup=False, soft_wrap=True)
_takes = Counter[tuple[str, ...]]()


def main() -> None:
    heading("The evidence API, on four uvicorn workers")
    with evidence_api(workers=4) as server, one_client_per_worker(server) as workers:
        within_one_minute(lambda: show_counters(server, workers))

    heading(f"The assembly API, on `caudal serve`, with {UPLOAD_WITHIN_S} s for an upload in place of 8 h")
    edits = {'"upload", within = "8h"': f'"upload", within = "{UPLOAD_WITHIN_S}s"'}
    with assembly_api(edits=edits) as server, server.client() as http:
        show_jobs(server, http)
        within_one_minute(lambda: show_creation_rate(server, http))
        show_guard(http)
    heading("Everything shown was checked. examples/README.md says how to run each API by hand.")


def show_counters(server: Server, workers: list[httpx.Client]) -> None:
    acme, globex = new_take("demo-acme", "demo-globex")
    http = workers[0]
    as_acme, as_globex = bearer(http, acme), bearer(http, globex)

    def fifteen_reports(worker: httpx.Client) -> list[httpx.Response]:
        return [worker.get(EVIDENCE, headers=as_acme) for _ in range(15)]

    with ThreadPoolExecutor(len(workers)) as pool:
        reports = [report for batch in pool.map(fifteen_reports, workers) for report in batch]
    signed = sum(report.content.startswith(b"%PDF") and b"/ByteRange" in report.content for report in reports)
    check(signed, 60, f"{acme} makes 60 evidence calls, 15 on each worker, and gets 60 signed PDFs")

    refusal = http.get(EVIDENCE, headers=as_acme)
    check(refusal.status_code, 429, "The 61st is refused")
    show_response(refusal, "Retry-After", "Content-Type", "RateLimit")
    check(
        remaining(refusal).get("standard"),
        540,
        "standard has 540 left: the 60 counted there too, and the refusal did not",
    )

    other = http.get(EVIDENCE, headers=as_globex)
    check(
        (other.status_code, remaining(other).get("evidence")),
        (200, 59),
        f"{globex}, on the same address, is untouched",
    )

    run_caudal(server, "grant", "evidence", "100", f"client={acme}")
    raised = [worker.get(EVIDENCE, headers=as_acme) for worker in workers]
    check(
        [(response.status_code, remaining(response).get("evidence")) for response in raised],
        [(200, 39), (200, 38), (200, 37), (200, 36)],
        "The raise holds on the next request to each worker, and the 60 used still count",
    )
    show_response(raised[-1], "RateLimit", "RateLimit-Policy")


def show_jobs(server: Server, http: httpx.Client) -> None:
    def post(path: str = "/assemblies", **options: Any) -> httpx.Response:
        return http.post(path, data=signed_form("demo-initech", server.secret, **options))

    run_caudal(server, "grant", "assembly", "2", "workspace=demo-initech")
    stalled = [post(uploads=1).json() for _ in range(2)]
    check([job.get("ok") for job in stalled], ["ASSEMBLY_UPLOADING"] * 2, "Two assemblies wait for their uploads")
    refusal = post()
    check(refusal.json().get("error"), "RATE_LIMIT_REACHED", "A third is over the cap, lowered from 2,500 to 2")
    show_response(refusal, "Retry-After")
    check(post(region="us").status_code, 200, "Another region has room")

    time.sleep(refusal.json()["info"]["retryIn"])
    status = http.get(stalled[0]["assembly_url"])
    check(
        (status.status_code, status.json().get("error")),
        (200, "ASSEMBLY_EXPIRED"),
        "The uploads never come, and the status says ASSEMBLY_EXPIRED, with HTTP 200",
    )
    replay = post(f"{stalled[0]['assembly_url']}/replay").json()
    check(
        replay.get("parent_id"), stalled[0]["assembly_id"], "Expiry freed the slots, so a replay starts a new job"
    )
    upload(http, replay, "notes.txt", b"Hello, Caudal.")
    archive = http.get(wait_for_job(http, replay["assembly_url"], timeout=30, interval=0.1)["archive_url"])
    check(
        ZipFile(BytesIO(archive.content)).read("notes.txt"),
        b"Hello, Caudal.",
        "This time the upload arrives, and comes back packed in an archive",
    )


def show_creation_rate(server: Server, http: httpx.Client) -> None:
    (workspace,) = new_take("demo-umbrella")
    form = signed_form(workspace, server.secret, uploads=1)
    responses = [http.post("/assemblies", data=form) for _ in range(251)]
    statuses = Counter(response.status_code for response in responses)
    check(
        statuses, {200: 250, 429: 1}, f"{workspace} creates 250 assemblies in a minute, and the 251st is refused"
    )
    show_response(responses[-1], "RateLimit")


def show_guard(http: httpx.Client) -> None:
    guesses = (http.get(f"/assemblies/{guess}") for guess in range(300))
    answer = next((response for response in guesses if response.status_code != 404), None)
    check(answer and answer.json()["error"], "429 Too Many Requests", "A flood of errors trips the guard")
    if answer:
        show_response(answer, "Retry-After")


def new_take(*callers: str) -> list[str]:
    """Callers that have spent nothing, and enough of the minute for them."""
    if (wait_s := seconds_left(60)) < NEEDS_S:
        console.print(f"  (waiting {wait_s:.0f} s for the next minute, when counters return to zero)", style="dim")
        time.sleep(wait_s)
    take = _takes[callers] = _takes[callers] + 1
    if take > 1:
        console.print("  (the minute turned and counters returned to zero, so once more)", style="dim")
    return [caller if take == 1 else f"{caller}-{take}" for caller in callers]


def check(found: object, expected: object, claim: str) -> None:
    if found != expected:
        raise AssertionError(f"{claim}: expected {expected!r}, found {found!r}")
    console.print(Text.assemble(("  ✓ ", "green"), claim))


def heading(text: str) -> None:
    console.print(f"\n{text}", style="bold")


def run_caudal(server: Server, *arguments: str) -> None:
    console.print(f"  $ caudal {' '.join(arguments)}", style="cyan")
    show_lines(server.caudal(*arguments).splitlines())


def show_response(response: httpx.Response, *headers: str) -> None:
    status = f"HTTP {response.status_code} {response.reason_phrase}"
    body = [] if response.is_success else json.dumps(response.json(), indent=2).splitlines()
    show_lines([status, *(f"{name}: {response.headers[name]}" for name in headers), *body])


def show_lines(lines: list[str]) -> None:
    for line in lines:
        console.print(f"      {line}", style="dim")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    try:
        main()
    except AssertionError as failure:
        sys.exit(f"  ✗ {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
