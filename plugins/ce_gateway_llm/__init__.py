"""Sells an LLM server by the token, on any rail."""

from typing import TYPE_CHECKING

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import Config, Gateway
from ce_gateway.settings import Section
from ce_gateway_llm.settings import LlmSettings

if TYPE_CHECKING:
    from ce_gateway.demo import Scene

NO_RAIL = (
    "llm.models: no payment rail is on to collect these prices; add a section such as "
    "[customers] or [tickets]"
)


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"llm": LlmSettings}


@hookimpl
def declare_demo() -> "list[Scene]":
    from ce_gateway_llm.demo import sold_by_the_token

    return [sold_by_the_token]


@hookimpl
def restarts_on_reload() -> bool:
    return True


@hookimpl
def check_settings(config: Config) -> None:
    settings = config.section(LlmSettings)
    if settings and settings.has_a_price and not config.may_take_payments():
        raise ConfigError(NO_RAIL)


@hookimpl
def startup(gateway: Gateway) -> None:
    if (settings := gateway.config.section(LlmSettings)) is None:
        return
    if gateway.orchestrator is None:
        raise ConfigError("llm: there is nothing to charge for; add [orchestrator] or --app")
    from ce_gateway_llm.catalog import Catalog
    from ce_gateway_llm.seller import Seller

    catalog = Catalog(settings)
    gateway.register(Seller(catalog, settings.max_request, gateway.metrics))

    async def announce() -> None:
        if settings.has_a_price and not gateway.hooks.accept_payment.implementations:
            raise ConfigError(NO_RAIL)
        catalog.describe()

    gateway.before_serving(announce)
