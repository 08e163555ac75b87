"""Start-up of [tickets]: the rail, the redeemer, and the winners between them."""

import logging
from collections import Counter

from ce_gateway.gateway import Gateway
from ce_gateway_tickets.chain.interface import Chain
from ce_gateway_tickets.chain.network import Network
from ce_gateway_tickets.keystore import load_key
from ce_gateway_tickets.protocol.keys import Sender, checksummed
from ce_gateway_tickets.recipient.batch import RAIL
from ce_gateway_tickets.recipient.issuer import Issuer
from ce_gateway_tickets.recipient.offer import TicketOffer
from ce_gateway_tickets.recipient.rail import TicketRail
from ce_gateway_tickets.recipient.redeemer import Redeemer
from ce_gateway_tickets.recipient.settler import Settler
from ce_gateway_tickets.recipient.winners import OPEN_STATES, SECRET_PREFIX, Winners
from ce_gateway_tickets.settings import TicketSettings

log = logging.getLogger(__name__)


async def take_tickets(gateway: Gateway, settings: TicketSettings, network: Network) -> None:
    chain = network.chain
    winners = Winners(chain.name)
    await gateway.store.watch(winners.open_space, winners.changed)
    _report(gateway, winners)
    recipient, settler = await _settle(gateway, settings, chain, winners)
    gateway.register(settler)
    chain.watched.add(recipient)
    _report_gas(gateway, chain)
    offer = TicketOffer(settings, chain, recipient, winners, lambda: settler.fault)
    gateway.readiness("tickets", offer.fault)
    if gateway.orchestrator is None:
        log.warning("tickets: there is no [orchestrator], so this process only redeems")
        return
    # A secret for each chain, so that play-money parameters mean nothing on a real one.
    issuer = Issuer(settings, recipient, await gateway.store.secret(SECRET_PREFIX + chain.name))
    gateway.register(TicketRail(gateway, settings, network, issuer, winners, offer))
    log.info("tickets are payable to %s", checksummed(recipient))


async def _settle(
    gateway: Gateway, settings: TicketSettings, chain: Chain, winners: Winners
) -> tuple[bytes, Settler]:
    """Who is paid, and the way of settling that is configured."""
    key: Sender
    if settings.recipient and gateway.config.has_hook("settle_winner"):
        from ce_gateway_tickets.recipient.handover import PluginSettler

        duty = f"hand_over_{chain.name}"
        retry_after = settings.fee_bump_after
        return settings.recipient, PluginSettler(gateway, chain, winners, duty, retry_after)
    if settings.redeemer:
        from ce_gateway_tickets.recipient.handover import PluginKey

        key = PluginKey(gateway, settings.redeemer)
    else:
        key = await load_key(gateway, settings, "tickets")
    chain.redeemer = key.address
    return settings.recipient or key.address, Redeemer(gateway, settings, chain, key, winners)


def _report_gas(gateway: Gateway, chain: Chain) -> None:
    gauge = gateway.metrics.gauge
    wallet = gauge("ticket_redeemer_balance_wei", "The redeeming key's gas money.")
    cost = gauge("ticket_redemption_cost_wei", "About what one redemption costs now.").labels()

    def refresh() -> None:
        cost.value = chain.redemption_cost
        if chain.redeemer and chain.gas_price:
            wallet.labels().value = chain.gas_money

    gateway.metrics.on_scrape(refresh)


def _report(gateway: Gateway, winners: Winners) -> None:
    gauge = gateway.metrics.gauge
    value = gauge(
        "unredeemed_value", "Earned and not yet settled, in the rail's smallest unit.", ("rail",)
    ).labels(RAIL)
    waiting = gauge("ticket_winners_open", "Winners that are not settled.", ("state",))

    def refresh() -> None:
        value.value = sum(winner.ticket.params.face_value for winner in winners.open.values())
        states = Counter[str](winner.state for winner in winners.open.values())
        for state in OPEN_STATES:
            waiting.labels(state).value = states[state]

    gateway.metrics.on_scrape(refresh)
