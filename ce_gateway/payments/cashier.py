"""Closes holds, and sees to those whose call is long or whose process has died."""

import logging
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from typing import NamedTuple

from ce_gateway.metrics import Metrics
from ce_gateway.money import PARTS_PER_USD, Units
from ce_gateway.payments import holds, proofs
from ce_gateway.payments.earnings import Entry, Kind
from ce_gateway.payments.holds import Hold
from ce_gateway.payments.sale import Sale
from ce_gateway.payments.tariffs import NO_CHARGE, Charge, Served, Tariff
from ce_gateway.runtime.ids import ordered_id
from ce_gateway.runtime.scope import undo_with_scope
from ce_gateway.store import Store, Transaction
from ce_gateway.store.replicas import Replicas

log = logging.getLogger(__name__)


class Verdict(NamedTuple):
    """How a call or session ended. `outcome` goes into its entry."""

    served: Served
    outcome: str
    elapsed: int = 0
    #: The hold's own tariff cannot see what a call has used.
    tariff: Tariff | None = None
    #: A proof that may be sent once more, since its request never reached the app.
    unserved_proof: str = ""
    #: Awaited before the hold is closed, to bring in a price that was only promised.
    collect: Callable[[], Awaitable[None]] | None = None

    def usd(self, held: Units) -> int:
        """What a call's charge will be, for its log line."""
        with suppress(Exception):  # A meter's bug is logged when the hold is closed.
            return self.tariff.charge(self.served, self.elapsed, held).usd if self.tariff else 0
        return 0

    def charge(self, hold: Hold) -> Charge:
        return (self.tariff or hold.tariff).charge(self.served, self.elapsed, hold.held)


class Cashier:
    def __init__(self, store: Store, replicas: Replicas, metrics: Metrics) -> None:
        self._store = store
        self._replicas = replicas
        self._copies: list[str] = []
        self._given_up: set[str] = set()
        #: Calls that are streaming, by their hold's key, and what each has served so far.
        self.accruing: dict[str, Callable[[], Verdict]] = {}
        labels = ("app", "rail")
        self._revenue = metrics.counter(
            "revenue_total", "Charges, in the rail's smallest unit.", labels
        )
        self._usd = metrics.counter("revenue_usd_total", "Charges, in USD as quoted.", labels)
        self._charges = metrics.counter(
            "charges_total", "Paid calls and sessions that have ended.", (*labels, "outcome")
        )
        self._estimates = metrics.counter(
            "estimated_charges_total", "Charges for usage that was estimated.", labels
        )

    def copy_charges(self, space: str) -> None:
        self._copies.append(space)
        undo_with_scope(lambda: self._copies.remove(space))

    def new_key(self, outlives_request: bool = False) -> str:
        if outlives_request:
            return f"{holds.OF_SESSIONS}/{ordered_id()}"
        return f"{holds.OF_CALLS}/{self._replicas.id}.{ordered_id()}"

    def opened(self, sale: Sale) -> None:
        """After the commit of `sale.open`."""
        payment = sale.payment
        # Its series start at zero, so that a rate over them sees the first charge.
        self._revenue.labels(sale.quote.runner.app, payment.terms.rail)
        self._usd.labels(sale.quote.runner.app, payment.terms.rail)
        if payment.on_credit is not None and sale.opening.credited:
            payment.on_credit()

    def close(
        self, tx: Transaction, key: str, verdict: Verdict | None, kind: Kind = "charge"
    ) -> Entry | None:
        """With no verdict, its process has died. None if the hold was closed before."""
        if (hold := holds.load(tx, key)) is None:
            return None
        if verdict is None:
            return holds.close(tx, key, hold, hold.accrued, "gateway_lost", self._copies)
        proofs.leave_unserved(tx, hold.terms, verdict.unserved_proof)
        copies = self._copies if kind == "charge" else ()
        return holds.close(tx, key, hold, _safely(verdict, hold), verdict.outcome, copies, kind)

    def give_up(self, key: str) -> None:
        """Have this hold, if it was ever made, given back as soon as the store allows."""
        self._given_up.add(key)

    def closed(self, entry: Entry) -> None:
        """After the commit of `close`."""
        labels = entry.app, entry.rail
        self._revenue.labels(*labels).value += entry.amount
        self._usd.labels(*labels).value += entry.usd / PARTS_PER_USD
        self._charges.labels(*labels, entry.outcome).value += 1
        if entry.estimated:
            self._estimates.labels(*labels).value += 1

    async def note_progress(self) -> None:
        """Store what streaming calls have served, which is their charge if this process dies."""
        given_up = list(self._given_up)
        verdicts = {key: progress() for key, progress in self.accruing.items()}

        def note(tx: Transaction) -> None:
            for key in given_up:
                self.close(tx, key, Verdict(Served.NOTHING, "refused"), "transfer")
            for key, verdict in verdicts.items():
                if (hold := holds.load(tx, key)) and (
                    charge := _safely(verdict, hold)
                ) != hold.accrued:
                    hold.accrued = charge
                    holds.save(tx, key, hold)

        if verdicts or given_up:
            await self._store.transact(note)
            self._given_up.difference_update(given_up)

    async def close_orphans(self, with_sessions: Callable[[], Container[str]]) -> None:
        """Those that have a stored session are closed when that is released."""
        names = await self._store.scan(holds.OF_CALLS)
        if not (others := [each for each in names if not each.startswith(self._replicas.id)]):
            return
        await self._store.sync()
        skipped = with_sessions()
        keys = [
            key
            for name in others
            if not self._replicas.alive(name.partition(".")[0])
            and (key := f"{holds.OF_CALLS}/{name}") not in skipped
        ]
        for entry in await self._store.transact(lambda tx: [self.close(tx, k, None) for k in keys]):
            if entry is not None:
                self.closed(entry)


def _safely(verdict: Verdict, hold: Hold) -> Charge:
    """A meter's bug must not keep the payer's money held."""
    try:
        return verdict.charge(hold)
    except Exception:
        log.exception("a usage plugin failed, so the call is not charged")
        return NO_CHARGE
