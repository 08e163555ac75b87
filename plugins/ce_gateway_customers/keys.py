"""Finds the key in a request, and whose it is."""

import re
import time
from typing import NamedTuple, Self

from multidict import MultiMapping

from ce_gateway import Refusal
from ce_gateway.store import Store, Transaction
from ce_gateway_customers import records
from ce_gateway_customers.records import KEY_PREFIX, SPACE, ApiKey, Customer

HEADERS = ("Authorization", "X-Api-Key")
_KEY = re.compile(rf"{KEY_PREFIX}[^\s,]*")


def key_in(headers: MultiMapping[str]) -> str | None:
    """Only what has our prefix: any other credential is the app's business."""
    sent = " ".join([*headers.getall(HEADERS[0], ()), *headers.getall(HEADERS[1], ())])
    keys = set(_KEY.findall(sent))
    if len(keys) > 1:
        raise Refusal(400, "the request has two different API keys", reason="two_keys")
    return keys.pop() if keys else None


def wrong_key(
    text: str = "the API key is unknown or revoked", reason: str = "wrong_key"
) -> Refusal:
    return Refusal(401, text, reason=reason, headers={"WWW-Authenticate": "Bearer"})


def require_usable(customer: Customer, key: ApiKey) -> None:
    if customer.revoked:
        raise wrong_key()
    if key.expires is not None and time.time() >= key.expires:
        raise wrong_key("the API key has expired", "key_expired")
    if customer.stops:
        text = "this account is stopped because of a disputed payment; write to the seller"
        raise Refusal(403, text, reason="account_stopped")


class Caller(NamedTuple):
    """A customer, and the one of its keys that a request has."""

    customer: Customer
    key: ApiKey

    @property
    def has_first_key(self) -> bool:
        return self.key.id == self.customer.keys[0].id

    def confirmed(self, tx: Transaction) -> Customer:
        """As it is now. `Keys` may be a moment behind another replica."""
        now = tx.load(f"{SPACE}/{self.customer.id}", records.decode)
        if now is None or self.key not in now.keys:
            raise wrong_key()
        require_usable(now, self.key)
        return now


class Keys:
    """Every customer, in memory, so that most wrong keys are refused with no transaction."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.customers: dict[str, Customer] = {}
        self._by_digest: dict[str, Caller] = {}

    @classmethod
    async def watching(cls, store: Store) -> Self:
        keys = cls(store)
        await store.watch(SPACE, keys._changed)
        return keys

    def known(self, key: str) -> Caller | None:
        return self._by_digest.get(records.digest(key))

    async def caller(self, key: str) -> Caller:
        """Raises the `Refusal` for a key that may not be used."""
        if (caller := self.known(key)) is None or caller.customer.stops:
            await self._store.sync()
        if (caller := self.known(key)) is None:
            raise wrong_key()
        require_usable(*caller)
        return caller

    async def current_caller(self, key: str) -> Caller:
        caller = await self.caller(key)
        return Caller(await self._store.transact(caller.confirmed), caller.key)

    def _changed(self, name: str, stored: bytes | None) -> None:
        for key in old.keys if (old := self.customers.pop(name, None)) else ():
            self._by_digest.pop(key.digest, None)
        if stored is not None:
            self.customers[name] = customer = records.decode(stored)
            for key in () if customer.revoked else customer.keys:
                self._by_digest[key.digest] = Caller(customer, key)
