"""The orchestrator's listener: the apps at its root, and Livepeer's routes."""

from ce_gateway.apps.configured.layout import read_layout
from ce_gateway.apps.prices import require_no_price
from ce_gateway.gateway import Config, Gateway
from ce_gateway.hookspecs import hookimpl
from ce_gateway.orchestrator.service import Orchestrator


@hookimpl
def check_settings(config: Config) -> None:
    read_layout(config)
    if not config.may_take_payments():
        require_no_price(config.core)


@hookimpl
def startup(gateway: Gateway) -> None:
    if settings := gateway.config.core.orchestrator:
        gateway.orchestrator = Orchestrator(gateway, settings)
        gateway.register(gateway.orchestrator)
