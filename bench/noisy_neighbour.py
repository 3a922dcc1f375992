"""What one client's flood of evidence calls does to another's ordinary calls: `python -m bench.noisy_neighbour`.

The server is the evidence example on four workers, building full reports. The flood has a process of its own.
Ordinary calls leave on a schedule and are timed from it, so a stalled server cannot hide by slowing the caller.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import count
from multiprocessing.synchronize import Event
from statistics import median, quantiles

from examples.callers import bearer
from examples.launch import Server, evidence_api

FLOOD_CONNECTIONS = 16
LONGEST_FLOOD_S = 180
CALLS_A_SECOND = 20
SECONDS_EACH = 10

Headers = dict[str, str]


def main() -> None:
    print(f"{'Ordinary calls':48}{'calls':>7}{'median':>12}{'p99':>12}")
    with evidence_api(limited=False) as server:
        quiet, noisy = tokens(server)
        report("Without Caudal, no flood", latencies(server, quiet, lasting(SECONDS_EACH)))
        with flooding(server, noisy):
            report("Without Caudal, flooded", latencies(server, quiet, lasting(SECONDS_EACH)))
    with evidence_api() as server:
        quiet, noisy = tokens(server)
        server.caudal("plan", "enterprise", "client=demo-quiet")  # for enough calls to have a p99
        report("With Caudal, no flood", latencies(server, quiet, lasting(SECONDS_EACH)))
        with flooding(server, noisy) as shut_out:
            report("With Caudal, while the flood spends its quota", latencies(server, quiet, shut_out.is_set))
            report("With Caudal, while the flood is refused", latencies(server, quiet, lasting(SECONDS_EACH)))


def tokens(server: Server) -> tuple[Headers, Headers]:
    with server.client() as http:
        return bearer(http, "demo-quiet"), bearer(http, "demo-noisy")


def lasting(seconds: float) -> Callable[[], bool]:
    ends_at = time.monotonic() + seconds
    return lambda: time.monotonic() >= ends_at


def latencies(server: Server, token: Headers, is_over: Callable[[], bool]) -> list[float]:
    def timed(due: float) -> float:
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
            if (status := get(connection, "/api/v1/events", token)) != 200:
                raise RuntimeError(f"An ordinary call got {status}.")
        return time.monotonic() - due

    began, calls = time.monotonic(), []
    with ThreadPoolExecutor(64) as pool:
        for number in count():
            if is_over() or number > LONGEST_FLOOD_S * CALLS_A_SECOND:
                break
            due = began + number / CALLS_A_SECOND
            time.sleep(max(0, due - time.monotonic()))
            calls.append(pool.submit(timed, due))
    return [call.result() for call in calls]


@contextmanager
def flooding(server: Server, token: Headers) -> Iterator[Event]:
    """Yields an event that is set once every connection has been refused, so that no report is being built."""
    context = multiprocessing.get_context("spawn")
    begun, shut_out = context.Event(), context.Event()
    process = context.Process(target=flood, args=(server.port, token, begun, shut_out))
    process.start()
    try:
        if not begun.wait(60):
            raise RuntimeError("The flood did not start.")
        yield shut_out
        if not process.is_alive():
            raise RuntimeError("The flood ended before the measurement did.")
    finally:
        process.kill()
        process.join()


def flood(port: int, token: Headers, begun: Event, shut_out: Event) -> None:
    refused, is_over = set(), lasting(LONGEST_FLOOD_S)

    def never_wait(number: int) -> None:
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        while not is_over():
            status = get(connection, "/api/v1/evidence/0", token)
            if status == 429 and number not in refused:
                refused.add(number)
                if len(refused) == FLOOD_CONNECTIONS:
                    shut_out.set()
            elif status not in (200, 429):
                raise RuntimeError(f"An evidence call got {status}.")

    with ThreadPoolExecutor(FLOOD_CONNECTIONS) as pool:
        loops = pool.map(never_wait, range(FLOOD_CONNECTIONS))
        begun.set()
        list(loops)


def get(connection: HTTPConnection, path: str, token: Headers) -> int:
    connection.request("GET", path, headers=token)
    response = connection.getresponse()
    response.read()
    return response.status


def report(label: str, seconds: list[float]) -> None:
    p99 = quantiles(seconds, n=100, method="inclusive")[-1]
    print(f"{label:48}{len(seconds):7}{median(seconds) * 1000:9.1f} ms{p99 * 1000:9.1f} ms", flush=True)


if __name__ == "__main__":
    main()
