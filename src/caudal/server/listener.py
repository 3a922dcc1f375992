"""Listening sockets. Caudal accepts for itself, so that the guard sees a connection before any TLS handshake."""

from __future__ import annotations

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from caudal.errors import CaudalError
from caudal.server.connections import Admit, Ticket
from caudal.server.protocol import HttpProtocol

logger = logging.getLogger("caudal")

_BACKLOG = 2048
_REST_S = 1.0
# A busy worker's turns are long, so with one a turn a crowd would queue. With all, the others would get none.
_ACCEPTS_A_TURN = 8


class Ports(NamedTuple):
    public: socket.socket
    admin: socket.socket | None


class Listener:
    def __init__(
        self,
        listening: socket.socket,
        admit: Admit,
        protocol_for: Callable[[Ticket], HttpProtocol],
        tls: ssl.SSLContext | None,
        handshake_timeout_s: float,
    ) -> None:
        self._listening, self._admit, self._protocol_for = listening, admit, protocol_for
        self._tls, self._handshake_timeout_s = tls, handshake_timeout_s if tls else None
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        try:
            listening.listen(_BACKLOG)
        except OSError as error:
            host, port = listening.getsockname()[:2]
            raise _cannot_listen(host, port, error) from None
        listening.setblocking(False)
        self._resume()

    def close(self) -> None:
        self._loop.remove_reader(self._listening.fileno())
        self._listening.close()

    def _resume(self) -> None:
        if (descriptor := self._listening.fileno()) >= 0:
            self._loop.add_reader(descriptor, self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_A_TURN):
            if not self._accept_one():
                break

    def _accept_one(self) -> bool:
        try:
            connection, peer = self._listening.accept()
        except (BlockingIOError, ConnectionError):
            return False
        except OSError as error:
            logger.error("Cannot accept connections for a moment: %s.", error.strerror)
            self._loop.remove_reader(self._listening.fileno())
            self._loop.call_later(_REST_S, self._resume)
            return False
        if ticket := self._admit(peer[0]):
            task = self._loop.create_task(self._open(connection, ticket))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)
        else:
            connection.close()
        return True

    async def _open(self, connection: socket.socket, ticket: Ticket) -> None:
        protocol = self._protocol_for(ticket)
        try:
            with suppress(OSError):  # a failed handshake is the caller's affair
                await self._loop.connect_accepted_socket(
                    lambda: protocol, connection, ssl=self._tls, ssl_handshake_timeout=self._handshake_timeout_s
                )
                if self._listening.fileno() < 0:  # too late to be told with the others
                    protocol.shutdown()
        finally:
            if not protocol.transport:  # so it will never hear that the connection is lost
                ticket.release()


def bind(host: str, port: int, stall_timeout_s: float) -> socket.socket:
    """It does not listen yet: an open port means that a worker is ready."""
    listening = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a caller who stops reading
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(stall_timeout_s * 1000))
    try:
        listening.bind((host.strip("[]"), port))
    except OSError as error:
        listening.close()
        raise _cannot_listen(host, port, error) from None
    return listening


def url_of(listening: socket.socket, secure: bool) -> str:
    host, port = listening.getsockname()[:2]
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def tls_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate, key, password="")  # with None, OpenSSL would prompt for one
    except OSError as error:
        raise CaudalError(
            f"{certificate} and {key or 'its key'} cannot be used for TLS: {error.strerror}. "
            "Give a PEM certificate chain and its unencrypted key."
        ) from None
    return context


def _cannot_listen(host: str, port: int, error: OSError) -> CaudalError:
    return CaudalError(f"Cannot listen on {host} port {port}: {error.strerror}. Choose another address or port.")
