"""Cards: a buyer pays on Stripe's page, and the money becomes a customer's credit."""

import click

from ce_gateway import ConfigError, hookimpl
from ce_gateway.backup import Restore
from ce_gateway.gateway import Config, Gateway
from ce_gateway.settings import Section
from ce_gateway_stripe.settings import StripeSettings


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"stripe": StripeSettings}


@hookimpl
def declare_commands() -> list[click.Command]:
    from ce_gateway_stripe.commands import card

    return [card]


@hookimpl
def check_settings(config: Config) -> None:
    if (settings := config.section(StripeSettings)) is None:
        return
    sections = dict(config.core)
    if (listener := config.core.orchestrator) is None:
        raise ConfigError("stripe: there is nothing to charge for; add [orchestrator] or --app")
    if sections.get("customers") is None:
        raise ConfigError("stripe: a card buys credit for an API key; add [customers]")
    if settings.is_play and config.is_public(listener) and not settings.allow_public_dev:
        what = 'mode = "dev"' if settings.is_dev else "a test key"
        raise ConfigError(
            f"stripe: {what} is play money, and other machines can reach the orchestrator, by its "
            "listen or its URLs; give a live key, or set stripe.allow_public_dev = true"
        )


@hookimpl
def takes_play_money(config: Config) -> dict[str, bool] | None:
    settings = config.section(StripeSettings)
    return None if settings is None else {"stripe": settings.is_play}


# Before the customers' own, which counts those that are lost.
@hookimpl(tryfirst=True)
async def restoring(config: Config, restore: Restore) -> None:
    from ce_gateway_stripe.restores import keep_payments

    await keep_payments(restore, config.section(StripeSettings) is not None)


@hookimpl
async def startup(gateway: Gateway) -> None:
    if (settings := gateway.config.section(StripeSettings)) is not None:
        from ce_gateway_stripe.service import Cards

        await Cards(gateway, settings).start()
