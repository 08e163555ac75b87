"""What replicas share through the store: what each sees, and what the seller has been told."""

import asyncio
from contextlib import suppress
from functools import partial

import msgspec

from ce_gateway.gateway import Gateway
from ce_gateway.store import StoreUnavailable, Transaction
from ce_gateway_notify.troubles import Trouble

TOLD, SEEN = "notify/told", "notify_seen"
#: How often the seller has been told that the store is back.
RETURNS = "notify/store_returns"
STORE_SECONDS = 5

Troubles = dict[str, Trouble]
_decode = msgspec.json.Decoder(Troubles).decode


class Board:
    """The troubles that replicas have seen and told.

    One replica leads, and speaks for all. While the store is away, what was last read stands.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._store = gateway, gateway.store
        self.leads = not self._store.shared
        self.told: Troubles = {}
        #: What the other replicas see. Only the leader reads it.
        self.elsewhere: Troubles = {}
        self._saved: Troubles = {}
        #: `RETURNS` as this replica found it on reaching the store. None while that is away.
        self._returns: int | None = None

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
        try:
            async with asyncio.timeout(STORE_SECONDS):
                await self._exchange(seen)
        except (StoreUnavailable, TimeoutError):
            self._returns = None

    async def is_first_to_tell_return(self) -> bool:
        """Whether no other replica has said that the store is back, since this one found it so."""

        def claim(tx: Transaction) -> bool:
            returns = int(tx.get(RETURNS) or 0)
            if is_first := self._returns in (returns, None):
                tx.put(RETURNS, b"%d" % (returns + 1))
            return is_first

        with suppress(StoreUnavailable, TimeoutError):
            async with asyncio.timeout(STORE_SECONDS):
                return await self._store.transact(claim)
        return True

    async def _exchange(self, seen: Troubles) -> None:
        await self._store.transact(partial(_put, f"{SEEN}/{self._gateway.replicas.id}", seen))
        if self._returns is None:
            self._returns = int(await self._store.get(RETURNS) or 0)
        if leads := await self._gateway.leads("notify"):
            if not self.leads:
                await self.load()
            self.elsewhere = await self._read_others()
        self.leads = leads

    async def _read_others(self) -> Troubles:
        replicas = self._gateway.replicas
        found = Troubles()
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
