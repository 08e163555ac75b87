"""The one chain and rate that every role in a process shares."""

import logging
from pathlib import Path
from typing import NamedTuple

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway_tickets.chain import Chain, ChainUnavailable
from ce_gateway_tickets.dev import DevChain
from ce_gateway_tickets.rate import Rate
from ce_gateway_tickets.settings import ChainSettings

log = logging.getLogger(__name__)


class Network(NamedTuple):
    chain: Chain
    rate: Rate


async def network_of(gateway: Gateway) -> Network:
    """For any plugin's `startup`, or later."""
    network: Network | None = await gateway.hooks.ticket_network.first()
    if network is None:
        raise ConfigError('add a [chain] section; network = "dev" gives play money')
    return network


async def open_network(settings: ChainSettings, data_dir: Path) -> Network:
    """Nothing is dialled until the chain is refreshed."""
    assert settings.wei_per_usd is not None
    return Network(
        await DevChain.open(data_dir, settings.poll_interval), Rate(settings.wei_per_usd)
    )


class Follower:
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

    async def poll(self) -> None:
        try:
            await self._network.chain.refresh()
        except ChainUnavailable as error:
            self._failures.value += 1
            if not self._failing:
                log.warning("chain: %s", error.cause)
            self._failing = True
            return
        if self._failing:
            log.info("chain: the node answers again")
        self._failing = False
        await self._network.rate.refresh()
