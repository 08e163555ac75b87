"""Puts the rail together in a gateway."""

import logging
from functools import partial

from ce_gateway import ConfigError
from ce_gateway.gateway import Gateway
from ce_gateway.settings import Address, http_url
from ce_gateway.store import Transaction
from ce_gateway_x402.facilitators.dev import DevFacilitator
from ce_gateway_x402.facilitators.interface import Facilitator
from ce_gateway_x402.facilitators.remote import RemoteFacilitator
from ce_gateway_x402.networks import Token
from ce_gateway_x402.protocol import wire
from ce_gateway_x402.selling.chain import ChainReader
from ce_gateway_x402.selling.defaulters import Defaulters
from ce_gateway_x402.selling.metrics import RailMetrics
from ce_gateway_x402.selling.offers import VOID_UP_TO, Offers
from ce_gateway_x402.selling.pause import Pause
from ce_gateway_x402.selling.rail import X402Rail
from ce_gateway_x402.selling.unknowns import UnknownOutcomes
from ce_gateway_x402.settings import X402Settings

log = logging.getLogger(__name__)

VERSION = 1
_FORMAT = "x402/format"


async def take_x402(gateway: Gateway, settings: X402Settings) -> None:
    assert gateway.orchestrator is not None
    token = settings.token
    await gateway.store.transact(partial(_require_same_unit, token))
    if token.is_test:
        log.warning('x402.network is "%s": payments are play money', settings.network)
    # Stock clients put the last on their requests too, so a preflight must allow it.
    gateway.orchestrator.withhold(wire.PROOF, wire.V1_PROOF, "Access-Control-Expose-Headers")
    url = settings.rpc_url
    chain = ChainReader(gateway.client(), url.get_secret_value(), token.chain_id) if url else None
    metrics = RailMetrics(gateway.metrics)
    defaulters = Defaulters(settings, gateway.store, metrics.bars)
    pause = Pause(metrics.paused)
    unknowns = UnknownOutcomes(gateway, chain, defaulters, settings.is_dev, metrics.unknown)
    facilitator = _facilitator(gateway, settings)
    sells_keys = dict(gateway.config.core).get("customers") is not None
    offers = Offers(settings, int(await gateway.store.get(VOID_UP_TO) or 0))
    rail = X402Rail(
        settings,
        offers,
        gateway.store,
        facilitator,
        unknowns,
        defaulters,
        pause,
        metrics,
        sells_keys,
    )
    gateway.register(rail)
    gateway.register(rail.outage)
    gateway.register(unknowns)
    gateway.register(pause)


def _facilitator(gateway: Gateway, settings: X402Settings) -> Facilitator:
    if settings.facilitator_url is None:
        return DevFacilitator(settings.token)
    url = http_url(settings.facilitator_url)
    if url.scheme == "http" and not Address(url.raw_host or "", 0).is_loopback:
        log.warning("x402.facilitator_url is plain HTTP: whoever is on the way can forge payments")
    remote = RemoteFacilitator(gateway, settings)
    gateway.every(3600, remote.check_support)
    return remote


def _require_same_unit(token: Token, tx: Transaction) -> None:
    """Balances outlast the settings, so they must not change their unit."""
    ours = f"{'play' if token.is_test else 'real'} money of {token.decimals} decimals"
    stored = tx.get(_FORMAT) or f"{VERSION} {ours}".encode()
    version, _, money = stored.decode().partition(" ")
    if int(version) > VERSION:
        raise ConfigError("x402: a newer release wrote this store; upgrade")
    if money.split()[-2:] != ours.split()[-2:]:
        raise ConfigError(
            f"x402.network: this store's balances are in {money}, and the settings are for {ours}; "
            "use another data_dir, or another Valkey"
        )
    tx.put(_FORMAT, stored)
