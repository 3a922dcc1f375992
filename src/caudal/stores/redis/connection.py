"""One socket to Redis, with hiredis to read it.

Not redis-py: its clients resend, which could charge twice, and its sync and async connections are separate.
"""

from __future__ import annotations

import asyncio
import select
import socket
import ssl
from functools import lru_cache
from pathlib import Path
from typing import Any

from hiredis import Reader

from caudal.errors import StoreFault
from caudal.stores.redis.url import Address, Tls

ALWAYS_FITS_BYTES = 4096  # in the buffer of a socket that has had all its replies
# So that a firewall does not forget an idle connection, and a dead one is noticed before it is needed.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Connection:
    def __init__(self, address: Address, tls: Tls | None, timeout_s: float) -> None:
        self.used_at = 0.0
        self._reader, self._timeout_s = Reader(), timeout_s
        host, port = address
        context = tls and _context(tls)
        if port:
            self._socket = socket.create_connection(address, timeout_s)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in _KEEPALIVE.keys() & vars(socket):
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
        else:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.settimeout(timeout_s)
            self._socket.connect(host)
        if context:
            self._socket = context.wrap_socket(self._socket, server_hostname=host)
        self._socket.setblocking(False)  # with a timeout, Python would poll before each write too
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def send(self, packed: bytes) -> None:
        try:
            if len(packed) <= ALWAYS_FITS_BYTES:
                self._socket.sendall(packed)
            else:
                self._socket.settimeout(self._timeout_s)
                self._socket.sendall(packed)
                self._socket.setblocking(False)
        except (ConnectionError, ssl.SSLError):
            self._receive()  # raises what TLS said before it hung up, if anything
            raise

    def read(self) -> Any:
        while (reply := self._reader.gets()) is False:
            if not self._poll.poll(self._timeout_s * 1000):
                raise TimeoutError("timed out")
            self._receive()
        return reply

    async def read_async(self) -> Any:
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        while (reply := self._reader.gets()) is False:
            woken: asyncio.Future[bool] = loop.create_future()
            timer = loop.call_later(self._timeout_s, _wake, woken, False)
            loop.add_reader(descriptor, _wake, woken, True)
            try:
                # A last look, so that a stalled loop cannot pass for a stalled Redis.
                if not (await woken or self.is_readable()):
                    raise TimeoutError("timed out")
            finally:
                timer.cancel()
                loop.remove_reader(descriptor)
            self._receive()
        return reply

    def is_readable(self) -> bool:
        return bool(self._poll.poll(0))

    def close(self) -> None:
        if hasattr(self, "_socket"):
            self._socket.close()

    __del__ = close  # for one that failed to open, and for a forked child, which drops its parent's

    def _receive(self) -> None:
        try:
            received = self._socket.recv(65536)  # more than a TLS record, so none is left where poll cannot see it
        except (BlockingIOError, ssl.SSLWantReadError):
            return
        if not received:
            raise ConnectionError("it closed the connection")
        self._reader.feed(received)


def _wake(future: asyncio.Future[bool], value: bool) -> None:
    if not future.done():
        future.set_result(value)


def _context(tls: Tls) -> ssl.SSLContext:
    paths = filter(None, (tls.ssl_ca_certs, tls.ssl_certfile, tls.ssl_keyfile))
    try:
        return _load(tls, *(Path(path).stat().st_ctime_ns for path in paths))
    except OSError as error:
        raise StoreFault(
            f"The TLS files in the store's URL cannot be used: {error.strerror}. "
            "Give PEM certificates and an unencrypted key."
        ) from None


@lru_cache(maxsize=8)
def _load(tls: Tls, *changed_at_ns: int) -> ssl.SSLContext:
    """Loading is slow, so it is done again only for renewed files."""
    context = ssl.create_default_context()
    context.check_hostname = tls.ssl_check_hostname and tls.ssl_cert_reqs
    context.verify_mode = ssl.CERT_REQUIRED if tls.ssl_cert_reqs else ssl.CERT_NONE
    if tls.ssl_ca_certs:
        context.load_verify_locations(tls.ssl_ca_certs)
    if tls.ssl_certfile:
        context.load_cert_chain(tls.ssl_certfile, tls.ssl_keyfile, password="")  # with None, OpenSSL would prompt
    return context
