"""x402: a rail that is paid in USDC by stock clients, and a wallet that pays any x402 seller."""

from functools import partial

from ce_gateway import ConfigError, hookimpl
from ce_gateway.backup import Restore
from ce_gateway.demo import Scene
from ce_gateway.gateway import Config, Gateway
from ce_gateway.payments import Unsettled, open_attempts
from ce_gateway.settings import Section
from ce_gateway.store import Store
from ce_gateway_x402.settings import RAIL, X402Settings


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"x402": X402Settings}


@hookimpl(optionalhook=True)
def declare_wallets() -> list[object]:
    from ce_gateway_x402.wallet.kind import X402

    return [X402]


@hookimpl
def declare_demo() -> list[Scene]:
    from ce_gateway_x402.wallet.scene import paid_in_dollars

    return [paid_in_dollars]


@hookimpl
def takes_payments(config: Config) -> bool:
    return config.section(X402Settings) is not None


@hookimpl
def takes_play_money(config: Config) -> dict[str, bool] | None:
    settings = config.section(X402Settings)
    return None if settings is None else {"x402": settings.token.is_test}


@hookimpl
def check_settings(config: Config) -> None:
    if (settings := config.section(X402Settings)) is None:
        return
    if (listener := config.core.orchestrator) is None:
        raise ConfigError("x402: there is nothing to charge for; add [orchestrator] or --app")
    if settings.token.is_test and config.is_public(listener) and not settings.allow_public_dev:
        raise ConfigError(
            f'x402.network: "{settings.network}" is play money, and other machines can reach the '
            "orchestrator, by its listen or its URLs; choose a real network, or set "
            "x402.allow_public_dev = true"
        )


@hookimpl
async def unsettled_funds(config: Config, store: Store) -> list[Unsettled] | None:
    if config.section(X402Settings) is None:
        return None
    return [Unsettled(RAIL, each.payer, each.amount) for each in await open_attempts(store, RAIL)]


@hookimpl
async def restoring(config: Config, restore: Restore) -> None:
    if (settings := config.section(X402Settings)) is not None:
        from ce_gateway_x402.selling.offers import void_proofs

        await restore.store.transact(partial(void_proofs, settings))


@hookimpl
async def startup(gateway: Gateway) -> None:
    if (settings := gateway.config.section(X402Settings)) is not None:
        from ce_gateway_x402.selling.service import take_x402

        await take_x402(gateway, settings)
