"""One paid call or reservation, from its verified proof to its entry."""

import asyncio
import logging
from collections.abc import Sequence
from enum import Enum
from math import ceil, inf

import msgspec
from msgspec.structs import replace

from ce_gateway.errors import Refusal
from ce_gateway.flow import RunnerView
from ce_gateway.money import usd_text
from ce_gateway.payments import collection, ledger, proofs, stored_sale, tariffs
from ce_gateway.payments.accounts.journal import Entry, Kind, now_ms
from ce_gateway.payments.challenges import balance_headers
from ce_gateway.payments.collection import Attempt
from ce_gateway.payments.ledger import NO_CHARGE, Charge, Hold
from ce_gateway.payments.meters import Usage
from ce_gateway.payments.stored_sale import StoredSale
from ce_gateway.payments.tariffs import BySecond, ByUsage, Served, Tariff, tariff_of
from ce_gateway.payments.types import Collected, NotCollected, Payment, Quote
from ce_gateway.runtime.tasks import shielded
from ce_gateway.store import StoreUnavailable, Transaction, encode
from ce_gateway.store.backlog import Backlog

log = logging.getLogger(__name__)


class State(Enum):
    #: Its proof is good, and nothing is stored yet.
    VERIFIED = "verified"
    #: Its proof is credited, but the balance still does not cover the hold.
    SHORT = "short"
    #: It has a hold, but the rail is yet to collect the price into it.
    PROMISED = "promised"
    HELD = "held"
    CLOSED = "closed"


class Opening(msgspec.Struct, frozen=True, gc=False):
    """What the transaction that opens a sale has found."""

    state: State
    held: int
    balance: int
    is_new_proof: bool


