"""The ledger's rules for payment channels."""

from ce_gateway_node.identity import receipt_message, signed_by
from ce_gateway_node.ledger import records as r
from ce_gateway_node.ledger.facts import between
from ce_gateway_node.ledger.ledger import Effect, Ledger
from ce_gateway_node.ledger.records import Entry, Invalid, NetworkFull, Unknown
from ce_gateway_node.ledger.state import Channel

DEFAULT_BLOCKS = 8640
#: Every paid gateway reads the whole list, and takes no receipts if it is too long to read.
MAX_OPEN = 100_000


def open_(ledger: Ledger, entry: Entry, opening: r.ChannelOpen) -> Effect:
    payer, capacity = entry.record.signer, opening.capacity
    expiry = opening.expiry_height or ledger.state.chain.height + DEFAULT_BLOCKS
    if opening.host == payer:
        raise Invalid("host must be another node")
    if not capacity:
        raise Invalid("capacity must be more than zero")
    if expiry >> 64:
        raise Invalid("expiry_height must be below 2^64")
    ledger.require_free(payer, "capacity", capacity)
    ledger.require_room_to_lock(payer)
    if len(ledger.state.channels) >= MAX_OPEN:
        raise NetworkFull(f"the network has at most {MAX_OPEN} open channels; try again later")

    def effect() -> None:
        account = ledger.state.accounts.edit(payer)
        account.locked_channels += capacity
        account.open_locks += 1
        ledger.state.channels.put(entry.id, Channel(payer, opening.host, capacity, expiry))
        ledger.add_transaction(entry, capacity, *between(payer, opening.host))

    return effect


def close(ledger: Ledger, entry: Entry, closing: r.ChannelClose) -> Effect:
    channel = _open(ledger, closing.channel)
    cumulative = closing.cumulative
    if entry.record.signer != channel.host:
        raise Invalid(f"only the channel's host, {channel.host}, can close it")
    if cumulative > channel.capacity:
        raise Invalid(f"cumulative is more than the channel's capacity of {channel.capacity}")
    receipt = receipt_message(closing.channel, channel.host, cumulative)
    if not signed_by(channel.payer, receipt, bytes.fromhex(closing.payer_sig)):
        raise Invalid("payer_sig is not the payer's signature of this channel, host and cumulative")

    def effect() -> None:
        _end(ledger, closing.channel)
        ledger.pay(channel.payer, channel.host, cumulative)
        ledger.add_transaction(entry, cumulative, *between(channel.payer, channel.host))

    return effect


def expire(ledger: Ledger, entry: Entry, expiry: r.ChannelExpire) -> Effect:
    channel = _open(ledger, expiry.channel)
    if entry.record.signer != channel.payer:
        raise Invalid(f"only the channel's payer, {channel.payer}, can reclaim it")
    if ledger.height <= channel.expiry_height:
        raise Invalid(f"the channel cannot be reclaimed until height {channel.expiry_height}")

    def effect() -> None:
        _end(ledger, expiry.channel)
        ledger.add_transaction(entry)

    return effect


def _open(ledger: Ledger, channel_id: str) -> Channel:
    if channel_id not in ledger.state.channels:
        raise Unknown("no open channel has this id")
    return ledger.state.channels[channel_id]


def _end(ledger: Ledger, channel_id: str) -> None:
    channel = ledger.state.ending.put(channel_id, ledger.state.channels.retire(channel_id))
    account = ledger.state.accounts.edit(channel.payer)
    account.locked_channels -= channel.capacity
    account.open_locks -= 1
