"""The orchestrator's listener: Livepeer's routes over runners, sessions and trickle."""

from ce_gateway.errors import ConfigError
from ce_gateway.gateway import Config, Gateway
from ce_gateway.hookspecs import hookimpl
from ce_gateway.orchestrator.service import Orchestrator
from ce_gateway.runners.prices import NO_RAIL
from ce_gateway.runners.static import static_runners


@hookimpl
def check_settings(config: Config) -> None:
    static_runners(config.core)
    if (sidecar := config.core.sidecar) and sidecar.price and not config.may_take_payments():
        raise ConfigError(NO_RAIL)


@hookimpl
def startup(gateway: Gateway) -> None:
    if settings := gateway.config.core.orchestrator:
        gateway.orchestrator = Orchestrator(gateway, settings)
        gateway.register(gateway.orchestrator)
