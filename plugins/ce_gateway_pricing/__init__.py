"""Prices by path, method and app."""

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import Config, Gateway, require_known_apps
from ce_gateway.settings import Section
from ce_gateway_pricing.settings import PricingSettings

NO_RAIL = (
    "pricing.rules: no payment rail is on to collect these prices; add a section such as "
    "[customers] or [tickets], or remove them"
)


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"pricing": PricingSettings}


@hookimpl
def restarts_on_reload() -> bool:
    return True


@hookimpl
def check_settings(config: Config) -> None:
    settings = config.section(PricingSettings)
    if settings is None:
        return
    if settings.has_a_price and not config.may_take_payments():
        raise ConfigError(NO_RAIL)
    rules = enumerate(settings.rules)
    require_known_apps(config, [(f"pricing.rules.{n}.apps", rule.apps) for n, rule in rules])


@hookimpl
def startup(gateway: Gateway) -> None:
    if (settings := gateway.config.section(PricingSettings)) is None:
        return
    if gateway.orchestrator is None:
        raise ConfigError("pricing: there is nothing to charge for; add [orchestrator] or --app")
    from ce_gateway_pricing.rules import (
        ChargedAbandoned,
        ChargedStatuses,
        FreeSessions,
        Rules,
        describe,
    )

    if settings.rules:
        gateway.register(rules := Rules(settings.rules))
        if any(rule.price and rule.is_for_calls for rule in settings.rules):
            gateway.register(FreeSessions(rules))
    if settings.charge_statuses:
        gateway.register(ChargedStatuses(settings.charge_statuses))
    if settings.charge_abandoned:
        gateway.register(ChargedAbandoned())

    async def announce() -> None:
        if settings.has_a_price and not gateway.hooks.accept_payment.implementations:
            raise ConfigError(NO_RAIL)
        describe(settings)

    gateway.before_serving(announce)
