"""One socket to Redis, with hiredis to read it.

redis-py's clients resend, which could charge twice, and its connections add a tenth to the time of a decision.
"""

from __future__ import annotations

import socket
import ssl
from functools import lru_cache
from pathlib import Path
from typing import Any

from hiredis import Reader

from caudal.errors import StoreFault
from caudal.stores.redis.url import Address, Tls

# So that a firewall does not forget an idle connection, and a dead one is noticed before it is needed.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Connection:
    def __init__(self, address: Address, tls: Tls | None, timeout_s: float) -> None:
        self.used_at = 0.0
        self._reader = Reader()
        host, port = address
        context = tls and _context(tls)
        if port:
            self.socket = socket.create_connection(address, timeout_s)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in _KEEPALIVE.keys() & vars(socket):
                self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
        else:
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.settimeout(timeout_s)
            self.socket.connect(host)
        if context:
            self.socket = context.wrap_socket(self.socket, server_hostname=host)

    def send(self, packed: bytes) -> None:
        try:
            self.socket.sendall(packed)
        except (ConnectionError, ssl.SSLError):
            self.read()  # raises what TLS said before it hung up, if anything
            raise

    def read(self) -> Any:
        while (reply := self._reader.gets()) is False:
            if not (received := self.socket.recv(65536)):
                raise ConnectionError("it closed the connection")
            self._reader.feed(received)
        return reply

    def read_now(self) -> Any:
        """False unless a whole reply has come."""
        timeout_s = self.socket.gettimeout()
        self.socket.settimeout(0)
        try:
            return self.read()
        except (BlockingIOError, ssl.SSLWantReadError):
            return False
        finally:
            self.socket.settimeout(timeout_s)

    def close(self) -> None:
        if hasattr(self, "socket"):
            self.socket.close()

    __del__ = close  # for one that failed to open, and for a forked child, which drops its parent's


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
