"""One Redis server: connections to it, and what its errors mean.

A command that may have run is never sent again, as that could charge twice.
"""

from __future__ import annotations

import re
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hiredis import HiredisError, ReplyError, pack_command

from caudal.errors import StoreFault, StoreUnavailable
from caudal.stores.redis.background import PerProcess
from caudal.stores.redis.connection import ALWAYS_FITS_BYTES, Connection
from caudal.stores.redis.script import SOURCES, Command
from caudal.stores.redis.url import Address, Tls, show


class Declined(Exception):
    """Nothing has run, and the caller can do something about it."""


class NoScript(Declined):
    pass


class Full(Declined):
    pass


class Elsewhere(Declined):
    """A Cluster's "MOVED slot host:port", "ASK slot host:port" or "TRYAGAIN ..."."""


_DECLINED = {"NOSCRIPT": NoScript, "OOM": Full, "MOVED": Elsewhere, "ASK": Elsewhere, "TRYAGAIN": Elsewhere}
_OUTAGE = re.compile(
    r"(BUSY|CLUSTERDOWN|LOADING|MASTERDOWN|MISCONF|NOREPLICAS|READONLY|ERR max number of clients) "
)
_BAD_LOGIN = re.compile(r"NOAUTH|WRONGPASS|ERR (AUTH|invalid password|Protocol error: unauthenticated)")
_JUST_USED_S = 0.001  # too short a rest for a server to have hung up as idle
_pack: Any = pack_command  # its stub allows a command only one word


class Node(PerProcess):
    def __init__(self, address: Address, tls: Tls | None, login: Sequence[Command], timeout_s: float) -> None:
        self.address = address
        self.name = f"Redis at {show(address)}"
        self.outage: str | None = None  # why it is down; set here, and cleared by whoever sees it recover
        self._tls, self._login, self._timeout_s = tls, login, timeout_s
        super().__init__()

    def _start_afresh(self) -> None:
        self._idle: list[Connection] = []

    def send(self, commands: Sequence[Command], asking: bool = False) -> list[Any]:
        """The replies, in one round trip, with an exception in place of each that failed."""
        replies = self._exchange(commands, asking)
        if NoScript in map(type, replies):
            missed = [index for index, reply in enumerate(replies) if type(reply) is NoScript]
            again = [(b"EVAL", SOURCES[commands[index][1]], *commands[index][2:]) for index in missed]
            for index, reply in zip(missed, self._exchange(again, asking), strict=True):
                replies[index] = reply
        return replies

    async def send_on_loop(self, command: Command) -> Any:
        """One reply, or None if sending it could block: that takes an open connection with room in its buffer."""
        packed = _pack(command)
        if len(packed) > ALWAYS_FITS_BYTES or not (connection := self._idle_connection()):
            return None
        try:
            connection.send(packed)
            reply = await connection.read_async()
        except BaseException as error:
            connection.close()  # or its next user would get this reply
            if isinstance(error, OSError | HiredisError):
                return self._translate(error)
            raise
        self._keep(connection)
        return self._translate(reply) if type(reply) is ReplyError else reply

    def ask(self, *command: bytes | str | int) -> Any:
        """One reply. Raises StoreUnavailable or StoreFault."""
        return self.checked(self.send([command])[0])

    def checked(self, reply: Any) -> Any:
        if isinstance(reply, Declined):
            raise StoreUnavailable(f"{self.name} cannot answer now: {reply}")
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def in_a_cluster(self) -> StoreFault:
        return StoreFault(f'{self.name} is part of a Cluster. Start the store\'s URL with "redis+cluster://".')

    def _exchange(self, commands: Sequence[Command], asking: bool) -> list[Any]:
        if asking:
            return self._exchange([each for command in commands for each in ((b"ASKING",), command)], False)[1::2]
        replies: list[Any] = []
        connection = None
        try:
            if not (connection := self._idle_connection()):
                connection = Connection(self.address, self._tls, self._timeout_s)
                for command in self._login:
                    connection.send(_pack(command))
                    if type(reply := connection.read()) is ReplyError:
                        raise reply
            connection.send(b"".join(map(_pack, commands)))
            for _ in commands:
                reply = connection.read()
                replies.append(self._translate(reply) if type(reply) is ReplyError else reply)
        except (OSError, HiredisError, StoreFault) as error:
            if connection:
                connection.close()
            return replies + [self._translate(error)] * (len(commands) - len(replies))
        self._keep(connection)
        return replies

    def _keep(self, connection: Connection) -> None:
        connection.used_at = time.monotonic()
        self._idle.append(connection)

    def _idle_connection(self) -> Connection | None:
        """If the server has hung up, now is the last moment at which we know that nothing was charged."""
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if time.monotonic() - connection.used_at < _JUST_USED_S or not connection.is_readable():
                return connection
            connection.close()

    def _translate(self, error: Exception) -> Exception:
        if isinstance(error, StoreFault):
            return error
        reason = str(error).partition(", with args beginning")[0].rstrip(". ")  # which would quote an AUTH
        code = reason.partition(" ")[0]
        if code in _DECLINED:
            return _DECLINED[code](reason)
        if code == "CROSSSLOT":
            return self.in_a_cluster()
        if _BAD_LOGIN.match(reason):
            return StoreFault(f"{self.name} refused the login. Check the user and password in the store's URL.")
        if isinstance(error, ssl.SSLCertVerificationError):
            return StoreFault(f"{self.name} is not trusted: {reason}. Add ?ssl_ca_certs=FILE to the store's URL.")
        if isinstance(error, ssl.SSLError) and "ALERT" in reason:
            return StoreFault(f"{self.name} refused TLS: {reason}. Check ssl_certfile in the store's URL.")
        if isinstance(error, OSError) or _OUTAGE.match(reason):
            self.outage = outage = f"{self.name} is unavailable: {reason}."
            return StoreUnavailable(outage)
        return StoreFault(f"{self.name} cannot be used: {reason}. Caudal needs Redis 7 or Valkey, with scripts.")
