"""The default destination policy: public addresses, and private ones that have a grant."""

from ipaddress import ip_network

from ce_gateway import Destination, hookimpl

_GLOBAL_UNICAST = ip_network("2000::/3")
_DENIED = tuple(
    map(
        ip_network,
        (
            "0.0.0.0/8",
            "10.0.0.0/8",
            "100.64.0.0/10",
            "127.0.0.0/8",
            "169.254.0.0/16",
            "172.16.0.0/12",
            "192.0.0.0/24",
            "192.0.2.0/24",
            "192.88.99.0/24",
            "192.168.0.0/16",
            "198.18.0.0/15",
            "198.51.100.0/24",
            "203.0.113.0/24",
            "224.0.0.0/4",
            "240.0.0.0/4",
            "2001::/23",
            "2001:db8::/32",
            "2002::/16",
        ),
    )
)


@hookimpl
def destination_policy(destination: Destination) -> bool:
    ip, port = destination.ip, destination.port
    if any(ip in grant.network and grant.port in (None, port) for grant in destination.grants):
        return True
    return (ip.version == 4 or ip in _GLOBAL_UNICAST) and not any(ip in net for net in _DENIED)
