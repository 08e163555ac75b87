"""What each channel has paid and used. No I/O: each function runs in a store transaction."""

from bisect import bisect_left
from fractions import Fraction
from functools import partial

import msgspec

from ce_gateway import Refusal
from ce_gateway.payments import Credit, Terms, record_credit
from ce_gateway.store import Store, Transaction
from ce_gateway_credits.client import Channel
from ce_gateway_credits.wire import RAIL, Receipt, refused

VERSION = 2
#: Store spaces. All but the last two are keyed by channel id.
TABS = "credit_tab"
SEEN = "credit_seen"
CLOSED = "credit_closed"
PAID = "credit_paid"
SESSIONS = "credit_session"
PAYOUTS = "credit_payout"
#: How many later receipts may overtake one.
WINDOW = 1024
_WIDTH = 16


class Tab(msgspec.Struct):
    """A channel that has paid us and is not yet settled."""

    version: int
    channel: Channel
    highest: int = 0
    signature: bytes = b""
    #: The sum of what each receipt was meant for. At `highest`, no receipt is still on its way.
    spent: int = 0
    #: Cumulatives up to here count as seen. Those seen above it are under `SEEN`.
    floor: int = 0
    cheapest: int = 0
    #: The Unix time and the ledger's height at its last use.
    used_at: float = 0
    height: int = 0
    closing: bool = False
    #: The close that the accounts already have it from. A fork may since have undone that.
    paid_by: str = ""

    @property
    def exhausted(self) -> bool:
        return int(self.channel.capacity) - self.spent < self.cheapest


_decode = msgspec.json.Decoder(Tab).decode


def decode(stored: bytes) -> Tab:
    tab = _decode(stored)
    if tab.version > VERSION:
        raise Refusal(503, "a newer gateway stored this channel; upgrade", reason="newer_format")
    return tab


def load(tx: Transaction, channel_id: str) -> Tab | None:
    stored = tx.get(f"{TABS}/{channel_id}")
    return None if stored is None else decode(stored)


def save(tx: Transaction, tab: Tab) -> None:
    tx.put(f"{TABS}/{tab.channel.channel_id}", msgspec.json.encode(tab))


async def migrate(store: Store, per_usd: Fraction) -> None:
    """Version 1 credited only what was spent, and not all that a receipt had promised."""

    def credit_the_rest(channel_ids: list[str], tx: Transaction) -> None:
        for tab in (load(tx, each) for each in channel_ids):
            if tab is not None and tab.version == 1:
                if rest := tab.highest - tab.spent:
                    channel = tab.channel
                    record_credit(tx, RAIL, channel.payer, rest, rest / per_usd, channel.channel_id)
                tab.version = VERSION
                save(tx, tab)

    stored = await store.scan(TABS)
    if old := [name for name, tab in stored.items() if _decode(tab).version == 1]:
        await store.transact(partial(credit_the_rest, old))


def closed() -> Refusal:
    return refused(403, "channel_closed", "the channel is closed; open another")


def known_payer(tx: Transaction, channel_id: str) -> str | None:
    """Who paid on a channel that we have used, whether or not the ledger still lists it."""
    tab = load(tx, channel_id)
    return tab.channel.payer if tab else (tx.get(f"{CLOSED}/{channel_id}") or b"").decode() or None


def open_tab(tx: Transaction, channel: Channel) -> Tab | None:
    """The tab of a listed channel, new if need be, or None if it takes no more receipts."""
    tab = load(tx, channel.channel_id)
    if tab is None:
        return Tab(VERSION, channel) if tx.get(f"{CLOSED}/{channel.channel_id}") is None else None
    # The ledger lets an id be opened again once it has ended.
    return None if tab.closing or tab.channel != channel else tab


def admit(tx: Transaction, tab: Tab, receipt: Receipt, terms: Terms) -> Credit:
    """Spend a verified receipt. All that it newly promises is credited. The caller saves `tab`."""
    key = f"{SEEN}/{tab.channel.channel_id}"
    cumulative = receipt.cumulative
    # Fixed-width and big-endian, so that the sorted set is searched without being decoded.
    seen = (tx.get(key) or b"") if tab.floor < tab.highest else b""
    mark = cumulative.to_bytes(_WIDTH)
    at = len(seen)
    if cumulative <= tab.highest:
        at = _WIDTH * bisect_left(range(0, at, _WIDTH), mark, key=lambda i: seen[i : i + _WIDTH])
    if 0 < cumulative <= tab.floor or seen[at : at + _WIDTH] == mark:
        text = "the receipt has already been used, or later ones have replaced it"
        raise refused(403, "replay", text)
    if not cumulative:
        raise refused(402, "underpaid", "the receipt is for nothing")
    credited = tab.highest
    if cumulative > tab.highest:
        tab.highest, tab.signature = cumulative, receipt.signature
    if (earmarked := receipt.amount) is None:
        # Only its own step: the rest may belong to calls that are still on their way.
        step = cumulative - (int.from_bytes(seen[at - _WIDTH : at]) if at else tab.floor)
        earmarked = min(step, terms.price) if terms.unit == "fixed" else step
    credit = Credit(tab.highest - credited, min(earmarked, tab.highest - tab.spent))
    tab.spent += int(credit.earmarked)
    tab.cheapest = min(tab.cheapest or terms.price, terms.price)
    if tab.spent == tab.highest:
        tab.floor = tab.highest
        if seen:
            tx.delete(key)
        return credit
    seen = seen[:at] + mark + seen[at:]
    if len(seen) > WINDOW * _WIDTH:
        tab.floor, seen = int.from_bytes(seen[:_WIDTH]), seen[_WIDTH:]
    tx.put(key, seen)
    return credit


def retire(tx: Transaction, channel: Channel) -> None:
    """Keep only what refuses the id for ever."""
    tx.delete(f"{TABS}/{channel.channel_id}")
    tx.delete(f"{SEEN}/{channel.channel_id}")
    tx.put(f"{CLOSED}/{channel.channel_id}", channel.payer.encode())
