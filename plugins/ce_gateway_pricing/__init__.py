"""Prices by path, method, app and quantity; MCP's tools; and jobs."""

from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import Config, Gateway, require_known_apps
from ce_gateway.settings import Section
from ce_gateway_pricing.settings import McpSettings, PricingSettings

if TYPE_CHECKING:
    from ce_gateway_pricing.service import Pricing

_SECTIONS: tuple[type[Section], ...] = (PricingSettings, McpSettings)
NO_RAIL = (
    "{}: no payment rail is on to collect these prices; add a section such as "
    "[customers] or [tickets], or remove them"
)


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"pricing": PricingSettings, "mcp": McpSettings}


@hookimpl
def restarts_on_reload() -> bool:
    return True


@hookimpl
def check_settings(config: Config) -> None:
    if (place := _priced(config)) and not config.may_take_payments():
        raise ConfigError(NO_RAIL.format(place))
    if (settings := config.section(PricingSettings)) is not None:
        rules = enumerate(settings.rules)
        require_known_apps(config, [(f"pricing.rules.{n}.apps", rule.apps) for n, rule in rules])
    if (mcp := config.section(McpSettings)) is not None:
        require_known_apps(config, [("mcp.apps", mcp.apps)])
    if _has_jobs(config):
        from ce_gateway_pricing.jobs.kinds import kinds_in

        kinds_in(config)


@hookimpl
def startup(gateway: Gateway) -> None:
    if gateway.orchestrator is None:
        if _is_on(gateway.config):
            text = "there is nothing to charge for; add [orchestrator] or --app"
            raise ConfigError(
                f"{'mcp' if gateway.config.section(McpSettings) else 'pricing'}: {text}"
            )
        return
    pricing: Pricing | None = None

    def configure(config: Config) -> None:
        nonlocal pricing
        if pricing is None and _is_on(config):
            from ce_gateway_pricing.service import Pricing

            pricing = Pricing(gateway)
        if pricing is not None:
            pricing.configure(config)

    async def require_rail() -> None:
        if (place := _priced(gateway.config)) and not gateway.hooks.accept_payment.implementations:
            raise ConfigError(NO_RAIL.format(place))

    def prepare(config: Config, hooks: object) -> partial[None]:
        """Jobs are keys of the apps, so a reload that brings the first does not start this anew."""
        is_same = all(config.section(each) == gateway.config.section(each) for each in _SECTIONS)
        return partial(context.run, configure, config) if is_same else partial(lambda: None)

    context = copy_context()  # In which all that is registered is this plugin's.
    configure(gateway.config)
    gateway.reloads((), prepare)
    gateway.before_serving(require_rail)


def _is_on(config: Config) -> bool:
    return any(config.section(each) for each in _SECTIONS) or _has_jobs(config)


def _has_jobs(config: Config) -> bool:
    return any(app.jobs for app in config.core.root_apps().values())


def _priced(config: Config) -> str | None:
    """The setting that has a price, if any does."""
    rules, mcp = config.section(PricingSettings), config.section(McpSettings)
    if rules is not None and rules.needs_a_rail:
        return "pricing.rules"
    return "mcp.tools" if mcp is not None and mcp.needs_a_rail else None
