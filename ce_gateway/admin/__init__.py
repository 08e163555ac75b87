"""The admin listener: health, readiness, metrics and status, for every role in the process."""

from ce_gateway.admin.listener import Admin
from ce_gateway.gateway import Gateway
from ce_gateway.hookspecs import hookimpl


@hookimpl
def startup(gateway: Gateway) -> None:
    if settings := gateway.config.core.admin:
        Admin(gateway, settings)
