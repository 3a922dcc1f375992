"""Runs an example on loopback for the length of a `with` block, and leaves nothing behind.

The demo, the tests and the benchmarks all start their servers here.
"""

import os
import secrets
import signal
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

EXAMPLES = Path(__file__).parent
CAUDAL = [sys.executable, "-m", "caudal"]
START_TIMEOUT_S = 90

_TLS = ssl.create_default_context()  # slow to make, so every client shares one

Edits = Mapping[str, str]
"""Text to replace in the example's caudal.toml, such as {"/minute": "/3s"}."""


@dataclass(frozen=True)
class Server:
    port: int
    workers: int
    folder: Path
    store: str
    secret: str

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def policy(self) -> Path:
        return self.folder / "caudal.toml"

    @property
    def environment(self) -> dict[str, str]:
        return os.environ | {
            "CAUDAL_POLICY": str(self.policy),
            "CAUDAL_STORE": self.store,
            "CAUDAL_HOST_STORE": str(self.folder / "host"),
            "ASSEMBLY_FILES": str(self.folder / "files"),
            "ASSEMBLY_SIGNING_SECRET": self.secret,
            "EVIDENCE_TOKEN_SECRET": self.secret,
            "TMPDIR": str(self.folder),
        }

    def caudal(self, *arguments: str) -> str:
        """Run the `caudal` command on this server's policy and store, and return what it printed."""
        return subprocess.check_output([*CAUDAL, *arguments], env=self.environment, text=True)

    def client(self, address: str = "127.0.0.1") -> httpx.Client:
        """A plain client, which calls from `address` and keeps its connections, and so its workers."""
        limits = httpx.Limits(keepalive_expiry=None)
        transport = httpx.HTTPTransport(local_address=address, limits=limits, verify=_TLS)
        return httpx.Client(base_url=self.url, transport=transport, timeout=60)


@contextmanager
def evidence_api(workers: int = 4, edits: Edits | None = None, limited: bool = True) -> Iterator[Server]:
    app = "examples.evidence_api.app:" + ("app" if limited else "api")
    patience = ["--timeout-keep-alive=600", f"--timeout-worker-healthcheck={START_TIMEOUT_S}"]
    command = [sys.executable, "-m", "uvicorn", app, "--no-access-log", *patience]
    with _serving("evidence_api", command, workers, edits or {}, None) as server:
        yield server


@contextmanager
def assembly_api(workers: int = 2, edits: Edits | None = None, store: str | None = None) -> Iterator[Server]:
    command = [*CAUDAL, "serve", "--app", "examples.assembly_api.app:app"]
    with _serving("assembly_api", command, workers, edits or {}, store) as server:
        yield server


@contextmanager
def one_client_per_worker(server: Server, address: str = "127.0.0.1") -> Iterator[list[httpx.Client]]:
    """Connects until every worker has answered."""
    by_worker: dict[int, httpx.Client] = {}
    deadline = time.monotonic() + START_TIMEOUT_S
    with ExitStack() as kept:
        while len(by_worker) < server.workers:
            if time.monotonic() > deadline:
                raise TimeoutError(f"Only {len(by_worker)} of {server.workers} workers answered.")
            with ExitStack() as trial:
                client = trial.enter_context(server.client(address))
                if by_worker.setdefault(client.get("/health").json()["worker"], client) is client:
                    kept.push(trial.pop_all())
            time.sleep(0.06)  # slowly enough not to trip a guard
        yield list(by_worker.values())


@contextmanager
def _serving(name: str, command: Sequence[str], workers: int, edits: Edits, store: str | None) -> Iterator[Server]:
    with TemporaryDirectory(prefix="caudal-example-") as temporary:
        folder = Path(temporary)
        server = Server(_free_port(), workers, folder, store or str(folder / "store"), secrets.token_hex(32))
        server.policy.write_text(_edited((EXAMPLES / name / "caudal.toml").read_text(), edits))
        with (folder / "server.log").open("wb") as log:
            process = subprocess.Popen(
                [*command, f"--port={server.port}", f"--workers={workers}"],
                cwd=EXAMPLES.parent,
                env=server.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            _wait_until_serving(server, process)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_until_serving(server: Server, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError), one_client_per_worker(server):
            return
        time.sleep(0.1)
    raise RuntimeError(f"The server did not start:\n{(server.folder / 'server.log').read_text()}")


def _edited(policy: str, edits: Edits) -> str:
    for old, new in edits.items():
        if old not in policy:
            raise ValueError(f"The example's policy has no {old!r} to replace.")
        policy = policy.replace(old, new)
    return policy


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
