"""Redis Cluster: sending each part of a batch to the primary that has its slot."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import AskError, MovedError, TryAgainError

from caudal.engine.steps import Batch
from caudal.errors import StoreUnavailable
from caudal.stores.redis.node import Node
from caudal.stores.redis.script import Command, Result, Script, results
from caudal.stores.redis.server import Server, ask_any, in_calls
from caudal.stores.redis.spanning import Part, apply_in_parts
from caudal.stores.redis.url import Location

logger = logging.getLogger("caudal")

_RETRY_AFTER_S = 0.01


class Cluster(Server):
    def __init__(self, location: Location, script: Script, timeout_s: float) -> None:
        super().__init__(location, script, timeout_s)
        self._known = [self._node(address) for address in location.addresses]
        self._owners: list[Node] = []  # by slot
        self._stuck: set[int] = set()  # slots whose move has outlasted the timeout, so nobody waits for it again

    def apply_all(self, batches: Sequence[Batch], even_if_full: bool) -> list[Result]:
        self.primaries()
        programs = {index: apply_in_parts(batch) for index, batch in enumerate(batches)}
        asked = {index: next(program) for index, program in programs.items()}
        applied: dict[int, Result] = {}
        while asked:
            answers = iter(self._apply_parts([part for parts in asked.values() for part in parts], even_if_full))
            for index, parts in list(asked.items()):
                try:
                    asked[index] = programs[index].send([next(answers) for _ in parts])
                except StopIteration as end:
                    applied[index] = end.value
                    del asked[index]
            even_if_full = True  # a batch that has begun must be able to finish, or to give back
        return [applied[index] for index in range(len(batches))]

    async def apply_on_loop(self, batch: Batch) -> None:
        return None  # any batch may span slots, or be redirected

    def _apply_parts(self, parts: list[Part], even_if_full: bool) -> list[Result]:
        by_tag = defaultdict(list)
        for tag, batch in parts:
            by_tag[tag].append(batch)
        calls = [(tag, call) for tag, batches in by_tag.items() for call in in_calls(batches)]
        replies = self._route(
            [(key_slot(b"%04x" % tag), self._script.command(call, even_if_full)) for tag, call in calls]
        )
        answers: defaultdict[int, list[Result]] = defaultdict(list)
        for (tag, call), reply in zip(calls, replies, strict=True):
            answers[tag] += results(reply, call)
        return [answers[tag].pop(0) for tag, _ in parts]

    def _route(self, commands: list[tuple[int, Command]]) -> list[Any]:
        """Follows redirections, which is safe: a command that is redirected has not run."""
        replies: list[Any] = [None] * len(commands)
        targets = {index: (self._owners[slot], False) for index, (slot, _) in enumerate(commands)}
        give_up_at = None
        while targets:
            trips = defaultdict(list)
            for index, target in targets.items():
                trips[target].append(index)
            targets, moving = {}, False
            for (node, asking), indexes in trips.items():
                answers = self.send(node, [commands[index][1] for index in indexes], asking)
                for index, reply in zip(indexes, answers, strict=True):
                    slot, replies[index] = commands[index][0], reply
                    if not isinstance(reply, AskError | TryAgainError):
                        self._stuck.discard(slot)
                        continue
                    give_up_at = give_up_at or time.monotonic() + self._timeout_s
                    if time.monotonic() > give_up_at or (slot in self._stuck and isinstance(reply, TryAgainError)):
                        replies[index] = self._give_up(slot)
                    elif isinstance(reply, AskError):
                        targets[index] = self._redirect(node, reply), not isinstance(reply, MovedError)
                    else:
                        targets[index], moving = (self._owners[slot], False), True
            if moving:
                time.sleep(_RETRY_AFTER_S)
        return replies

    def _redirect(self, asked: Node, redirection: AskError) -> Node:
        node = self._node((redirection.host or asked.address[0], redirection.port))
        if isinstance(redirection, MovedError):
            self._owners[redirection.slot_id] = node
            self._watcher.keep_running(self._watch)  # other slots will have moved too
        return node

    def _give_up(self, slot: int) -> StoreUnavailable:
        message = f"Slot {slot} of the Redis Cluster is taking longer to move than store_timeout."
        if slot not in self._stuck:
            self._stuck.add(slot)
            logger.warning("%s Its decisions follow on_store_failure until it has moved.", message)
        return StoreUnavailable(message)

    def _discover(self) -> list[Node]:
        # Not sorted in place, as other threads would find the list empty meanwhile.
        self._known = sorted(self._known, key=lambda node: bool(node.outage))
        asked, ranges = ask_any(self._known, "CLUSTER", "SLOTS")
        owners = [asked] * REDIS_CLUSTER_HASH_SLOTS  # for a slot with no owner, anybody can say so
        for first, last, *members in ranges:
            nodes = [self._node(((host or b"").decode() or asked.address[0], port)) for host, port, *_ in members]
            owners[first : last + 1] = [nodes[0]] * (last + 1 - first)
            self._known += [node for node in nodes if node not in self._known]
        self._owners = owners
        return list(dict.fromkeys(owners))

    def _probe(self, node: Node) -> None:
        super()._probe(node)
        if b"cluster_state:ok" not in node.ask("CLUSTER", "INFO"):
            raise StoreUnavailable
