"""Refuses plain HTTP to public addresses: whoever reads a balance token can spend the balance."""

import asyncio
import socket
from ipaddress import IPv6Address, ip_address

from ce_gateway import ConfigError
from ce_gateway.settings import http_url

MAX_HOSTS = 1024


class PlainHttp:
    """The check on http:// URLs, which remembers the hosts that are private."""

    def __init__(self, allowed: bool) -> None:
        self._allowed = allowed
        self._private: set[str] = set()

    async def require_safe(self, url: str) -> None:
        parsed = http_url(url)
        host = parsed.raw_host or ""
        if self._allowed or parsed.scheme == "https" or host in self._private:
            return
        try:
            loop = asyncio.get_running_loop()
            found = await loop.getaddrinfo(host, parsed.port, type=socket.SOCK_STREAM)
        except (OSError, ValueError):
            return  # Dialling it will fail too, and it is checked again at its next use.
        if any(_is_public(str(each[4][0])) for each in found):
            raise ConfigError(
                f"{parsed.origin()} is plain HTTP to a public address, where payments can be "
                "stolen on the way; use https, or give --allow-http"
            )
        if len(self._private) < MAX_HOSTS:
            self._private.add(host)


def _is_public(address: str) -> bool:
    ip = ip_address(address)
    return ((ip.ipv4_mapped or ip) if isinstance(ip, IPv6Address) else ip).is_global
