"""CE credits: channel receipts as payment, and the formats and client that they need."""

from ce_gateway import ConfigError, hookimpl
from ce_gateway.backup import Restore
from ce_gateway.demo import Scene
from ce_gateway.gateway import Config, Gateway
from ce_gateway.payments import Unsettled
from ce_gateway.settings import Section
from ce_gateway.store import Store
from ce_gateway_credits.settings import CreditSettings


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"credits": CreditSettings}


@hookimpl(optionalhook=True)
def declare_wallets() -> list[object]:
    from ce_gateway_credits.wallet.kind import CREDITS

    return [CREDITS]


@hookimpl
def declare_demo() -> list[Scene]:
    from ce_gateway_credits.wallet.scene import paid_in_credits

    return [paid_in_credits]


@hookimpl
def takes_payments(config: Config) -> bool:
    return config.section(CreditSettings) is not None


@hookimpl
def check_settings(config: Config) -> None:
    if (settings := config.section(CreditSettings)) is None:
        return
    # A node in this process writes its token when it starts.
    if getattr(config.core, "node", None) is None:
        try:
            settings.token()
        except ValueError as error:
            raise ConfigError(str(error)) from None


@hookimpl
async def unsettled_funds(store: Store) -> list[Unsettled]:
    from ce_gateway_credits import tabs, wire

    owing = map(tabs.decode, (await store.scan(tabs.TABS)).values())
    return [Unsettled(wire.RAIL, tab.channel.payer, tab.highest) for tab in owing]


@hookimpl
async def restoring(config: Config, restore: Restore) -> None:
    from ce_gateway_credits.restores import close_channels

    await close_channels(restore, config.section(CreditSettings) is not None)


@hookimpl
async def startup(gateway: Gateway) -> None:
    if (settings := gateway.config.section(CreditSettings)) is None:
        return
    # Not in `check_settings`: other commands read the same file without `run`'s --app.
    if gateway.config.core.orchestrator is None:
        raise ConfigError("credits: there is nothing to charge for; add [orchestrator] or --app")
    if "node" in gateway.urls and "node_url" not in settings.model_fields_set:
        settings = settings.model_copy(update={"node_url": gateway.urls["node"]})
    from ce_gateway_credits import tabs
    from ce_gateway_credits.ledger_view import LedgerView
    from ce_gateway_credits.rail import CreditRail
    from ce_gateway_credits.settlement import Settlement
    from ce_gateway_credits.values import CREDIT

    await tabs.migrate(gateway.store, settings.credits_per_usd * CREDIT)
    ledger = LedgerView(gateway, settings)
    await ledger.protect_node()
    settlement = await Settlement.start(gateway, settings, ledger)
    gateway.register(CreditRail(gateway, settings, ledger, settlement))
    gateway.register(settlement)
