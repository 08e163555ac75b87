"""Let runners live only on the GPU subnet's app ports, and leave other purposes to the grants."""

from ipaddress import ip_network

from ce_gateway import Destination, hookimpl

SUBNET = ip_network("10.8.0.0/24")
PORTS = range(9000, 9100)


@hookimpl
def destination_policy(destination: Destination) -> bool | None:
    if destination.purpose not in ("runner", "health"):
        return None
    return destination.ip in SUBNET and destination.port in PORTS
