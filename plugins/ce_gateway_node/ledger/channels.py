"""The ledger's rules for payment channels."""

from ce_gateway_node.identity import receipt_message, signed_by
from ce_gateway_node.ledger import records as r
from ce_gateway_node.ledger.books import Books, Effect, between
from ce_gateway_node.ledger.records import Entry, Invalid, NetworkFull, Unknown
from ce_gateway_node.ledger.state import Channel

DEFAULT_BLOCKS = 8640
#: Every paid gateway reads the whole list, and takes no receipts if it is too long to read.
MAX_OPEN = 100_000


def open_(books: Books, entry: Entry, opening: r.ChannelOpen) -> Effect:
    payer, capacity = entry.record.signer, opening.capacity
    expiry = opening.expiry_height or books.state.chain.height + DEFAULT_BLOCKS
    if opening.host == payer:
        raise Invalid("host must be another node")
    if not capacity:
        raise Invalid("capacity must be more than zero")
    if expiry >> 64:
        raise Invalid("expiry_height must be below 2^64")
    books.require_free(payer, "capacity", capacity)
    books.require_room_to_lock(payer)
    if len(books.state.channels) >= MAX_OPEN:
        raise NetworkFull(f"the network has at most {MAX_OPEN} open channels; try again later")

    def effect() -> None:
        account = books.state.accounts.edit(payer)
        account.locked_channels += capacity
        account.open_locks += 1
        books.state.channels.put(entry.id, Channel(payer, opening.host, capacity, expiry))
        books.post(entry, capacity, *between(payer, opening.host))

    return effect


def close(books: Books, entry: Entry, closing: r.ChannelClose) -> Effect:
    channel, cumulative = _open(books, closing.channel), closing.cumulative
    if entry.record.signer != channel.host:
        raise Invalid(f"only the channel's host, {channel.host}, can close it")
    if cumulative > channel.capacity:
        raise Invalid(f"cumulative is more than the channel's capacity of {channel.capacity}")
    receipt = receipt_message(closing.channel, channel.host, cumulative)
    if not signed_by(channel.payer, receipt, bytes.fromhex(closing.payer_sig)):
        raise Invalid("payer_sig is not the payer's signature of this channel, host and cumulative")

    def effect() -> None:
        _end(books, closing.channel)
        books.pay(channel.payer, channel.host, cumulative)
        books.post(entry, cumulative, *between(channel.payer, channel.host))

    return effect


def expire(books: Books, entry: Entry, expiry: r.ChannelExpire) -> Effect:
    channel = _open(books, expiry.channel)
    if entry.record.signer != channel.payer:
        raise Invalid(f"only the channel's payer, {channel.payer}, can reclaim it")
    if books.height <= channel.expiry_height:
        raise Invalid(f"the channel cannot be reclaimed until height {channel.expiry_height}")

    def effect() -> None:
        _end(books, expiry.channel)
        books.post(entry)

    return effect


def _open(books: Books, channel_id: str) -> Channel:
    if channel_id not in books.state.channels:
        raise Unknown("no open channel has this id")
    return books.state.channels[channel_id]


def _end(books: Books, channel_id: str) -> None:
    channel = books.state.ending.put(channel_id, books.state.channels.retire(channel_id))
    account = books.state.accounts.edit(channel.payer)
    account.locked_channels -= channel.capacity
    account.open_locks -= 1
