"""Real Redis servers on free loopback ports. CAUDAL_TEST_REDIS names another program, such as valkey-server."""

import functools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.processes import free_port, running, wait_until

TOOLS = Path(__file__).parents[2] / ".tools" / "redis"


@functools.cache
def _find_or_install():
    def find():
        return shutil.which("redis-server", path=f"{TOOLS / 'bin'}{os.pathsep}{os.environ['PATH']}")

    installers = [["micromamba", "create", "-y", "-p", TOOLS, "-c", "conda-forge", "redis-server"]]
    if os.geteuid() == 0:
        installers += [["apt-get", "update"], ["apt-get", "install", "-y", "redis-server"]]
    for command in installers:
        if not find() and shutil.which(command[0]):
            subprocess.run(command, stdin=subprocess.DEVNULL, check=False)
    return find()


def server_program():
    return (
        os.environ.get("CAUDAL_TEST_REDIS")
        or _find_or_install()
        or pytest.skip(
            "redis-server is not installed: `apt install redis-server`, `brew install redis`, "
            "or set CAUDAL_TEST_REDIS to its path"
        )
    )


class RedisServer:
    """Runs for the length of a `with` block, in which it can be killed, frozen and started again."""

    def __init__(self, *settings, sentinel=False, password=None):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"redis://{self.address}/0"
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, protocol=2, retry=Retry(NoBackoff(), 0)
        )
        self._settings = [f"port {self.port}", "bind 127.0.0.1", *settings]
        self._settings += [f"requirepass {password}"] if password else []
        self._settings += [] if sentinel else ['save ""', "repl-diskless-sync-delay 0"]
        self._flags = ["--sentinel"] if sentinel else []
        self._running = ExitStack()

    def __enter__(self):
        self._program = Path(server_program()).absolute()
        self.folder = Path(tempfile.mkdtemp(prefix="redis-"))
        (self.folder / "redis.conf").write_text("\n".join(self._settings) + "\n")
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def start(self):
        command = [self._program, self.folder / "redis.conf", *self._flags]
        self.process = self._running.enter_context(running(command, self.port, cwd=self.folder))
        wait_until(self._answers, what="Redis to load")

    def kill(self):
        self.client.connection_pool.disconnect()
        self._running.close()

    def require_password(self, password):
        """From its next start on."""
        with (self.folder / "redis.conf").open("a") as settings:
            settings.write(f"requirepass {password}\n")
        self.client.connection_pool.connection_kwargs["password"] = password
        self.client.connection_pool.reset()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def ask(self, *command):
        """The raw reply."""
        connection = self.client.connection_pool.get_connection()
        try:
            connection.send_command(*command)
            return connection.read_response()
        finally:
            self.client.connection_pool.release(connection)

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()


@contextmanager
def cluster(replicas=False):
    """Three primaries that share the slots, then if asked a replica of each."""
    with ExitStack() as stack:
        settings = ["cluster-enabled yes", "cluster-node-timeout 1500", "cluster-replica-validity-factor 0"]
        settings += ["cluster-require-full-coverage no"]
        nodes, bus_ports = [], []
        for _ in range(6 if replicas else 3):
            bus_ports.append(free_port())
            nodes.append(stack.enter_context(RedisServer(*settings, f"cluster-port {bus_ports[-1]}")))
        for index, node in enumerate(nodes):
            node.id = node.ask("CLUSTER", "MYID")
            node.ask("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            if index < 3:
                node.ask("CLUSTER", "ADDSLOTSRANGE", 16384 * index // 3, 16384 * (index + 1) // 3 - 1)
        for node, bus_port in zip(nodes[1:], bus_ports[1:], strict=True):
            nodes[0].ask("CLUSTER", "MEET", "127.0.0.1", node.port, bus_port)

        def all_say(*command, test):
            wait_until(lambda: all(test(node.ask(*command)) for node in nodes), what="the cluster to form")

        all_say("CLUSTER", "NODES", test=lambda reply: all(node.id in reply for node in nodes))
        for primary, replica in zip(nodes, nodes[3:], strict=False):
            replica.ask("CLUSTER", "REPLICATE", primary.id)
        for replica in nodes[3:]:
            wait_for_replica(replica)
        all_say("CLUSTER", "NODES", test=lambda reply: reply.count(b"slave") == len(nodes) - 3)
        all_say("CLUSTER", "INFO", test=lambda reply: b"cluster_state:ok" in reply)
        yield nodes


def cluster_url(nodes):
    return f"redis+cluster://{','.join(node.address for node in nodes[:3])}"


def wait_for_replica(replica):
    wait_until(lambda: replica.client.info().get("master_link_status") == "up", what="the replica to catch up")
