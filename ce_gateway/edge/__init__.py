"""The edge: one listener in front of other services, by host and path prefix."""

from ce_gateway.edge.listener import Edge
from ce_gateway.gateway import Gateway
from ce_gateway.hookspecs import hookimpl


@hookimpl
def startup(gateway: Gateway) -> None:
    if settings := gateway.config.core.edge:
        Edge(gateway, settings)
