"""A primary that Sentinels choose."""

from __future__ import annotations

from caudal.stores.redis.node import Node
from caudal.stores.redis.script import Script
from caudal.stores.redis.server import Server, ask_any
from caudal.stores.redis.url import Location


class Sentinels(Server):
    # After a planned failover the old primary goes on taking writes for some seconds, with no error to see.
    always_watched = True

    def __init__(self, location: Location, script: Script, timeout_s: float) -> None:
        super().__init__(location, script, timeout_s)
        self._sentinels = [
            Node(address, location.tls, location.sentinel_options, timeout_s) for address in location.addresses
        ]

    def close(self) -> None:
        super().close()
        for sentinel in self._sentinels:
            sentinel.close()

    def _discover(self) -> list[Node]:
        _, (host, port) = ask_any(self._sentinels, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._location.service)
        return [self._node((host.decode(), int(port)))]
