"""Finds the key in a request, and whose it is."""

import re
from typing import Self

from multidict import MultiMapping

from ce_gateway import Refusal
from ce_gateway.store import Store, Transaction
from ce_gateway_customers import records
from ce_gateway_customers.records import KEY_PREFIX, Customer

HEADERS = ("Authorization", "X-Api-Key")
_KEY = re.compile(rf"{KEY_PREFIX}[^\s,]*")


def key_in(headers: MultiMapping[str]) -> str | None:
    """Only what has our prefix: any other credential is the app's business."""
    sent = " ".join([*headers.getall(HEADERS[0], ()), *headers.getall(HEADERS[1], ())])
    keys = set(_KEY.findall(sent))
    if len(keys) > 1:
        raise Refusal(400, "the request has two different API keys", reason="two_keys")
    return keys.pop() if keys else None


def wrong_key() -> Refusal:
    text = "the API key is unknown or revoked"
    return Refusal(401, text, reason="wrong_key", headers={"WWW-Authenticate": "Bearer"})


def confirmed(tx: Transaction, customer: Customer) -> Customer:
    """As it is now. `Keys` may be a moment behind another replica."""
    now = records.find(tx, customer.id)
    if now.revoked or now.digest != customer.digest:
        raise wrong_key()
    return now


class Keys:
    """Every customer, in memory, so that most wrong keys are refused with no transaction."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._digests: dict[str, str] = {}
        self._by_digest: dict[str, Customer] = {}

    @classmethod
    async def watching(cls, store: Store) -> Self:
        keys = cls(store)
        await store.watch(records.SPACE, keys._changed)
        return keys

    def __len__(self) -> int:
        return len(self._digests)

    def known(self, key: str) -> Customer | None:
        return self._by_digest.get(records.digest(key))

    async def owner(self, key: str) -> Customer:
        """Raises the 401. Another replica may have made the key a moment ago."""
        if self.known(key) is None:
            await self._store.sync()
        if (customer := self.known(key)) is None:
            raise wrong_key()
        return customer

    async def current_owner(self, key: str) -> Customer:
        customer = await self.owner(key)
        return await self._store.transact(lambda tx: confirmed(tx, customer))

    def _changed(self, name: str, stored: bytes | None) -> None:
        self._by_digest.pop(self._digests.pop(name, ""), None)
        if stored is not None:
            customer = records.decode(stored)
            self._digests[name] = customer.digest
            if not customer.revoked:
                self._by_digest[customer.digest] = customer
