"""The caller's address. Forwarding headers are read from the right, and only through trusted proxies."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import lru_cache

from msgspec import Struct

from caudal.http.request import Request
from caudal.policy import Policy
from caudal.policy.addresses import UNIX, parse_counted_address

_MOST_HOPS = 32
_LONGEST_HOP = 100
_FORWARDED_FOR = re.compile(r"(?:^|;)\s*for=([^;]*)", re.IGNORECASE)


class Address(Struct, frozen=True, gc=False):
    counted: str  # IPv6 by its network
    trusted: bool
    exempt: bool


_LOOPBACK = Address("127.0.0.1", trusted=False, exempt=False)  # also a test client, which has no address
_UNKNOWN = Address("0.0.0.0", trusted=False, exempt=False)


class Callers:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._look_up = lru_cache(maxsize=16_384)(self._describe)
        self._nowhere = Address(UNIX, UNIX in policy.trusted_proxies, exempt=False)
        # With no proxy of ours in front, uvicorn believed the header because the peer was loopback. But any
        # caller can look like that by forwarding its own address, so it must not earn loopback's exemption.
        self._behind_uvicorn = _UNKNOWN if policy.exempts(_LOOPBACK.counted) else _LOOPBACK

    def peer(self, host: str) -> Address:
        return self._look_up(host[:_LONGEST_HOP]) or (self._nowhere if host == UNIX else _LOOPBACK)

    def is_through_proxy(self, request: Request) -> bool:
        return not request.peer_is_hearsay and self.peer(request.peer).trusted

    def address(self, request: Request) -> Address:
        if request.peer_is_hearsay:
            if self._policy.trusted_proxies:
                return self._look_up(request.peer[:_LONGEST_HOP]) or _UNKNOWN
            return self._behind_uvicorn
        address = self._look_up(request.peer) or self.peer(request.peer)
        if address.trusted and (forwarded := request.header(self._policy.forwarded_header)):
            for hop in reversed(forwarded.rsplit(",", _MOST_HOPS)):
                if not hop.strip():
                    continue
                # A hop that cannot be read leaves the request with the proxy that reported it.
                if (further := self._hop(hop)) is None:
                    break
                address = further
                if not address.trusted:
                    break
        return address

    def _hop(self, hop: str) -> Address | None:
        if self._policy.forwarded_header == "forwarded":
            hop = found[1] if (found := _FORWARDED_FOR.search(hop[: 10 * _LONGEST_HOP])) else ""
        return self._look_up(hop) if len(hop) <= _LONGEST_HOP else None

    def _describe(self, text: str) -> Address | None:
        policy = self._policy
        if text != UNIX and "/" not in text:  # those name no one address
            with suppress(ValueError):
                counted = parse_counted_address(text, policy.ipv6_prefix)
                return Address(counted, text in policy.trusted_proxies, policy.exempts(text))
        return None