class Sale(msgspec.Struct, eq=False):
    """It alone touches its hold. A method that takes `tx` changes only the store."""

    quote: Quote
    payment: Payment
    tariff: Tariff
    key: str
    #: Says whom and what it is for. Its amount is settled by `open`.
    hold: Hold
    proof: str
    #: Whether its hold grows from the balance by itself. One with a manifest gets top-ups.
    draws: bool
    state: State = State.VERIFIED
    held: int = 0
    balance: int = 0
    started_at: int = 0
    answered_at: int | None = None
    token: str = ""
    #: What its answer tells the payer.
    headers: dict[str, str] = {}
    #: Whether its answer is held back until a draw is done.
    is_drawing: bool = False
    _collecting: asyncio.Task[None] | None = None
    _funded: asyncio.Event | None = None

    __repr__ = object.__repr__  # It has its payer's credentials.

    @property
    def meter(self) -> Usage | None:
        return self.tariff.meter if isinstance(self.tariff, ByUsage) else None

    @property
    def is_from_balance(self) -> bool:
        """Then a crash loses nothing of the payer's, so its opening need not wait for the disk."""
        payment = self.payment
        return not (self.proof or payment.replay_keys or payment.records or payment.collect)

    @property
    def rests_on_proof(self) -> bool:
        """Whether its proof is yet to be spent or collected."""
        return self.state is not State.HELD and not self.is_from_balance

    @property
    def expires_at(self) -> float:
        """The Unix time by which it must have been opened, and any promise collected."""
        return min(self.payment.terms.expires_at, self.payment.expires_at or inf)

    def assign(self, runner: RunnerView) -> None:
        """Its entry names the runner that it was last given to."""
        if runner.id != self.hold.runner:
            self.hold = replace(self.hold, app=runner.app, runner=runner.id)

    def store_runner(self, tx: Transaction) -> None:
        """For the entry that another process writes if this one dies."""
        ledger.annotate(tx, self.key, app=self.hold.app, runner=self.hold.runner)

    def meter_anew(self, meter: Usage, model: str) -> None:
        """The price was quoted before the body had been read."""
        assert isinstance(self.tariff, ByUsage)
        self.tariff.meter, self.hold = meter, replace(self.hold, model=model)

    def open(self, tx: Transaction) -> Opening:
        payment = self.payment
        tariff = self.tariff
        rail = self.hold.rail
        payer = self.hold.payer
        credit, is_new = proofs.admit(tx, payment, self.proof)
        if credit.amount and payment.collect is None:
            ledger.credit(tx, rail, payer, credit.amount, tariff.in_usd(credit.amount))
        balance = ledger.unbarred_balance(tx, rail, payer)
        state = State.HELD
        available = balance.available + balance.credit_limit
        amount = tariff.opening_hold(available, ceil(credit.earmarked))
        if self.hold.budgeted and amount is not None:
            amount = self._hold_in_budget(ledger.within_budget(tx, self.hold, available))
        if amount is None and payment.collect is not None:
            # The rest is held now, or other calls could count on the same part of the balance.
            rest = max(tariff.price - int(payment.amount), 0)
            amount = rest if available >= rest else None
            state = State.PROMISED
        if amount is None:
            proofs.leave_open(tx, payment.terms, self.proof)
            return Opening(State.SHORT, 0, balance.available, is_new)
        ledger.hold(tx, self.key, replace(self.hold, amount=amount))
        return Opening(state, amount, balance.available - amount, is_new)

    def forecast(self, tx: Transaction) -> Opening | None:
        """A short opening, if the balance will not do even once its other calls have ended."""
        balance = ledger.balance_of(tx, self.hold.rail, self.hold.payer)
        available = balance.available + balance.credit_limit + balance.held
        if self.tariff.opening_hold(available, 0) is None:
            return Opening(State.SHORT, 0, balance.available, False)
        if self.hold.budgeted:
            self._hold_in_budget(ledger.within_budget(tx, self.hold, available, once_idle=True))
        return None

    def reprice(self, payment: Payment) -> None:
        """Before it is opened. Only a payment with no proof can be repriced."""
        usd = self.quote.price.usd
        self.payment = payment
        self.tariff = tariff_of(payment.terms, usd, self.meter, True, payment.discount)

    def opened(self, opening: Opening) -> None:
        """After the commit of `open`, which may come after its client has left."""
        if self.state is State.VERIFIED:
            self.state, self.held, self.balance = opening.state, opening.held, opening.balance
            self.headers = balance_headers(opening.balance, opening.held, self.token)
            if self.draws and not self.tariff.is_timed:
                self.draws = opening.held < self.tariff.price
        if opening.is_new_proof:
            self.payment.credited()

    def stored(self, held: int, now: int) -> StoredSale:
        # After a crash, a proof that is collected late may have moved money, so it stays spent.
        payment = self.payment
        usd = str(self.tariff.usd)
        proof = self.proof if payment.collect is None else ""
        return StoredSale(payment.terms, payment.payer, self.key, held, usd, now, proof, self.draws)

    def publish(self, tx: Transaction, held: int, now: int) -> None:
        """Let any process take top-ups for a call by the second."""
        if tx.get(self._published_at) is not None:
            raise proofs.manifest_spent()
        tx.put(self._published_at, encode(self.stored(held, now)))

    async def collect(self, backlog: Backlog) -> None:
        """Bring in a price that was only promised. It outlasts the client, and happens once.

        Raises `NotCollected`, or a 503 if the outcome is unknown.
        """
        if self.state is State.PROMISED:
            self._collecting = self._collecting or asyncio.create_task(self._collect(backlog))
            await shielded(self._collecting)

    @property
    def runs_out_at(self) -> int:
        assert isinstance(self.tariff, BySecond)
        return self.started_at + self.tariff.lasts(self.held)

    def lacks(self, now: int) -> int:
        """What it should draw from the balance now."""
        if isinstance(tariff := self.tariff, ByUsage):
            return tariff.lacks(self.held) if self.draws else 0
        if isinstance(tariff, BySecond) and self.draws:
            is_near = now >= self.runs_out_at - tariffs.DRAW_AHEAD_MS
            return tariff.lacks(now - self.started_at, self.held) * is_near
        return 0

    def shortfall(self, until: int) -> int:
        """What it has used beyond its hold, if it may draw that."""
        if not self.draws:
            return 0
        return self.owed(until).amount - self.held

    def owed(self, until: int) -> Charge:
        """What it has used, whatever is held. Raises whatever its meter does."""
        most = self.tariff.price * (until - self.started_at + 1 if self.tariff.is_timed else 1)
        return self.tariff.charge(Served.ALL, until - self.started_at, most)

    def is_used_up(self, now: int) -> bool:
        if self.tariff.is_timed:
            return now >= tariffs.cut_off_at(self.runs_out_at, self.answered_at)
        return not self.is_drawing and self.shortfall(now) > 0

    def draw(self, tx: Transaction, wanted: int) -> int:
        """Returns what is held then. Pass it to `funded`."""
        hold = ledger.extend(tx, self.key, wanted)
        if hold is not None and self.tariff.is_timed and (stored := tx.get(self._published_at)):
            published = replace(stored_sale.decode(stored), held=hold.amount)
            tx.put(self._published_at, encode(published))
        return 0 if hold is None else hold.amount

    def funded(self, held: int) -> None:
        self.held = max(self.held, held)
        if self._funded is not None:
            self._funded.set()

    async def next_funding(self) -> None:
        self._funded = asyncio.Event()
        await self._funded.wait()

    def charge(self, served: Served, until: int) -> Charge:
        """Raises whatever its meter does."""
        if self.state is not State.HELD:
            return NO_CHARGE
        return self.tariff.charge(served, until - self.started_at, self.held)

    def close(self, charge: Charge, outcome: str, kind: Kind = "charge") -> Entry:
        """Its one entry. Pass it to `store`."""
        self.state = State.CLOSED
        if isinstance(self.tariff, ByUsage):
            del self.tariff.meter  # It may hold a whole answer, and the store may take a while.
        return self.hold.entry(charge, outcome, kind)

    def store(
        self, tx: Transaction, entry: Entry, copies: Sequence[str], is_unserved: bool
    ) -> bool:
        """False if it has no hold. The proof of an unserved sale may be sent once more."""
        if self.tariff.is_timed and (stored := tx.get(self._published_at)):  # noqa: SIM102
            if stored_sale.decode(stored).hold == self.key:
                tx.delete(self._published_at)
        if not ledger.charge(tx, self.key, entry, copies):
            return False
        if is_unserved:
            proofs.leave_unserved(tx, self.payment.terms, self.proof)
        return True

    @property
    def _published_at(self) -> str:
        return f"{stored_sale.OF_CALLS}/{self.payment.terms.manifest_id}"

    def _hold_in_budget(self, left: int) -> int:
        if (amount := self.tariff.opening_hold(left, 0)) is None:
            usd = usd_text(self.tariff.in_usd(max(left, 0)))
            text = f"this key's budget has {usd} USD left, which is too little for this call"
            raise Refusal(402, text, reason="over_budget")
        return amount

    async def _collect(self, backlog: Backlog) -> None:
        # Once it may have moved money, the proof must not be let in again.
        payment = self.payment
        proof = self.proof
        self.proof = ""
        assert payment.collect is not None
        store = backlog.store
        rail = payment.terms.rail
        amount = int(payment.amount)
        names = self.key.partition("/")[2], rail, payment.payer
        usd = self.tariff.in_usd(amount)
        attempt = Attempt(*names, amount, now_ms(), self.hold.request_id, payment.note, usd)

        def note_it(tx: Transaction) -> None:
            collection.begin_attempt(tx, attempt)
            # If the outcome stays unknown, a later payment under these keys could be taken for it.
            proofs.keep_guards(tx, payment, for_good=True)

        def drop_it(tx: Transaction) -> None:
            collection.resolve_attempt(tx, attempt, None)
            proofs.keep_guards(tx, payment)
            proofs.leave_unserved(tx, payment.terms, proof)

        await store.transact(note_it)
        try:
            collected = await payment.collect()
        except NotCollected:
            await store.transact(drop_it)
            raise
        except Exception as error:
            log.warning("%s: it is unknown whether a payment was collected: %s", rail, error)
            raise collection.unknown_outcome() from None
        await self._hold_collected(backlog, attempt, collected)

    async def _hold_collected(self, backlog: Backlog, attempt: Attempt, money: Collected) -> None:
        price, reference = self.tariff.price, money.reference

        def credit_it(tx: Transaction) -> None:
            collection.resolve_attempt(tx, attempt, reference)
            proofs.keep_guards(tx, self.payment)

        def hold_it(tx: Transaction) -> bool:
            credit_it(tx)
            balance = ledger.balance_of(tx, attempt.rail, attempt.payer)
            # The rail's `settle` may have credited it first, and another call spent it.
            if balance.barred or balance.available < price - self.held:
                return False
            ledger.annotate(tx, self.key, reference=reference)
            return ledger.extend(tx, self.key, price - self.held) is not None

        try:
            is_held = await backlog.store.transact(hold_it)
        except StoreUnavailable:
            what = f'{attempt.amount} from "{attempt.payer}" on {attempt.rail}, by {reference}'
            log.error("a payment of %s has arrived, and is stored once the store is back", what)
            backlog.add(credit_it, subject=f"a payment of {what}")
            raise collection.unknown_outcome() from None
        self.headers.update(money.headers)
        if not is_held:
            text = (
                "the payment went to your balance, but could not be held for this call; try again"
            )
            raise Refusal(503, text, reason="collection_not_held")
        self.hold = replace(self.hold, reference=reference)
        if self.state is State.PROMISED:
            self.state, self.held = State.HELD, price
