"""The core's changes to a backup, so that going back in time lets nothing in that was shut out."""

from collections.abc import Iterable
from functools import partial

from ce_gateway.apps import rivals, slots
from ce_gateway.backup.draft import Difference, Restore, counted
from ce_gateway.livepeer.session import SESSIONS, decode_record
from ce_gateway.payments.manifests import MANIFEST_SECRET
from ce_gateway.payments.proofs import GUARD
from ce_gateway.routing import blocks
from ce_gateway.store import SECRETS, Transaction, encode

#: What only the processes that ran at the time could use, and proofs that could be sent again.
_PASSING = ("replica", "duty", "event", slots.COUNTS, slots.LEASES, rivals.WAITING, "unserved")


async def safeguard(restore: Restore) -> None:
    store = restore.store
    for space in _PASSING:
        await store.transact(partial(_delete, space, await store.scan(space)))
    # A new secret voids every challenge, and so every proof that answered one.
    await store.transact(lambda tx: tx.delete(f"{SECRETS}/{MANIFEST_SECRET}"))
    for guards in restore.with_value(GUARD):
        await store.transact(partial(_keep_guards, guards))
    added = 0
    for page in restore.differences(blocks.SPACE):
        added += await store.transact(partial(_keep_blocks, page))
    if added:
        restore.say(f"Kept: {counted(added, 'block')} that the backup has not.")
    if ended := await store.transact(partial(_doom_sessions, await store.scan(SESSIONS))):
        restore.say(f"The backup's {counted(ended, 'open session')} will end at start-up.")


def _delete(space: str, names: Iterable[str], tx: Transaction) -> None:
    for name in names:
        tx.delete(f"{space}/{name}")


def _keep_guards(guards: list[tuple[str, int | None]], tx: Transaction) -> None:
    for key, keep_until in guards:
        tx.put(key, GUARD, keep_until)


def _keep_blocks(page: list[Difference], tx: Transaction) -> int:
    new = {key: since for name, since in page if tx.get(key := f"{blocks.SPACE}/{name}") is None}
    for key, since in new.items():
        tx.put(key, since)
    tx.put(blocks.COUNT, b"%d" % (int(tx.get(blocks.COUNT) or 0) + len(new)))
    return len(new)


def _doom_sessions(stored: dict[str, bytes], tx: Transaction) -> int:
    """Their buyers may have stopped them since, and must not pay until they idle out."""
    records = [record for record in map(decode_record, stored.values()) if not record.reason]
    for record in records:
        record.is_restored, record.slots = True, ()
        tx.put(f"{SESSIONS}/{record.id}", encode(record))
    return len(records)
