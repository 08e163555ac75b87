"""Livepeer tickets: the chain, the rail that takes them, and the redemption of winners."""

import logging

import click

from ce_gateway import ConfigError, hookimpl
from ce_gateway.backup import Restore
from ce_gateway.demo import Scene
from ce_gateway.gateway import Config, Gateway
from ce_gateway.payments import Unsettled
from ce_gateway.settings import Listener, Section
from ce_gateway.store import Store
from ce_gateway_tickets import hookspecs
from ce_gateway_tickets.settings import ARBITRUM, ChainSettings, TicketSettings

log = logging.getLogger(__name__)

_DEV_IS_ALONE = 'chain.network: "dev" is for one process; replicas need "arbitrum" or "custom"'


@hookimpl
def declare_hooks() -> object:
    return hookspecs


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"chain": ChainSettings, "tickets": TicketSettings}


@hookimpl
def declare_commands() -> list[click.Command]:
    from ce_gateway_tickets.commands.chain import chain
    from ce_gateway_tickets.commands.key import key

    return [chain, key]


@hookimpl(optionalhook=True)
def declare_wallets() -> list[object]:
    from ce_gateway_tickets.wallet.kind import TICKETS

    return [TICKETS]


@hookimpl
def declare_demo() -> list[Scene]:
    from ce_gateway_tickets.wallet.scene import paid_in_tickets

    return [paid_in_tickets]


@hookimpl
def takes_payments(config: Config) -> bool:
    return config.section(TicketSettings) is not None


@hookimpl
def takes_play_money(config: Config) -> dict[str, bool] | None:
    """Tickets reach another rail's balances only as a customer's top-up."""
    chain = config.section(ChainSettings)
    sells_keys = dict(config.core).get("customers")
    if chain is None or sells_keys is None or config.section(TicketSettings) is None:
        return None
    return {"chain": chain.chain_id != ARBITRUM["chain_id"]}


@hookimpl
def check_settings(config: Config) -> None:
    sections = dict(config.core)
    if tickets := config.section(TicketSettings):
        tickets.check_settlement(config)
    chain = config.section(ChainSettings)
    if chain is None or not chain.is_dev:
        return
    if sections.get("cluster"):
        raise ConfigError(_DEV_IS_ALONE)
    for role in ("orchestrator", "signer") if tickets else ("signer",):
        listener = sections.get(role)
        public = isinstance(listener, Listener) and config.is_public(listener)
        if public and not chain.allow_public_dev:
            raise ConfigError(
                f'chain.network: "dev" is play money, and other machines can reach the {role}, '
                "by its listen or its URLs; choose a real network, or set "
                "chain.allow_public_dev = true"
            )


@hookimpl
async def unsettled_funds(config: Config, store: Store) -> list[Unsettled] | None:
    if (chain := config.section(ChainSettings)) is None:
        return None
    from ce_gateway_tickets.recipient.winners import unsettled

    return await unsettled(store, "dev" if chain.is_dev else str(chain.chain_id))


@hookimpl
async def restoring(restore: Restore) -> None:
    from ce_gateway_tickets.recipient.restores import void_tickets

    await void_tickets(restore)


# First, so that other plugins find the network in their own start-up.
@hookimpl(tryfirst=True)
async def startup(gateway: Gateway) -> None:
    settings = gateway.config.section(ChainSettings)
    if settings is None:
        return
    from ce_gateway_tickets.chain.network import Poller, open_network

    if settings.is_dev:
        if gateway.store.shared:
            raise ConfigError(_DEV_IS_ALONE)
        log.warning('chain.network is "dev": tickets are play money, worth nothing')
    network = await open_network(settings, gateway.data_dir, gateway.client)
    poller = Poller(gateway, network)
    gateway.register(poller)
    if tickets := gateway.config.section(TicketSettings):
        from ce_gateway_tickets.recipient.service import take_tickets

        await take_tickets(gateway, tickets, network)
    await poller.poll(starting=True)
    gateway.every(settings.poll_interval, poller.poll, delay=True)
