"""The payment rail: prices in base units, challenges, and the verdict on a receipt."""

import time
from fractions import Fraction

from ce_gateway import Flow, Price, Refusal, hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway.payments import Credit, Payment, Quote, Terms
from ce_gateway.store import Transaction
from ce_gateway_credits import tabs, wire
from ce_gateway_credits.client import Channel
from ce_gateway_credits.identity import receipt_message, verify
from ce_gateway_credits.ledger_view import LedgerView, unavailable
from ce_gateway_credits.settings import CreditSettings
from ce_gateway_credits.settlement import Settlement
from ce_gateway_credits.values import CREDIT, MAX_AMOUNT
from ce_gateway_credits.wire import RAIL, Receipt, refused


class CreditRail:
    """The rail that takes channel receipts."""

    def __init__(
        self, gateway: Gateway, settings: CreditSettings, ledger: LedgerView, settlement: Settlement
    ) -> None:
        assert gateway.orchestrator is not None
        gateway.orchestrator.withhold(*wire.HEADERS)
        self._store = gateway.store
        self._ledger = ledger
        self._settlement = settlement
        self._per_usd = settings.credits_per_usd * CREDIT

    @hookimpl
    def check_price(self, price: Price) -> None:
        self._units(price, too_dear=400)

    @hookimpl
    def rail_rate(self, rail: str) -> Fraction | None:
        return self._per_usd if rail == RAIL else None

    @hookimpl
    async def advertise_price(self, price: Price) -> dict[str, object]:
        await self._ledger.require_collectable()
        return {RAIL: self._offer(self._units(price), price.unit)}

    @hookimpl
    async def payment_challenge(self, flow: Flow, quote: Quote) -> dict[str, object]:
        await self._ledger.require_collectable()
        terms = quote.issue(RAIL, self._units(quote.price))
        offer = self._offer(terms.price, terms.unit)
        offer |= {"manifest_id": terms.manifest_id, "payment_url": quote.payment_url(terms)}
        if wire.CHANNEL in flow.request.headers:
            channel_id = wire.read_channel(flow.request.headers).hex()
            offer["channel_closed"] = await self._is_closed(channel_id)
            if payer := await self._payer_of(channel_id):
                offer["price"] = str(await quote.missing(terms, payer))
        return {RAIL: offer}

    @hookimpl
    async def accept_payment(self, flow: Flow, quote: Quote) -> Payment | None:
        headers, ledger = flow.request.headers, self._ledger
        if (receipt := wire.read_receipt(headers)) is None:
            return None
        if manifest_id := headers.get(wire.MANIFEST) or (quote.session and quote.session.id):
            terms = quote.terms(RAIL, manifest_id)
        else:
            terms = quote.issue(RAIL, self._units(quote.price))
        await ledger.require_collectable()
        channel_id = receipt.channel.hex()
        channel = ledger.channels.get(channel_id)
        found = (channel, channel.payer) if channel else await self._look_up(channel_id)
        return self._verify(receipt, terms, *found)

    def _verify(
        self, receipt: Receipt, terms: Terms, channel: Channel | None, payer: str
    ) -> Payment:
        ledger = self._ledger
        channel_id = receipt.channel.hex()
        if channel is not None and channel.host != ledger.host:
            raise refused(403, "foreign_channel", "the channel is for another host")
        message = receipt_message(receipt.channel, bytes.fromhex(ledger.host), receipt.cumulative)
        if not verify(bytes.fromhex(payer), message, receipt.signature):
            text = "the signature is not the channel's payer's, for this host and cumulative"
            raise refused(403, "bad_signature", text)
        if channel is not None and receipt.cumulative > int(channel.capacity):
            raise refused(403, "over_capacity", "the receipt is above the channel's capacity")

        # The core skips this for a paid call that was never served, so that call may be sent
        # again even if its fee was the channel's last.
        def spend(tx: Transaction) -> Credit:
            if channel is not None and ledger.near_expiry(channel):
                text = "the channel is too close to its expiry; open another"
                raise refused(403, "channel_expiring", text)
            if channel is None or (tab := tabs.open_tab(tx, channel)) is None:
                raise tabs.closed()
            credit = tabs.admit(tx, tab, receipt, terms)
            tab.used_at, tab.height = time.time(), ledger.height
            tabs.save(tx, tab)
            if terms.unit != "fixed":
                tx.put(f"{tabs.SESSIONS}/{terms.manifest_id}", channel_id.encode())
            return credit

        # Anyone may open an ended channel's id again, so the proof says who signed.
        proof = f"{payer}/{receipt.cumulative}"
        until = None if channel is None else self._settlement.stays_open_until(channel)
        return Payment(terms, payer, 0, proof, update=spend, source=channel_id, expires_at=until)

    async def _look_up(self, channel_id: str) -> tuple[Channel | None, str]:
        """A channel that the last poll did not list has ended, or is newer than that poll."""
        if payer := await self._store.transact(lambda tx: tabs.known_payer(tx, channel_id)):
            ended = await self._store.get(f"{tabs.CLOSED}/{channel_id}")
            if ended is not None:
                return None, payer
        await self._ledger.look_again()
        if (channel := self._ledger.channels.get(channel_id)) is not None:
            return channel, channel.payer
        if self._ledger.fault is not None:
            raise unavailable()
        if payer is None:
            text = "the channel is not open; a new one must be in a block first"
            raise refused(403, "unknown_channel", text)
        return None, payer

    async def _payer_of(self, channel_id: str) -> str | None:
        if (channel := self._ledger.channels.get(channel_id)) is not None:
            return channel.payer
        return await self._store.transact(lambda tx: tabs.known_payer(tx, channel_id))

    async def _is_closed(self, channel_id: str) -> bool:
        """Lets a payer learn, before it signs, that a receipt would be wasted."""
        channel = self._ledger.channels.get(channel_id)

        def check(tx: Transaction) -> bool:
            if channel is not None:
                return self._ledger.near_expiry(channel) or not tabs.open_tab(tx, channel)
            tab = tabs.load(tx, channel_id)
            return tab.closing if tab else tx.get(f"{tabs.CLOSED}/{channel_id}") is not None

        return await self._store.transact(check)

    def _offer(self, price: int, unit: str) -> dict[str, object]:
        return {"host": self._ledger.host, "price": str(price), "unit": unit}

    def _units(self, price: Price, too_dear: int = 503) -> int:
        if (units := price.convert(self._per_usd)) > MAX_AMOUNT:
            text = "the price is more than a CE receipt can carry"
            raise Refusal(too_dear, text, reason="unpayable_price")
        return units
