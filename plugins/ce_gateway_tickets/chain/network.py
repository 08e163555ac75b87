"""The one chain and rate that every role in a process shares."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import aiohttp

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway_tickets.chain.dev import DevChain
from ce_gateway_tickets.chain.interface import Chain, ChainUnavailable, WrongChain
from ce_gateway_tickets.chain.rate import FeedRate, Rate
from ce_gateway_tickets.settings import ChainSettings

log = logging.getLogger(__name__)


class Network(NamedTuple):
    """A chain, and its rate of wei to the dollar."""

    chain: Chain
    rate: Rate


async def network_of(gateway: Gateway) -> Network:
    """For any plugin's `startup`, or later."""
    network: Network | None = await gateway.hooks.ticket_network.first()
    if network is None:
        raise ConfigError('add a [chain] section; network = "dev" gives play money')
    return network


async def open_network(
    settings: ChainSettings, data_dir: Path, client: Callable[[], aiohttp.ClientSession]
) -> Network:
    """Nothing is dialled until the chain is refreshed."""
    if settings.is_dev:
        assert settings.wei_per_usd is not None
        dev = await DevChain.open(data_dir, settings.poll_interval)
        return Network(dev, Rate(settings.wei_per_usd))
    from ce_gateway_tickets.chain.ethereum import EthereumChain

    chain = EthereumChain(settings, client())
    if settings.wei_per_usd is not None:
        return Network(chain, Rate(settings.wei_per_usd))
    return Network(chain, FeedRate(chain.observe_rate, settings.eth_usd_max_age))


class Poller:
    """Keeps a gateway's view of the network fresh, so that no request has to ask for it."""

    def __init__(self, gateway: Gateway, network: Network) -> None:
        self._network = network
        self._failing = False
        gateway.on_close(network.chain.close)
        gateway.readiness("chain", lambda: network.chain.fault)
        gateway.readiness("rate", lambda: network.rate.fault)
        self._failures = gateway.metrics.counter(
            "chain_poll_failures_total", "Polls of the chain's head that failed."
        ).labels()

    @hookimpl
    def ticket_network(self) -> Network:
        return self._network

    async def poll(self, starting: bool = False) -> None:
        """A node that is down does not stop start-up, but one on another chain does."""
        try:
            await self._network.chain.refresh()
        except ChainUnavailable as error:
            if starting and isinstance(error, WrongChain):
                raise ConfigError(error.cause) from None
            self._failures.value += 1
            if not self._failing:
                log.warning("chain: %s", error.cause)
            self._failing = True
            return
        if self._failing:
            log.info("chain: the node answers again")
        self._failing = False
        await self._network.rate.refresh()
