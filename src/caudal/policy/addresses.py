"""One spelling for each address, and sets of networks to look it up in."""

from __future__ import annotations

import re
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton

from msgspec import Struct

# The address of a peer that has none, as on a Unix socket. `trusted_proxies` may list it.
UNIX = "unix"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_PLAIN_IPV4 = re.compile(rf"{_OCTET}(?:\.{_OCTET}){{3}}")
_WITH_PORT = re.compile(r"\[([^\]]+)\](?::[0-9]+)?|([0-9.]+):[0-9]+")
_MAPPED_IPV4 = bytes(10) + b"\xff\xff"


class Networks(Struct, frozen=True):
    ranges: tuple[tuple[bytes, bytes], ...] = ()  # the first and last address of each, packed
    unix: bool = False

    def __contains__(self, address: str) -> bool:
        if address == UNIX:
            return self.unix
        if self.ranges and (packed := pack_address(address)):
            for first, last in self.ranges:
                if first <= packed <= last and len(packed) == len(first):
                    return True
        return False

    def __bool__(self) -> bool:
        return self.unix or bool(self.ranges)


@lru_cache(maxsize=16)  # a new address is asked about several times in a row
def pack_address(text: str) -> bytes | None:
    """Its 4 or 16 bytes, without any port or zone. An IPv4-mapped address is IPv4."""
    text = text.strip().strip('"')
    if ":" in text and (with_port := _WITH_PORT.fullmatch(text)):
        text = with_port[1] or with_port[2]
    text = text.partition("%")[0]
    try:  # ten times as fast as `ipaddress`, and every new caller comes this way
        return inet_pton(AF_INET6, text).removeprefix(_MAPPED_IPV4) if ":" in text else inet_pton(AF_INET, text)
    except (OSError, ValueError):
        return None


def parse_address(text: str) -> IPv4Address | IPv6Address | None:
    return ip_address(packed) if (packed := pack_address(text)) else None


def parse_network(text: str) -> IPv4Network | IPv6Network:
    try:
        network = ip_network(text.strip(), strict=False)
    except ValueError:
        raise ValueError('is not an address or network. Write it like "10.0.0.7" or "10.0.0.0/24".') from None
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return IPv4Network((mapped, network.prefixlen - 96))
    return network


def parse_counted_address(text: str, ipv6_prefix: int) -> str:
    """The name that an address is counted under: itself for IPv4, its network for IPv6. It takes that name too."""
    if text == UNIX or _PLAIN_IPV4.fullmatch(text):
        return text
    host, slash, prefix = text.partition("/")
    packed = pack_address(host)
    if packed is None or (slash and (len(packed), prefix) != (16, str(ipv6_prefix))):
        raise ValueError(f"is not one IP address, or one IPv6 /{ipv6_prefix} network.")
    if len(packed) == 4:
        return inet_ntop(AF_INET, packed)
    network = int.from_bytes(packed) & (-1 << (128 - ipv6_prefix))
    return f"{inet_ntop(AF_INET6, network.to_bytes(16))}/{ipv6_prefix}"
