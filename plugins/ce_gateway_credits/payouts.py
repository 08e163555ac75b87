"""Finds out whether a channel that has left the list paid us: a reclaim removes it too."""

import logging
import time
from functools import partial

from msgspec.json import encode
from msgspec.structs import replace

from ce_gateway.gateway import Gateway
from ce_gateway.payments import record_receipt
from ce_gateway.store import Transaction
from ce_gateway_credits import tabs
from ce_gateway_credits.client import Row
from ce_gateway_credits.ledger_view import LedgerView
from ce_gateway_credits.tabs import Tab
from ce_gateway_credits.wire import RAIL

log = logging.getLogger(__name__)

REMEMBER_PAYOUT = 30 * 86400
#: A payer may choose any expiry.
MAX_KEEP_RECEIPT = 3650 * 86400
EXAMINED_AT_ONCE = 500


class Payouts:
    """The closed channels whose payment is yet to be seen on the ledger.

    A public ledger's tip can be replaced, so a close counts once it is buried.

    A fork can be deeper still, so the receipt is kept for as long as its channel could be open.
    """

    def __init__(self, gateway: Gateway, ledger: LedgerView, confirmations: int) -> None:
        self._store = gateway.store
        self._ledger = ledger
        self._confirmations = confirmations
        #: The height at which each channel was first missed.
        self._gone_since: dict[str, int] = {}
        self._searched: tuple[int, set[str]] = (-1, set())
        #: Listed channels that are known not to have been paid.
        self._examined: set[str] = set()
        closes = gateway.metrics.counter(
            "credit_channel_closes_total", "Channels ended.", ("outcome",)
        )
        self._confirmed, self._lost = closes.labels("confirmed"), closes.labels("lost")

    def expect(self, gone: list[Tab]) -> None:
        """Name every closing channel that is not listed now. One that comes back starts again."""
        height = self._ledger.greatest_height
        ids = (tab.channel.channel_id for tab in gone)
        self._gone_since = {each: self._gone_since.get(each, height) for each in ids}

    async def revive(self) -> None:
        """Owe again on each channel that a fork has listed again after it paid."""
        ledger = self._ledger
        listed = {id_: each for id_, each in ledger.channels.items() if each.host == ledger.host}
        self._examined &= listed.keys()
        if not (new := list(listed.keys() - self._examined)[:EXAMINED_AT_ONCE]):
            return
        kept = await self._store.transact(lambda tx: [tx.get(f"{tabs.PAID}/{id_}") for id_ in new])
        for tab in map(tabs.decode, filter(None, kept)):
            if listed[tab.channel.channel_id] != tab.channel:
                continue
            # If its close still stands, someone has opened the same id again.
            rows = await ledger.node.transactions(ledger.host, tab.height)
            if all(row.tx_id != tab.paid_by for row in rows):
                tab.height = min(tab.height, ledger.height)
                await self._store.transact(partial(_reopen, tab))
                log.warning("credits: a fork undid the close of channel %s", tab.channel.channel_id)
        self._examined.update(new)

    async def confirm(self, gone: list[Tab], height: int) -> None:
        buried = height - self._confirmations
        ripe = [tab for tab in gone if self._gone_since[tab.channel.channel_id] <= buried]
        search = (height, {tab.channel.channel_id for tab in ripe})
        if not ripe or search == self._searched:
            return
        closes = await self._closes(min(tab.height for tab in ripe), buried)
        # A row names no channel. One that cannot have been reclaimed has the first claim, also
        # while it is not ripe yet.
        spoken_for = {
            tab.highest
            for tab in gone
            if tab.channel.channel_id not in search[1] and height <= tab.channel.expiry_height
        }
        for tab in sorted(ripe, key=lambda tab: (height > tab.channel.expiry_height, tab.height)):
            channel_id, worth = tab.channel.channel_id, tab.highest
            if height > tab.channel.expiry_height and worth in spoken_for:
                continue
            if await self._store.transact(partial(self._claim, tab, closes.get(worth, []))):
                self._confirmed.value += not tab.paid_by
                log.info("credits: channel %s paid %s base units", channel_id, worth)
            elif self._is_lost(tab, height) and await self._store.transact(
                partial(self._write_off, tab)
            ):
                self._lost.value += 1
                text = "credits: channel %s ended without paying its %s base units"
                log.error(text, channel_id, worth)
        self._searched = search

    async def _closes(self, since: int, until: int) -> dict[int, list[Row]]:
        """By amount, oldest first. Amounts are gross, so the burn plays no part."""
        rows = await self._ledger.node.transactions(self._ledger.host, since)
        closes: dict[int, list[Row]] = {}
        for row in sorted(rows, key=lambda row: row.height):
            if (row.kind, row.direction) == ("ChannelClose", "in") and row.height <= until:
                closes.setdefault(int(row.amount), []).append(row)
        return closes

    def _claim(self, tab: Tab, closes: list[Row], tx: Transaction) -> bool:
        for row in closes:
            if row.height >= tab.height and tx.get(key := f"{tabs.PAYOUTS}/{row.tx_id}") is None:
                if dropped := _drop(tab, tx):
                    tx.put(key, b"", int(time.time()) + REMEMBER_PAYOUT)
                    self._keep(tx, replace(tab, paid_by=row.tx_id))
                    if not tab.paid_by:
                        payer = tab.channel.payer
                        burnt = self._burnt(tab)
                        record_receipt(tx, RAIL, payer, tab.highest, burnt, row.tx_id)
                return dropped
        return False

    def _keep(self, tx: Transaction, tab: Tab) -> None:
        blocks = min(max(tab.channel.expiry_height - self._ledger.height, 0), 2**63)
        seconds = min(blocks * self._ledger.block_seconds + REMEMBER_PAYOUT, MAX_KEEP_RECEIPT)
        tx.put(f"{tabs.PAID}/{tab.channel.channel_id}", encode(tab), int(time.time() + seconds))

    def _write_off(self, tab: Tab, tx: Transaction) -> bool:
        """A loss is a receipt that went wholly on costs, or the costs of one that a fork undid."""
        if dropped := _drop(tab, tx):
            worth = tab.highest
            name = f"lost:{tab.channel.channel_id}"
            amount, costs = (0, worth - self._burnt(tab)) if tab.paid_by else (worth, worth)
            record_receipt(tx, RAIL, tab.channel.payer, amount, costs, name)
        return dropped

    def _burnt(self, tab: Tab) -> int:
        return tab.highest * self._ledger.burn_bps // 10_000

    def _is_lost(self, tab: Tab, height: int) -> bool:
        # Before its expiry it cannot have been reclaimed: the node may just be catching up.
        if height <= tab.channel.expiry_height:
            return False
        # The height is read before the list, so a close may lie above where it was missed.
        return height - self._gone_since[tab.channel.channel_id] >= 2 * self._confirmations


def _reopen(tab: Tab, tx: Transaction) -> None:
    if tx.get(key := f"{tabs.PAID}/{tab.channel.channel_id}") is not None:
        tx.delete(key)
        # The same close may be mined again, with the same id.
        tx.delete(f"{tabs.PAYOUTS}/{tab.paid_by}")
        tabs.save(tx, tab)


def _drop(tab: Tab, tx: Transaction) -> bool:
    """False if another replica has recorded its end."""
    if tabs.load(tx, tab.channel.channel_id) is None:
        return False
    tabs.retire(tx, tab.channel)
    return True
