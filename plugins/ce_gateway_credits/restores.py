"""Keeps a restore from taking spent receipts again.

A receipt needs no challenge, and says only how much its channel has paid in all. So every channel
that was open at the restore is closed, with the highest receipt that either store has.
"""

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from ce_gateway.backup import Restore, counted
from ce_gateway.store import Transaction
from ce_gateway_credits import tabs
from ce_gateway_credits.client import Channel

#: Present from a restore until the ledger has been asked which channels are open.
RESTORED = "credit_restored/pending"


async def close_channels(restore: Restore, is_on: bool) -> None:
    kept = 0
    for space in (tabs.TABS, tabs.PAID):
        for page in restore.differences(space):
            kept += await restore.store.transact(partial(_keep_higher, page))
    if kept:
        restore.say(f"Kept: a later receipt on {counted(kept, 'channel')} of CE credits.")
    if is_on or await restore.store.scan(tabs.TABS):
        await restore.store.transact(lambda tx: tx.put(RESTORED, b""))
        restore.say(
            "Channels of CE credits will be closed at start-up. Their payers open new ones."
        )


def close_if_restored(listed: Iterable[Channel], tx: Transaction) -> None:
    """A channel that the store does not know may have paid all the same."""
    if tx.get(RESTORED) is None:
        return
    tx.delete(RESTORED)
    for channel in listed:
        if (tab := tabs.load(tx, channel.channel_id)) is None:
            tabs.retire(tx, channel)
        else:
            tabs.save(tx, replace(tab, closing=True))


def _keep_higher(page: list[tuple[str, bytes]], tx: Transaction) -> int:
    count = 0
    for channel_id, stored in page:
        theirs = tabs.decode(stored)
        ours = tabs.load(tx, channel_id)
        has_ended = ours is None and tx.get(f"{tabs.CLOSED}/{channel_id}") is not None
        if has_ended or (
            ours and (ours.channel != theirs.channel or ours.highest >= theirs.highest)
        ):
            continue
        # The restored accounts have not had its payout, so its close is looked for again.
        tabs.save(tx, replace(theirs, version=tabs.VERSION, closing=True, paid_by=""))
        count += 1
    return count
