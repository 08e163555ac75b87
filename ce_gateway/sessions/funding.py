"""Keeps the hold of a session that is charged by the second ahead of its clock."""

import asyncio
from typing import NamedTuple

from ce_gateway.errors import Refusal
from ce_gateway.money import Units, dump_units
from ce_gateway.payments import Payment, holds, proofs, tariffs
from ce_gateway.payments.balances import balance_of
from ce_gateway.payments.sale import require_welcome
from ce_gateway.runtime.clock import Clock
from ce_gateway.runtime.tasks import shielded
from ce_gateway.sessions.lifecycle import Sessions
from ce_gateway.sessions.session import Session, SessionRecord, hold_key
from ce_gateway.store import Transaction


class Funded(NamedTuple):
    #: What this payment has moved into the hold, and what that holds now.
    added: Units
    held: Units
    balance: Units
    seconds_left: int


class Funding:
    def __init__(self, clock: Clock, sessions: Sessions) -> None:
        self._clock = clock
        self._sessions = sessions

    async def top_up(self, session: Session, payment: Payment) -> Funded:
        """A payment of nothing draws on the balance."""

        def add(tx: Transaction, record: SessionRecord) -> Funded:
            account = record.account
            if account is None or (account.terms, account.payer) != (payment.terms, payment.payer):
                raise Refusal(403, "the session belongs to another payer", reason="wrong_payer")
            return self._fund(tx, record, payment)

        async def commit() -> Funded:
            funded = await self._sessions.change(session, add)
            if payment.on_credit is not None:
                payment.on_credit()
            return funded

        session.active_at = self._clock.now()
        return await shielded(commit())

    async def draw(self, session: Session) -> None:
        await self._sessions.change(session, self._fund)

    async def paid_up(self, session: Session) -> bool:
        """Hold a single-shot call's body while it is overdrawn. True once it may no longer be."""
        while (session.record.runs_out_at or 0) <= self._clock.now():
            session.funded = asyncio.Event()
            await session.funded.wait()
        return self._clock.now() >= (session.headers_at or 0) + tariffs.FUNDING_DELAY_MS

    def _fund(self, tx: Transaction, record: SessionRecord, paid: Payment | None = None) -> Funded:
        account, key = record.account, hold_key(tx, record)
        assert account is not None
        credit = proofs.spend(tx, paid) if paid else None
        balance = require_welcome(balance_of(tx, account.terms.rail, account.payer))
        tariff, elapsed = (
            tariffs.BySecond(account.terms.price, 0),
            self._clock.now() - record.started_at,
        )
        balance.paid_in += credit.amount if credit else 0
        wanted = credit.meant if credit and credit.meant else tariff.lacks(elapsed, record.credited)
        # A call's own process may have closed the hold a moment ago.
        hold = holds.load(tx, key)
        added = min(wanted, balance.available) if hold else 0
        if hold and added:
            holds.grow(tx, key, hold, balance, added)
            account.credited = dump_units(record.credited + added)
        elif credit and credit.amount:
            balance.save(tx)
        left = record.credited // tariff.price - -(-elapsed // 1000)
        return Funded(added, record.credited, balance.available, max(left, 0))
