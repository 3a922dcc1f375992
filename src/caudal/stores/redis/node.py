"""One Redis server: connections to it, and what its errors mean.

A command that may have run is never sent again, as that could charge twice. This is why we use redis-py's
connections and not its clients, which retry.
"""

from __future__ import annotations

import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hiredis import pack_command
from redis import exceptions
from redis.connection import Connection, SSLConnection, UnixDomainSocketConnection

from caudal.errors import StoreFault, StoreUnavailable
from caudal.stores.redis.background import PerProcess
from caudal.stores.redis.script import SOURCES, Command
from caudal.stores.redis.url import Address, show

# Replies that say nothing has run, and that the caller can do something about.
_FOR_THE_CALLER = (
    exceptions.AskError,
    exceptions.NoScriptError,
    exceptions.OutOfMemoryError,
    exceptions.TryAgainError,
)
_OUTAGE_CODES = frozenset({"BUSY", "CLUSTERDOWN", "MASTERDOWN", "MISCONF", "NOREPLICAS", "READONLY"})
_JUST_USED_S = 0.001  # too short a rest for a server to have hung up as idle
_LOGIN_ERRORS = (exceptions.AuthenticationError, exceptions.AuthenticationWrongNumberOfArgsError)


class Node(PerProcess):
    def __init__(self, address: Address, tls: bool, options: dict[str, Any], timeout_s: float) -> None:
        self.address = address
        self.name = f"Redis at {show(address)}"
        self.outage: str | None = None  # why it is down; set here, and cleared by whoever sees it recover
        host, port = address
        self._connection_class: Any = (
            (SSLConnection if tls else Connection) if port else UnixDomainSocketConnection
        )
        self._options = {
            **options,
            **({"host": host, "port": port} if port else {"path": host}),
            "socket_timeout": timeout_s,
            "socket_connect_timeout": timeout_s,
            # These two save a new connection its round trips of greeting.
            "protocol": 2,
            "driver_info": None,
        }
        super().__init__()

    def _start_afresh(self) -> None:
        self._idle: list[tuple[Any, float]] = []  # each with the time of its last reply

    def send(self, commands: Sequence[Command], asking: bool = False) -> list[Any]:
        """The replies, in one round trip, with an exception in place of each that failed."""
        replies = self._exchange(commands, asking)
        if exceptions.NoScriptError in map(type, replies):
            missed = [index for index, reply in enumerate(replies) if type(reply) is exceptions.NoScriptError]
            again = [(b"EVAL", SOURCES[commands[index][1]], *commands[index][2:]) for index in missed]
            for index, reply in zip(missed, self._exchange(again, asking), strict=True):
                replies[index] = reply
        return replies

    def ask(self, *command: bytes | str | int) -> Any:
        """One reply. Raises StoreUnavailable or StoreFault."""
        return self.checked(self.send([command])[0])

    def checked(self, reply: Any) -> Any:
        if isinstance(reply, exceptions.RedisError):
            raise StoreUnavailable(f"{self.name} cannot answer now: {reply}")
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].disconnect()

    def _exchange(self, commands: Sequence[Command], asking: bool) -> list[Any]:
        if asking:
            return self._exchange([each for command in commands for each in ((b"ASKING",), command)], False)[1::2]
        replies: list[Any] = []
        try:
            connection = self._connection()
            packed = b"".join(map(pack_command, commands))  # type: ignore[arg-type]  # its stub allows one word
            connection.send_packed_command([packed], check_health=False)
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except exceptions.ResponseError as error:
                    replies.append(error if isinstance(error, _FOR_THE_CALLER) else self._translate(error))
        except (exceptions.RedisError, OSError) as error:
            return replies + [self._translate(error)] * (len(commands) - len(replies))
        self._idle.append((connection, time.monotonic()))
        return replies

    def _connection(self) -> Any:
        while True:
            try:
                connection, used_at = self._idle.pop()
            except IndexError:
                return self._connection_class(**self._options)
            # If the server has hung up, now is the last moment at which we know that nothing was charged.
            try:
                if time.monotonic() - used_at < _JUST_USED_S or not connection.can_read():
                    return connection
            except exceptions.ConnectionError:
                pass
            connection.disconnect()

    def _translate(self, error: Exception) -> Exception:
        if isinstance(error, _LOGIN_ERRORS):
            return StoreFault(f"{self.name} refused the login. Check the user and password in the store's URL.")
        reason = str(error).partition(", with args beginning")[0].rstrip(". ")  # which would quote an AUTH
        if isinstance(error.__cause__, ssl.SSLCertVerificationError):
            return StoreFault(f"{self.name} is not trusted: {reason}. Add ?ssl_ca_certs=FILE to the store's URL.")
        if isinstance(error.__cause__, ssl.SSLError) and "ALERT" in reason:
            return StoreFault(f"{self.name} refused TLS: {reason}. Check ssl_certfile in the store's URL.")
        unreachable = isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError | OSError)
        crowded = reason.startswith("max number of clients")  # redis-py has no class for a Cluster's wording
        if unreachable or crowded or getattr(error, "status_code", None) in _OUTAGE_CODES:
            self.outage = f"{self.name} is unavailable: {reason}."
            return StoreUnavailable(self.outage)
        if isinstance(error, exceptions.ClusterCrossSlotError):
            return self.in_a_cluster()
        return StoreFault(f"{self.name} cannot be used: {reason}. Caudal needs Redis 7 or Valkey, with scripts.")

    def in_a_cluster(self) -> StoreFault:
        return StoreFault(f'{self.name} is part of a Cluster. Start the store\'s URL with "redis+cluster://".')
