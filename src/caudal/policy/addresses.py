"""One spelling for each address, and sets of networks to look it up in."""

from __future__ import annotations

import re
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from msgspec import Struct

# The address of a peer that has none, as on a Unix socket. `trusted_proxies` may list it.
UNIX = "unix"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_PLAIN_IPV4 = re.compile(rf"{_OCTET}(?:\.{_OCTET}){{3}}")
_WITH_PORT = re.compile(r"\[([^\]]+)\](?::[0-9]+)?|([0-9.]+):[0-9]+")


class Networks(Struct, frozen=True):
    networks: tuple[IPv4Network | IPv6Network, ...] = ()
    unix: bool = False

    def __contains__(self, address: str) -> bool:
        if address == UNIX:
            return self.unix
        parsed = parse_address(address) if self.networks else None
        return parsed is not None and any(parsed in network for network in self.networks)

    def __bool__(self) -> bool:
        return self.unix or bool(self.networks)


def parse_address(text: str) -> IPv4Address | IPv6Address | None:
    """Drop any port or zone, and unwrap IPv4-mapped addresses."""
    text = text.strip().strip('"')
    if with_port := _WITH_PORT.fullmatch(text):
        text = with_port[1] or with_port[2]
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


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
    address = parse_address(host)
    if address is None or (slash and (address.version, prefix) != (6, str(ipv6_prefix))):
        raise ValueError(f"is not one IP address, or one IPv6 /{ipv6_prefix} network.")
    return str(IPv6Network((address, ipv6_prefix), strict=False) if address.version == 6 else address)
