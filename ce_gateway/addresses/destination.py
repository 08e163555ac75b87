"""An address that the gateway is about to dial, and the grants written for it."""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

IP = IPv4Address | IPv6Address


def parse_ip(text: str) -> IP:
    """An IPv4-mapped IPv6 address counts as the IPv4 address that it reaches."""
    ip = ip_address(text)
    return (ip.ipv4_mapped or ip) if isinstance(ip, IPv6Address) else ip


def join_address(host: object, port: int) -> str:
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"


@dataclass(frozen=True, slots=True)
class Grant:
    """An IP or a CIDR on any port, or one `IP:port`."""

    network: IPv4Network | IPv6Network
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Grant":
        text = text.strip()
        try:
            if "/" in text:
                return cls(ip_network(text, strict=False))
            if not text.startswith("[") and text.count(":") != 1:
                return cls(ip_network(parse_ip(text)))
            host, _, port = text.rpartition(":")
            if 0 < int(port) < 65536:
                return cls(ip_network(parse_ip(host.strip("[]"))), int(port))
        except ValueError:
            pass
        raise ValueError(f'"{text}" is not an IP, IP:port or CIDR; host names cannot be granted')

    def __str__(self) -> str:
        if self.port is None:
            return str(self.network)
        return join_address(self.network.network_address, self.port)


@dataclass(frozen=True, slots=True)
class Destination:
    """One resolved address of `host`. `grants` is the operator's list for this purpose."""

    purpose: str
    host: str
    ip: IP
    port: int
    grants: tuple[Grant, ...] = ()


@dataclass(frozen=True, slots=True)
class Purpose:
    """Why a URL is dialled. `setting` names the list that `grants` came from.

    Without a setting, the operator wrote the URL, and it is its own grant.
    """

    name: str
    setting: str = ""
    grants: tuple[Grant, ...] = ()
