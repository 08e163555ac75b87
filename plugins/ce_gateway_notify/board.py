"""What replicas share through the store: what each sees, and what the seller has been told."""

import asyncio
from contextlib import suppress
from functools import partial

import msgspec

from ce_gateway.gateway import Gateway
from ce_gateway.store import StoreUnavailable, Transaction
from ce_gateway_notify.troubles import Trouble

TOLD, SEEN = "notify/told", "notify_seen"
STORE_SECONDS = 5

Troubles = dict[str, Trouble]
_decode = msgspec.json.Decoder(Troubles).decode


class Board:
    """One replica leads, and speaks for all. While the store is away, what was last read stands."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._store = gateway, gateway.store
        self.leads = not self._store.shared
        self.told: Troubles = {}
        #: What the other replicas see. Only the leader reads it.
        self.elsewhere: Troubles = {}
        self._saved: Troubles = {}

    async def load(self) -> None:
        self.told = self._saved = _decode(await self._store.get(TOLD) or b"{}")

    async def save(self) -> None:
        with suppress(StoreUnavailable, TimeoutError):
            if self.leads and (told := self.told) != self._saved:
                async with asyncio.timeout(STORE_SECONDS):
                    await self._store.transact(partial(_put, TOLD, told))
                self._saved = told

    async def share(self, seen: Troubles) -> None:
        if not self._store.shared:
            return
        with suppress(StoreUnavailable, TimeoutError):
            async with asyncio.timeout(STORE_SECONDS):
                await self._store.transact(
                    partial(_put, f"{SEEN}/{self._gateway.replicas.id}", seen)
                )
                if leads := await self._gateway.leads("notify"):
                    if not self.leads:
                        await self.load()
                    self.elsewhere = await self._read_others()
                self.leads = leads

    async def _read_others(self) -> Troubles:
        replicas, found = self._gateway.replicas, Troubles()
        for replica, stored in (await self._store.scan(SEEN)).items():
            if not replicas.alive(replica):
                await self._store.transact(partial(_put, f"{SEEN}/{replica}", {}))
            elif replica != replicas.id:
                found |= _decode(stored)
        return found


def _put(key: str, troubles: Troubles, tx: Transaction) -> None:
    if (value := msgspec.json.encode(troubles)) == (tx.get(key) or b"{}"):
        return
    if troubles:
        tx.put(key, value)
    else:
        tx.delete(key)
