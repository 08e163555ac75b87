"""The orchestrator's listener: Livepeer's routes over runners, sessions and trickle."""

from ce_gateway.gateway import Config, Gateway
from ce_gateway.hookspecs import hookimpl
from ce_gateway.orchestrator.service import Orchestrator
from ce_gateway.runners.static import static_runners


@hookimpl
def check_settings(config: Config) -> None:
    static_runners(config.core)


@hookimpl
def startup(gateway: Gateway) -> None:
    if settings := gateway.config.core.orchestrator:
        gateway.orchestrator = Orchestrator(gateway, settings)
        gateway.register(gateway.orchestrator)
