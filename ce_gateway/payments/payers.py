"""Payers as an operator knows them: by the names that plugins give them, as well as by id."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ce_gateway.payments import ledger
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.store import Store, StoreUnavailable

#: A wallet's or a node's, which may be blocked before it has ever paid.
_ADDRESS = re.compile(r"(0x)?([0-9a-f]{40}|[0-9a-f]{64})", re.IGNORECASE)
_AT_ONCE = 2000


class Payers:
    def __init__(self, hooks: Hooks, config: object, store: Store) -> None:
        self._hooks, self._config, self._store = hooks, config, store

    async def find(self, text: str) -> str:
        """The id for an id or a name, or "" for no text. Raises `Refusal` for an unknown one."""
        if not (text := text.strip()) or _ADDRESS.fullmatch(text):
            return text
        if await ledger.balances(self._store, text):
            return text
        return await self._hooks.find_payer.ask(self._config, self._store, text) or text

    async def name(self, rows: Sequence[dict[str, Any]], field: str = "payer") -> None:
        """Give `payer_name` to each row that has a payer, if any plugin keeps names."""
        for start in range(0, len(rows), _AT_ONCE):
            some = [row for row in rows[start : start + _AT_ONCE] if field in row]
            payers = list({row[field] for row in some if row[field]})
            for plugin in self._hooks.name_payers.implementations if some else ():
                if (names := await plugin.call(self._config, self._store, payers)) is not None:
                    for row in some:
                        row["payer_name"] = row.get("payer_name") or names.get(row[field])

    async def name_if_able(self, rows: Sequence[dict[str, Any]]) -> None:
        """For lists that are most needed while the store is away."""
        if self._store.fault is None:
            with suppress(StoreUnavailable):
                await self.name(rows)
        for row in rows:
            row.setdefault("payer_name", None)
