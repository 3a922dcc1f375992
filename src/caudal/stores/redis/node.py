"""One Redis server: connections to it, and what its errors mean.

A command that may have run is never sent again, as that could charge twice. This is why we use redis-py's
connections and not its clients, which retry.
"""

from __future__ import annotations

import asyncio
import re
import ssl
import time
from collections.abc import Iterable, Sequence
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
_ALWAYS_FITS_BYTES = 4096  # in the buffer of a socket that has had all its replies
_LOGIN_ERRORS = (exceptions.AuthenticationError, exceptions.AuthenticationWrongNumberOfArgsError)
_BAD_FILE = re.compile("PEM|X509")  # in OpenSSL's words
_pack: Any = pack_command  # its stub allows a command only one word


class _TlsConnection(SSLConnection):
    def send_packed_command(self, command: Iterable[bytes], check_health: bool = False) -> None:
        """A server that turns our certificate down says so and hangs up. redis-py would not read why."""
        if not self._sock:
            self.connect()  # type: ignore[no-untyped-call]
        tls: Any = self._sock
        try:
            tls.sendall(b"".join(command))
        except (ConnectionError, ssl.SSLError):
            tls.recv(1)
            raise


class Node(PerProcess):
    def __init__(self, address: Address, tls: bool, options: dict[str, Any], timeout_s: float) -> None:
        self.address = address
        self.name = f"Redis at {show(address)}"
        self.outage: str | None = None  # why it is down; set here, and cleared by whoever sees it recover
        self._timeout_s = timeout_s
        host, port = address
        self._connection_class: Any = (
            (_TlsConnection if tls else Connection) if port else UnixDomainSocketConnection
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
        self._idle: list[tuple[Any, float]] = []  # each with the time of its last use

    def send(self, commands: Sequence[Command], asking: bool = False) -> list[Any]:
        """The replies, in one round trip, with an exception in place of each that failed."""
        replies = self._exchange(commands, asking)
        if exceptions.NoScriptError in map(type, replies):
            missed = [index for index, reply in enumerate(replies) if type(reply) is exceptions.NoScriptError]
            again = [(b"EVAL", SOURCES[commands[index][1]], *commands[index][2:]) for index in missed]
            for index, reply in zip(missed, self._exchange(again, asking), strict=True):
                replies[index] = reply
        return replies

    async def send_on_loop(self, command: Command) -> Any:
        """One reply, or None if sending it could block: that takes an open connection with room in its buffer."""
        packed = _pack(command)
        if len(packed) > _ALWAYS_FITS_BYTES or not (connection := self._idle_connection()):
            return None
        sent_at = time.monotonic()  # the loop may stall before it reads the reply
        try:
            connection.send_packed_command([packed], check_health=False)
            reply = await _read_on_loop(connection, self._timeout_s)
        except exceptions.ResponseError as error:
            reply = self._translate(error)
        except BaseException as error:
            connection.disconnect()  # or its next user would get this reply
            if isinstance(error, exceptions.RedisError | OSError):
                return self._translate(error)
            raise
        self._idle.append((connection, sent_at))
        return reply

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
            connection = self._idle_connection() or self._connection_class(**self._options)
            connection.send_packed_command([b"".join(map(_pack, commands))], check_health=False)
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except exceptions.ResponseError as error:
                    replies.append(self._translate(error))
        except (exceptions.RedisError, OSError) as error:
            return replies + [self._translate(error)] * (len(commands) - len(replies))
        self._idle.append((connection, time.monotonic()))
        return replies

    def _idle_connection(self) -> Any:
        while True:
            try:
                connection, used_at = self._idle.pop()
            except IndexError:
                return None
            # If the server has hung up, now is the last moment at which we know that nothing was charged.
            try:
                if time.monotonic() - used_at < _JUST_USED_S or not connection.can_read():
                    return connection
            except exceptions.ConnectionError:
                pass
            connection.disconnect()

    def _translate(self, error: Exception) -> Exception:
        if isinstance(error, _FOR_THE_CALLER):
            return error
        if isinstance(error, _LOGIN_ERRORS):
            return StoreFault(f"{self.name} refused the login. Check the user and password in the store's URL.")
        reason = str(error).partition(", with args beginning")[0].rstrip(". ")  # which would quote an AUTH
        cause = error.__cause__ or error
        if isinstance(cause, ssl.SSLCertVerificationError):
            return StoreFault(f"{self.name} is not trusted: {reason}. Add ?ssl_ca_certs=FILE to the store's URL.")
        if isinstance(cause, ssl.SSLError) and "ALERT" in reason:
            return StoreFault(f"{self.name} refused TLS: {reason}. Check ssl_certfile in the store's URL.")
        if isinstance(cause, ssl.SSLError) and _BAD_FILE.search(reason):
            return StoreFault(f"The TLS files in the store's URL cannot be used: {reason}. Give them as PEM.")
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


async def _read_on_loop(connection: Any, timeout_s: float) -> Any:
    loop, descriptor = asyncio.get_running_loop(), connection._sock.fileno()
    while True:
        woken: asyncio.Future[bool] = loop.create_future()
        timer = loop.call_later(timeout_s, _wake, woken, False)
        loop.add_reader(descriptor, _wake, woken, True)
        try:
            # A last look, so that a stalled loop cannot pass for a stalled Redis.
            if not (await woken or connection.can_read()):
                raise TimeoutError("timed out")
        finally:
            timer.cancel()
            loop.remove_reader(descriptor)
        with suppress(exceptions.TimeoutError):  # only a part has come
            return connection.read_response(timeout=0, disconnect_on_error=False)


def _wake(future: asyncio.Future[bool], value: bool) -> None:
    if not future.done():
        future.set_result(value)
