"""Keeps a restore from taking spent tickets again, and from losing winners."""

import os
from functools import partial

from ce_gateway.backup import Restore, counted
from ce_gateway.store import Transaction
from ce_gateway_tickets.recipient.winners import SECRET_PREFIX, Winners, decode_winner


async def void_tickets(restore: Restore) -> None:
    """With a new secret, no parameters from before are ours. A winner has its own rand."""
    secrets = {*await restore.store.scan("secret"), *await restore.replaced.scan("secret")}
    kept = 0
    for name in sorted(each for each in secrets if each.startswith(SECRET_PREFIX)):
        await restore.store.transact(partial(_renew, name, os.urandom(32)))
        winners = Winners(name.removeprefix(SECRET_PREFIX))
        for page in restore.differences(winners.open_space):
            kept += await restore.store.transact(partial(_adopt, winners, page))
    if kept:
        restore.say(f"Kept: {counted(kept, 'winning ticket')} that the backup has not.")


def _renew(name: str, secret: bytes, tx: Transaction) -> None:
    """Its name stays, since that is how the next restore finds this chain's winners."""
    tx.put(f"secret/{name}", secret)


def _adopt(winners: Winners, page: list[tuple[str, bytes]], tx: Transaction) -> int:
    return sum(winners.adopt(tx, decode_winner(stored)) for _, stored in page)
