"""Kills its own process once before, and once after, each kind of write that a winner causes."""

import json
import os
import signal

from ce_gateway import hookimpl


def kind_of(tx):
    for key in tx.values:
        if key.startswith(("winner_", "settled_")) and (stored := tx.get(key)):
            return json.loads(stored)["state"]
    if any(key.startswith("ticket_nonces/") for key in tx.values):
        return "reveal"
    return None


@hookimpl
def startup(gateway):
    transact, folder = gateway.store.transact, gateway.data_dir

    def crash_once(when, kind):
        if kind and not (marker := folder / f"crashed {when} {kind}").exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    async def crashing(change):
        def watched(tx):
            result = change(tx)
            crash_once("before", kind_of(tx))
            return result, kind_of(tx)

        result, kind = await transact(watched)
        crash_once("after", kind)
        return result

    gateway.store.transact = crashing
