"""The keys and the chain of a configuration, for a command that runs beside the gateway."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from fractions import Fraction

import aiohttp
import click

from ce_gateway import ConfigError
from ce_gateway.gateway import Config
from ce_gateway.money import decimal_text
from ce_gateway_tickets.chain.interface import (
    ChainUnavailable,
)
from ce_gateway_tickets.chain.network import Network, open_network
from ce_gateway_tickets.keystore import key_path, open_key
from ce_gateway_tickets.protocol.keys import Key
from ce_gateway_tickets.settings import KeySettings, require_chain


def ether(wei: int) -> str:
    return f"{decimal_text(Fraction(wei, 10**18), 18)} ETH"


def keys_of(config: Config) -> dict[str, Key]:
    """By section. A dev key that the gateway has not made yet is left out."""
    is_dev = require_chain(config, "chain").is_dev
    data_dir = config.core.data_dir
    return {
        name: open_key(section, name, data_dir, make=False)
        for name, section in config.core
        if isinstance(section, KeySettings)
        and (key_path(section, name, data_dir).exists() or (section.keystore_file and not is_dev))
    }


@asynccontextmanager
async def connected(config: Config, *watched: bytes) -> AsyncIterator[Network]:
    """The chain, without the lock on `data_dir`, so that the gateway can be running."""
    settings = require_chain(config, "chain")
    data_dir = config.core.data_dir
    if settings.is_dev and not data_dir.is_dir():
        raise ConfigError(f"there is no dev chain in {data_dir} yet; run the gateway once")
    connector = aiohttp.TCPConnector(ssl=config.core.proxy.client_tls())
    async with aiohttp.ClientSession(connector=connector) as http, AsyncExitStack() as stack:
        network = await open_network(settings, data_dir, lambda: http)
        stack.push_async_callback(network.chain.close)
        network.chain.watched.update(watched)
        try:
            await network.chain.refresh()
            yield network
        except ChainUnavailable as error:
            raise click.ClickException(error.cause) from None
