"""The embedded chain, with play money.

A block is a second of wall time and a round's hash follows from its number, so separate
processes agree on both without meeting. Accounts are each data_dir's own.
"""

import sqlite3
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from ce_gateway.database import Database
from ce_gateway_tickets.chain import dev_rules
from ce_gateway_tickets.chain.dev_rules import ROUND_LENGTH, VALIDITY, DevAccount
from ce_gateway_tickets.chain.interface import (
    Call,
    Chain,
    ChainUnavailable,
    Funds,
    Head,
    Receipt,
    Redeem,
    Reverted,
    SignedTransaction,
)
from ce_gateway_tickets.protocol.keys import Sender, keccak
from ce_gateway_tickets.protocol.ticket import Params, Ticket

T = TypeVar("T")

FILE = "dev-chain.sqlite"
MIGRATIONS = [
    [
        "CREATE TABLE accounts (address BLOB PRIMARY KEY, account BLOB NOT NULL) WITHOUT ROWID",
        "CREATE TABLE used_tickets (hash BLOB PRIMARY KEY) WITHOUT ROWID",
        "CREATE TABLE receipts (hash BLOB PRIMARY KEY, succeeded INT, paid TEXT) WITHOUT ROWID",
    ]
]


class _Transaction(msgspec.Struct):
    caller: bytes
    nonce: int
    call: Call


class DevChain(Chain):
    """The `Chain` in a SQLite file."""

    name = "dev"

    def __init__(self, database: Database, poll_interval: float) -> None:
        super().__init__(poll_interval)
        self._database = database
        self._ahead = 0
        self._head = Head(0, 0, b"", 0, VALIDITY, False, frozenset())

    @classmethod
    async def open(cls, data_dir: Path, poll_interval: float) -> "DevChain":
        return cls(await Database.open(data_dir / FILE, MIGRATIONS), poll_interval)

    def advance(self, blocks: int) -> None:
        """Skip ahead in this process alone."""
        self._ahead += blocks

    def head(self) -> Head:
        block = max(int(time.time()) + self._ahead, self._head.block)
        if block != self._head.block or self._head.active != self.watched:
            number = block // ROUND_LENGTH
            active = frozenset(self.watched)
            round_hash = dev_rules.round_hash(number)
            deadline = (number + VALIDITY) * ROUND_LENGTH
            self._head = Head(
                block, number, round_hash, number, VALIDITY, False, active, deadline=deadline
            )
        return self._head

    def earliest_time(self, block: int) -> float:
        return block - self._ahead

    def is_foreign(self, params: Params) -> bool:
        """A ticket names no chain, but a real broker pays only for one of its own round hashes."""
        return params.round_hash != dev_rules.round_hash(params.creation_round)

    async def refresh(self) -> None:
        """The head is always up to date."""

    async def read_funds(self, sender: bytes, recipient: bytes) -> Funds:
        payer = await self._account(sender)
        claimable = payer.claimable(recipient, self.head().round)
        return Funds(payer.deposit, payer.reserve, claimable, payer.withdraw_round)

    async def balance(self, address: bytes) -> int:
        return (await self._account(address)).balance

    async def earned_fees(self, address: bytes) -> int:
        return (await self._account(address)).fees

    async def is_used(self, ticket_hash: bytes) -> bool:
        return await self._run(lambda db: _is_used(db, ticket_hash))

    async def redemption(self, ticket: Ticket) -> Receipt | None:
        return await self.receipt(ticket.hash)

    async def nonce(self, address: bytes, at: str = "latest") -> int:
        return (await self._account(address)).nonce

    async def prepare(
        self, key: Sender, call: Call, nonce: int, budget: int | None = None
    ) -> SignedTransaction:
        transaction = _Transaction(key.address, nonce, call)
        number = self.head().round
        await self._run(lambda db: _execute(db, transaction, number, {}))
        raw = msgspec.json.encode(transaction)
        return SignedTransaction(raw, keccak(raw), nonce)

    async def outbid(
        self, key: Sender, call: Call, stuck: SignedTransaction, budget: int | None = None
    ) -> None:
        """There are no fees."""

    async def send(self, signed: SignedTransaction) -> None:
        transaction = msgspec.json.decode(signed.raw, type=_Transaction)
        number = self.head().round

        def mine(db: sqlite3.Connection) -> None:
            caller = _read_account(db, transaction.caller)
            if transaction.nonce != caller.nonce:
                return
            caller.nonce += 1
            touched = {transaction.caller: caller}
            try:
                succeeded, paid = True, _execute(db, transaction, number, touched)
            except Reverted:
                succeeded, paid = False, 0
            if succeeded and isinstance(transaction.call, Redeem):
                # Its receipt is also kept under the ticket's hash, in place of a log.
                used = transaction.call.ticket.hash
                db.execute("INSERT INTO used_tickets VALUES (?)", [used])
                db.execute("INSERT INTO receipts VALUES (?, 1, ?)", (used, str(paid)))
            db.executemany(
                "REPLACE INTO accounts VALUES (?, ?)",
                [(address, msgspec.json.encode(account)) for address, account in touched.items()],
            )
            db.execute("INSERT INTO receipts VALUES (?, ?, ?)", (signed.hash, succeeded, str(paid)))

        await self._run(mine)

    async def holds(self, signed: SignedTransaction) -> bool:
        return await self.receipt(signed.hash) is not None

    async def receipt(self, transaction_hash: bytes) -> Receipt | None:
        query = "SELECT succeeded, paid FROM receipts WHERE hash = ?"
        row = await self._run(lambda db: db.execute(query, [transaction_hash]).fetchone())
        return Receipt(transaction_hash, bool(row[0]), True, int(row[1])) if row else None

    async def close(self) -> None:
        await self._database.close()

    async def _account(self, address: bytes) -> DevAccount:
        return await self._run(lambda db: _read_account(db, address))

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return await self._database.run(work)
        except sqlite3.Error as error:
            raise ChainUnavailable(f"cannot use {FILE}: {error}") from error


def _execute(
    db: sqlite3.Connection, transaction: _Transaction, number: int, touched: dict[bytes, DevAccount]
) -> int:
    def account(address: bytes) -> DevAccount:
        return touched.setdefault(address, _read_account(db, address))

    call, caller = transaction.call, transaction.caller
    return dev_rules.execute(call, caller, number, account, partial(_is_used, db))


def _read_account(db: sqlite3.Connection, address: bytes) -> DevAccount:
    row = db.execute("SELECT account FROM accounts WHERE address = ?", [address]).fetchone()
    return msgspec.json.decode(row[0], type=DevAccount) if row else DevAccount()


def _is_used(db: sqlite3.Connection, ticket_hash: bytes) -> bool:
    return bool(db.execute("SELECT 1 FROM used_tickets WHERE hash = ?", [ticket_hash]).fetchone())
