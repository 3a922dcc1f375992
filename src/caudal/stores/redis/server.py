"""A single primary, and the breaker in front of it.

Once a node fails, calls to it fail at once. A thread probes it, so no request pays to find out that it is back.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from redis.exceptions import AskError, RedisError

from caudal.engine.steps import Batch
from caudal.errors import CaudalError, StoreFault, StoreUnavailable
from caudal.stores.redis.background import Background
from caudal.stores.redis.node import Node
from caudal.stores.redis.script import BATCHES_PER_CALL, PROBE, Command, Result, Script, results
from caudal.stores.redis.url import Address, Location

logger = logging.getLogger("caudal")

PROBE_EVERY_S = 0.5


class Server:
    always_watched = False

    def __init__(self, location: Location, script: Script, timeout_s: float) -> None:
        self.degraded = False
        self._location = location
        self._script = script
        self._timeout_s = timeout_s
        self._nodes: dict[Address, Node] = {}
        self._primaries: list[Node] = []
        self._outage = ""
        self._announcements = [True]  # popped by the one thread that gets to log an outage
        self._watcher = Background("caudal-redis-watch")
        self._closed = False

    def apply_all(self, batches: Sequence[Batch], even_if_full: bool) -> list[Result]:
        """Raises if there is no primary to send them to."""
        (node,) = self.primaries()
        calls = in_calls(batches)
        replies = self.send(node, [self._script.command(call, even_if_full) for call in calls])
        applied: list[Result] = []
        for index, reply in enumerate(replies):
            applied += results(node.in_a_cluster() if isinstance(reply, AskError) else reply, calls[index])
        return applied

    async def apply_on_loop(self, batch: Batch) -> Result | None:
        """None if it needs more than one trip that cannot block. Nothing has run then."""
        if self.degraded or not self._primaries:
            return None
        (node,) = self.primaries()
        reply = await node.send_on_loop(self._script.command((batch,), False))
        if outage := node.outage:
            self._went_down(outage)
        return None if reply is None or isinstance(reply, RedisError) else results(reply, (batch,))[0]

    def primaries(self, afresh: bool = False) -> list[Node]:
        if self.degraded or self.always_watched:
            self._watcher.keep_running(self._watch)  # on every call, as a forked child has no thread yet
        if (afresh or not self._primaries) and not self.degraded:
            try:
                self._primaries = self._discover()
            except StoreUnavailable as error:
                if not self._primaries:  # or those last known may serve as well as ever
                    self._went_down(str(error))
        if not self._primaries:
            raise StoreUnavailable(self._outage)
        return self._primaries

    def send(self, node: Node, commands: Sequence[Command], asking: bool = False) -> list[Any]:
        replies = [StoreUnavailable(node.outage)] * len(commands) if node.outage else node.send(commands, asking)
        if outage := node.outage:
            self._went_down(outage)
        return replies

    def close(self) -> None:
        self._closed = True
        for node in list(self._nodes.values()):
            node.close()

    def _discover(self) -> list[Node]:
        return [self._node(self._location.addresses[0])]

    def _node(self, address: Address) -> Node:
        if address not in self._nodes:  # of two threads' nodes, both must go on with the same one
            node = Node(address, self._location.tls, self._location.options, self._timeout_s)
            self._nodes.setdefault(address, node)
        return self._nodes[address]

    def _probe(self, node: Node) -> None:
        node.ask(*PROBE)

    def _is_back(self, node: Node) -> bool:
        node.close()  # its idle connections may be as dead as the one that failed
        try:
            self._probe(node)
        except CaudalError as error:
            return isinstance(error, StoreFault)  # which is no outage, so callers must meet it
        return True

    def _went_down(self, outage: str) -> None:
        self._outage, self.degraded = outage, True
        with suppress(IndexError):
            self._announcements.pop()
            logger.warning("%s Decisions follow on_store_failure until it is back.", outage)
        self._watcher.keep_running(self._watch)

    def _watch(self) -> bool:
        time.sleep(PROBE_EVERY_S)
        if self._closed:
            return False
        try:
            self._primaries = self._discover()
        except StoreFault:
            self.degraded = self.degraded and bool(self._primaries)  # so that callers meet the fault
        except StoreUnavailable:
            pass
        for node in list(self._nodes.values()):
            if node.outage and (node not in self._primaries or self._is_back(node)):
                node.outage = None
        if self.degraded and self._primaries and not any(node.outage for node in self._primaries):
            self.degraded, self._announcements = False, [True]
            logger.warning("Redis is back. Decisions are shared again.")
        if self._closed:
            self.close()
        return self.degraded or self.always_watched


def in_calls(batches: Sequence[Batch]) -> list[Sequence[Batch]]:
    if len(batches) <= BATCHES_PER_CALL:
        return [batches]
    return [batches[start : start + BATCHES_PER_CALL] for start in range(0, len(batches), BATCHES_PER_CALL)]


def ask_any(nodes: list[Node], *command: str) -> tuple[Node, Any]:
    """The first answer that is not empty, and who gave it. Those that failed are asked last from then on."""
    errors: list[CaudalError] = []
    for node in list(nodes):
        try:
            if reply := node.ask(*command):
                return node, reply
            errors.append(StoreFault(f"{node.name} has no answer to {' '.join(command)}. Check the store's URL."))
        except CaudalError as error:
            errors.append(error)
        nodes[:] = [*(other for other in nodes if other is not node), node]
    raise next((error for error in errors if isinstance(error, StoreFault)), errors[0])
