"""Sells an LLM server by the token, on any rail."""

from functools import partial
from typing import TYPE_CHECKING

import click

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import Config, Gateway, require_known_apps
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
def declare_commands() -> list[click.Command]:
    from ce_gateway_llm.init import init

    return [init]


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
    if settings is None:
        return
    if settings.has_a_price and not config.may_take_payments():
        raise ConfigError(NO_RAIL)
    named = [(f"llm.models.{name}.apps", each.apps) for name, each in settings.models.items()]
    require_known_apps(config, [("llm.apps", settings.apps), *named])


@hookimpl
def declare_model_routes(config: Config) -> dict[str, list[str]] | None:
    if (settings := config.section(LlmSettings)) is None:
        return None
    from ce_gateway_llm.catalog import Catalog
    from ce_gateway_llm.routes import LISTINGS, METERED

    return dict.fromkeys((*METERED, *LISTINGS), Catalog(settings, config).root_apps)


@hookimpl
def declare_models(config: Config) -> list[str] | None:
    return None if (settings := config.section(LlmSettings)) is None else list(settings.models)


@hookimpl
def startup(gateway: Gateway) -> None:
    if (settings := gateway.config.section(LlmSettings)) is None:
        return
    if (orchestrator := gateway.orchestrator) is None:
        raise ConfigError("llm: there is nothing to charge for; add [orchestrator] or --app")
    from ce_gateway_llm.catalog import Catalog
    from ce_gateway_llm.listings import Listings
    from ce_gateway_llm.names import PublicNames
    from ce_gateway_llm.placement import ModelRouter
    from ce_gateway_llm.seller import TokenSeller
    from ce_gateway_llm.stored import StoredResponses
    from ce_gateway_pricing.jobs.ids import Ids

    catalog = Catalog(settings, gateway.config)
    gateway.register(
        TokenSeller(catalog, settings, gateway.metrics, StoredResponses(Ids(gateway.store)))
    )
    gateway.register(ModelRouter(catalog))
    gateway.register(Listings(catalog, lambda: orchestrator.shop_url))
    if catalog.has_public_names:
        gateway.register(PublicNames(catalog))
    gateway.reloads((), lambda config, _: partial(catalog.configure, config))

    async def announce() -> None:
        if settings.has_a_price and not gateway.hooks.accept_payment.implementations:
            raise ConfigError(NO_RAIL)
        catalog.describe()

    gateway.before_serving(announce)
