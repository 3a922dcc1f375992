"""Opens the ports and keeps the workers running. A single worker runs in this process."""

from __future__ import annotations

import logging
import multiprocessing
import os
import resource
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from caudal.errors import CaudalError, PolicyError
from caudal.limiter.opening import MEMORY, locate
from caudal.server.listener import Ports, bind, url_of
from caudal.server.policy_file import PolicyFile
from caudal.server.settings import Settings
from caudal.server.worker import Worker

logger = logging.getLogger("caudal")

_TICK_S = 0.1
_RETRY_AFTER_S = 5.0
_SHUTDOWN_GRACE_S = 10  # after the drain, for the application's own shutdown
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT. A mistake raises before anything is served."""
    _log_to_stderr()
    policy_file = PolicyFile(settings.policy)
    if settings.workers > 1 and locate(policy_file.policy, None).lower() == MEMORY:
        raise PolicyError(f"Workers cannot share a {MEMORY} store. Set `store` to a folder or a Redis URL.")
    with suppress(ValueError, OSError):  # the usual 1,024 open files are only 500 callers
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as stack:
        public = stack.enter_context(bind(settings.host, settings.port, settings.stall_timeout_s))
        admin = None
        if settings.admin_port is not None:
            admin = stack.enter_context(bind(settings.admin_host, settings.admin_port, settings.stall_timeout_s))
        ports = Ports(public, admin)
        if settings.workers == 1:
            Worker(settings, policy_file, ports, on_ready=lambda: _announce(settings, ports)).run()
        else:
            Supervisor(settings, policy_file, ports).run()


class Supervisor:
    """Each worker has a pipe, on which it sends None when ready, each policy it takes, or why it cannot start."""

    def __init__(self, settings: Settings, policy_file: PolicyFile, ports: Ports) -> None:
        self._settings, self._policy_file, self._ports = settings, policy_file, ports
        self._workers: dict[Connection, BaseProcess] = {}
        self._ready: set[Connection] = set()
        self._serving = self._stopping = False
        self._next_start = 0.0

    def run(self) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, self._stop_soon)
        signal.signal(signal.SIGHUP, lambda *_: None)  # some send it to reload, and workers notice edits unasked
        try:
            while not self._stopping:
                while len(self._workers) < self._settings.workers and time.monotonic() >= self._next_start:
                    self._start_worker()
                wait(list(self._workers), _TICK_S)
                for pipe, process in list(self._workers.items()):
                    self._check_on(pipe, process)
        finally:
            self._stop_workers()

    def _stop_soon(self, *_: object) -> None:
        self._stopping = True

    def _start_worker(self) -> None:
        pipe, theirs = multiprocessing.Pipe()
        arguments = self._settings, self._policy_file, self._ports, theirs
        process = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
        with theirs:
            process.start()
        self._workers[pipe] = process

    def _check_on(self, pipe: Connection, process: BaseProcess) -> None:
        alive = process.is_alive()  # asked first, so that its last words are read below
        with suppress(EOFError, ConnectionError):
            while pipe.poll():
                self._hear(pipe, pipe.recv())
        if alive or self._stopping:
            return
        del self._workers[pipe]
        pipe.close()
        ending = f"Worker {process.pid} ended with status {process.exitcode}."
        if not self._serving:
            raise CaudalError(ending)
        logger.warning("%s Another takes its place.", ending)
        if pipe not in self._ready:
            self._next_start = time.monotonic() + _RETRY_AFTER_S
        self._ready.discard(pipe)

    def _hear(self, pipe: Connection, news: PolicyFile | CaudalError | None) -> None:
        if isinstance(news, PolicyFile):
            self._policy_file = news  # so that a new worker can start while the file is broken
        elif news is None:
            self._ready.add(pipe)
            if not self._serving and len(self._ready) == self._settings.workers:
                self._serving = True
                _announce(self._settings, self._ports)
        elif self._serving:
            logger.error("%s", news)
        else:
            raise news

    def _stop_workers(self) -> None:
        for listening in filter(None, self._ports):
            listening.close()  # or the kernel would go on queueing callers for nobody
        for process in self._workers.values():
            process.terminate()
        deadline = time.monotonic() + self._settings.drain_timeout_s + _SHUTDOWN_GRACE_S
        for process in self._workers.values():
            process.join(max(0, deadline - time.monotonic()))
            process.kill()


def _work(settings: Settings, policy_file: PolicyFile, ports: Ports, pipe: Connection) -> None:
    def tell(news: PolicyFile | CaudalError | None = None) -> None:
        with suppress(ConnectionError):
            pipe.send(news)

    _log_to_stderr()
    threading.Thread(target=_stop_when_orphaned, args=[pipe], daemon=True).start()
    try:
        Worker(settings, policy_file, ports, on_ready=tell, on_reload=tell).run()
    except CaudalError as error:
        tell(error)


def _stop_when_orphaned(pipe: Connection) -> None:
    wait([pipe])  # the supervisor never writes, so this is its end closing
    os.kill(os.getpid(), signal.SIGTERM)


def _announce(settings: Settings, ports: Ports) -> None:
    def url(listening: socket.socket) -> str:
        return url_of(listening, secure=settings.tls_cert is not None)

    logger.info("Serving %s on %s.", settings.upstream or settings.app or "decisions", url(ports.public))
    if ports.admin:
        logger.info("The admin port is %s.", url(ports.admin))


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s caudal[%(process)d] %(levelname)s %(message)s"))
    for name, level in ("caudal", logging.INFO), ("uvicorn", logging.WARNING):
        log = logging.getLogger(name)
        log.handlers, log.propagate = [handler], False
        log.setLevel(level)
