"""Makes this process's sales, and looks after the holds of open ones. It knows no rail."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import TypeVar

from msgspec.structs import replace

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, RunnerView, SessionView
from ce_gateway.metrics import Metrics
from ce_gateway.money import PARTS_PER_USD, Price, Terms, decimal_text, fraction
from ce_gateway.payments import challenges, ledger, proofs, stored_sale, tokens
from ce_gateway.payments.accounts import journal
from ce_gateway.payments.accounts.journal import Entry
from ce_gateway.payments.challenges import MANIFEST, known_rate
from ce_gateway.payments.ledger import Charge, Hold
from ce_gateway.payments.manifests import MANIFEST_SECRET, Manifests
from ce_gateway.payments.meters import Usage
from ce_gateway.payments.sale import Sale, State
from ce_gateway.payments.stored_sale import Funded, StoredSale
from ce_gateway.payments.tariffs import Served, tariff_of
from ce_gateway.payments.tokens import Tokens
from ce_gateway.payments.types import Offer, Payment, Quote
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.runtime.scope import undo_with_scope
from ce_gateway.runtime.tasks import shielded
from ce_gateway.store import StoreUnavailable, Transaction, encode
from ce_gateway.store.backlog import Backlog
from ce_gateway.store.replicas import Replicas

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_LABEL = 256
#: The seconds between looks for a charge that is to be given back, but is not stored yet.
CHARGE_WAITS = (0, 0.05, 0.25, 1)


@dataclass(eq=False, repr=False)
class Sales:
    """It owns the keys behind manifests and tokens, and counts what is charged."""

    _service_url: str
    _backlog: Backlog
    _replicas: Replicas
    _hooks: Hooks
    _metrics: Metrics
    #: Raises for a payer who is blocked.
    _screen: Callable[[str], None]

    def __post_init__(self) -> None:
        self._store = self._backlog.store
        self._has_secrets = False
        self._next_number = itertools.count().__next__
        #: Further spaces that get each charge's entry.
        self.copies: list[str] = []
        #: This process's calls by the second, by manifest id.
        self.timed: dict[str, Sale] = {}
        #: Parts of a dollar by runner, until they are taken away.
        self.earned = Counter[str]()
        labels, counter = ("app", "rail"), self._metrics.counter
        revenue = counter("revenue_total", "Charges, in the rail's smallest unit.", labels)
        usd = counter("revenue_usd_total", "Charges, in USD as quoted.", labels)
        self._revenue_of = lru_cache(1024)(lambda *of: (revenue.labels(*of), usd.labels(*of)))
        text = "Paid calls and sessions that have ended."
        self._charges = lru_cache(1024)(counter("charges_total", text, (*labels, "outcome")).labels)
        self._refunds = counter("refunds_usd_total", "Charges given back, in USD.", labels)
        self._estimates = counter(
            "estimated_charges_total", "Charges for usage that was estimated.", labels
        )

    async def start(self) -> None:
        await self._store.watch(stored_sale.OF_CALLS, self._funded)
        if self._hooks.accept_payment.implementations:
            await self._read_secrets()

    def copy_charges(self, space: str) -> None:
        self.copies.append(space)
        undo_with_scope(lambda: self.copies.remove(space))

    async def quote(self, flow: Flow, runner: RunnerView) -> tuple[Quote, Usage | None] | None:
        """None if the work is free."""
        hooks, meter, price = flow.hooks, None, None
        if hooks.quote_price.implementations:
            price = await challenges.asked_price(flow, runner)
        if price is None and (meter := await hooks.meter_usage.ask(flow, runner)) is not None:
            price = Price(fraction(meter.ceiling), "fixed")
            if flow.kind == "reservation":  # No meter sees how a session is used.
                price = runner.price if runner.price.usd else price
                meter = None
        has_rail = bool(hooks.accept_payment.implementations)
        # With no rail, a runner's own price counts for nothing: Livepeer's off-chain mode.
        if not (price := price or (runner.price if has_rail else None)) or not price.usd:
            return None
        by_usage = meter is not None and not getattr(meter, "is_exact", False)
        return await self.quote_at(flow, runner, price, by_usage=by_usage), meter

    async def quote_at(
        self,
        flow: Flow,
        runner: RunnerView,
        price: Price,
        session: SessionView | None = None,
        by_usage: bool = False,
    ) -> Quote:
        if not flow.hooks.accept_payment.implementations:
            raise Refusal(503, "this has a price, but no way to pay is set up", reason="no_rail")
        if not self._has_secrets:
            await self._read_secrets()
        return Quote(
            runner, price, self._service_url, self._manifests, self._store, session, by_usage
        )

    async def verify(self, flow: Flow, quote: Quote, meter: Usage | None = None) -> Sale | None:
        """None if the request has no proof and no token, and is not on a session with a payer."""
        if self._store.fault is not None:
            raise StoreUnavailable  # Before the 402, so that nobody pays to find that out.
        usd, headers, proof = quote.price.usd, flow.request.headers, ""
        if (payment := _checked(await flow.hooks.accept_payment.ask(flow, quote))) is not None:
            rate = None
            proof = proofs.digest(payment)
            if proof or payment.gives_token:
                rate = await known_rate(flow.hooks, payment.terms.rail)
            if rate and quote.price.convert(rate) != payment.terms.price:
                usd = payment.terms.price / Fraction(rate)  # The list price has since changed.
        elif (token := headers.get(tokens.HEADER)) is not None:
            rate = 1
            payment = await self._from_balance(flow, quote, *self._tokens.read(token))
            # A manifest that a token's holder names can be used once too.
            proof = payment.terms.manifest_id if MANIFEST in headers else ""
        elif (session := flow.session) is not None and session.rail and session.payer:
            rate = None
            payment = await self._from_balance(flow, quote, session.rail, session.payer)
        else:
            return None
        terms, payer, runner = payment.terms, payment.payer, quote.runner
        flow.rail, flow.payer = terms.rail, payer
        self._screen(payer)
        tariff = tariff_of(terms, usd, meter, not proof, payment.discount)
        if payment.collect is not None and tariff.is_timed:
            raise TypeError("a rail that collects late cannot take a price by the second")
        model, key = label(flow.model), label(payment.key)
        hold = Hold(
            terms.rail, payer, 0, flow.id, runner.app, runner.id, model, key, payment.source
        )
        if tariff.grows and payment.key:
            hold = replace(hold, holder=terms.holder)
        if payment.budgeted:
            hold = replace(hold, budgeted=True)
        outlives = tariff.is_timed and flow.kind == "reservation"
        space = ledger.OF_SESSIONS if outlives else ledger.OF_CALLS
        hold_key = f"{space}/{self._replicas.id}.{self._next_number()}"
        sale = Sale(quote, payment, tariff, hold_key, hold, proof, not proof and tariff.grows)
        if rate and payment.gives_token:
            sale.token = self._tokens.issue(terms.rail, payer)
        return sale

    async def refuse_short(self, flow: Flow, sale: Sale) -> Refusal:
        """The 402 for a sale that its payer's balance did not cover."""
        tariff = sale.tariff
        needs, has = (
            decimal_text(Fraction(amount * tariff.usd, tariff.price), 18)
            for amount in (tariff.step, sale.balance)
        )
        lack = f"this needs {needs} USD, and the balance is {has} USD"
        short = lack, sale.headers
        return await challenges.challenge(flow, sale.quote, short, sale.payment.discount)

    def began(self, sale: Sale) -> None:
        """Its series start at zero, so that a rate over them sees the first charge."""
        self._revenue_of(sale.hold.app, sale.hold.rail)

    def charged(self, entry: Entry) -> None:
        """Count an entry that has been stored, and tell plugins of it."""
        revenue, usd = self._revenue_of(entry.app, entry.rail)
        revenue.value += entry.amount
        usd.value += entry.usd / PARTS_PER_USD
        self.earned[entry.runner] += entry.usd
        self._charges(entry.app, entry.rail, entry.outcome).value += 1
        if entry.estimated:
            self._estimates.labels(entry.app, entry.rail).value += 1
        self._hooks.charged.notify(entry)

    async def refund(self, request_id: str, share: int = 0, shares: int = 1) -> bool:
        """False if the call has no charge, or this share of it was given back before."""
        for pause in CHARGE_WAITS:
            await asyncio.sleep(pause)
            if (charged := await journal.charge_of(self._store, request_id)) is not None:
                break
        else:
            return False
        entry = await self._store.transact(
            lambda tx: ledger.refund(tx, charged, share, shares, self.copies)
        )
        if entry is not None:
            log.info("a charge is given back: %s", entry)
            self._refunds.labels(entry.app, entry.rail).value += entry.usd / PARTS_PER_USD
        return entry is not None

    async def identify(self, flow: Flow) -> dict[str, str]:
        """Set a free call's payer, if it shows one. Returns the headers for its answer."""
        headers = {}
        if flow.payer is None and (token := flow.request.headers.get(tokens.HEADER)) is not None:
            await self._read_secrets()
            flow.rail, flow.payer = self._tokens.read(token)
            headers[tokens.HEADER] = self._tokens.issue(flow.rail, flow.payer)
        elif flow.payer is None and (found := await flow.hooks.identify_payer.ask(flow)):
            flow.rail, flow.payer = found
        if flow.payer is not None:
            self._screen(flow.payer)
        return headers

    async def sell(
        self, flow: Flow, name: str, usd: Fraction, deliver: Callable[[Transaction, str, str], T]
    ) -> tuple[T, dict[str, str]]:
        """A plugin's own sale. The offer lists no price, so a manifest holds for this one alone."""
        flow.runner = offer = Offer(name, name)
        quote = await self.quote_at(flow, offer, Price(usd, "fixed"))
        if (sale := await self.verify(flow, quote)) is None:
            raise await challenges.challenge(flow, quote)

        async def exchange() -> list[T]:
            sale.opened(await self._store.transact(sale.open))
            if sale.state is State.SHORT:
                return []
            await sale.collect(self._backlog)
            entry = sale.close(sale.charge(Served.ALL, 0), "served", "transfer")

            def complete(tx: Transaction) -> list[T]:
                if not sale.store(tx, entry, (), is_unserved=False):
                    raise StoreUnavailable
                return [deliver(tx, sale.hold.rail, sale.hold.payer)]

            return await self._store.transact(complete)

        async def exchange_or_release() -> list[T]:
            try:
                return await exchange()
            except Exception:
                self._backlog.add(lambda tx: ledger.release(tx, sale.key))
                raise

        if not (delivered := await shielded(exchange_or_release())):
            raise await self.refuse_short(flow, sale)
        return delivered[0], sale.headers

    async def verify_top_up(self, flow: Flow, session: SessionView) -> tuple[Payment, str]:
        """Also returns the payer's next token. A balance token gives a payment of nothing."""
        if (terms := session.terms) is None:
            raise Refusal(409, "this session is free", reason="not_metered")
        if terms.unit == "fixed":
            raise Refusal(409, "a fixed price is paid only once", reason="not_metered")
        quote = await self.quote_at(flow, session.runner, session.runner.price, session)
        payment = _checked(await flow.hooks.accept_payment.ask(flow, quote))
        if payment is None and (token := flow.request.headers.get(tokens.HEADER)) is not None:
            rail, payer = self._tokens.read(token)
            payment = Payment(terms, payer if rail == terms.rail else "", 0, "")
        if payment is None or payment.collect is not None:
            raise Refusal(402, "the request carries no payment", reason="payment_missing")
        self._screen(payment.payer)
        has_token = payment.gives_token and await known_rate(flow.hooks, terms.rail)
        return payment, self._tokens.issue(terms.rail, payment.payer) if has_token else ""

    async def timed_sale(self, manifest_id: str) -> StoredSale | None:
        """That of a call by the second, on any replica."""
        stored = await self._store.get(f"{stored_sale.OF_CALLS}/{manifest_id[:128]}")
        return None if stored is None else stored_sale.decode(stored)

    async def top_up(self, manifest_id: str, payment: Payment, now: int) -> Funded:
        """Of a call by the second. Its own process hears of it through the store."""
        key = f"{stored_sale.OF_CALLS}/{manifest_id}"

        def fund(tx: Transaction) -> Funded:
            if (stored := tx.get(key)) is None:
                raise Refusal(404, "the call has ended", reason="session_ended")
            funded = (sale := stored_sale.decode(stored)).fund(tx, now, payment)
            tx.put(key, encode(sale))
            return funded

        return await self._store.transact(fund)

    async def balance(self, flow: Flow) -> dict[str, object]:
        await self._read_secrets()
        if (token := flow.request.headers.get(tokens.HEADER)) is not None:
            rail, payer = self._tokens.read(token)
        elif found := await flow.hooks.identify_payer.ask(flow):
            rail, payer = found
        else:
            raise Refusal(401, f"send a key or a {tokens.HEADER}", reason="unknown_payer")
        units = (
            await self._store.transact(lambda tx: ledger.balance_of(tx, rail, payer))
        ).available
        rate = await known_rate(flow.hooks, rail)
        usd = decimal_text(units / Fraction(rate), 18) if rate else None
        return {"balance_usd": usd, "balance": str(units), "rail": rail}

    async def unspent_terms(
        self, rail: str, manifest_id: str, holder: str, runners: Iterable[str]
    ) -> Terms | None:
        """The terms of a manifest that can still open a session on one of `runners`."""
        await self._read_secrets()
        terms = self._manifests.read(rail, manifest_id, holder, runners)
        if terms is None or time.time() > terms.expires_at:
            return None
        spent = await self._store.transact(lambda tx: proofs.is_spent(tx, terms))
        return None if spent else terms

    async def note_progress(self, accrued: Mapping[str, Charge]) -> None:
        """Store what calls have served, by their holds' keys. It is their charge if we die."""

        def note(tx: Transaction) -> None:
            for key, charge in accrued.items():
                ledger.annotate(tx, key, accrued=charge)

        await self._store.transact(note)

    async def close_orphans(self, with_sessions: Callable[[], Container[str]]) -> None:
        """Charge the calls of dead processes. Those with a stored session are closed with that."""
        names = await self._store.scan(ledger.OF_CALLS)
        if not (others := [each for each in names if not each.startswith(self._replicas.id)]):
            return
        timed = await self._store.scan(stored_sale.OF_CALLS)
        skipped = with_sessions()
        keys = {f"{ledger.OF_CALLS}/{name}" for name in others if not self._replicas.owns(name)}

        def close(tx: Transaction) -> list[Entry]:
            for name, stored in timed.items():
                if stored_sale.decode(stored).hold in keys:
                    tx.delete(f"{stored_sale.OF_CALLS}/{name}")
            holds = ((key, tx.load(key, ledger.decode_hold)) for key in keys if key not in skipped)
            entries = {key: hold.entry(hold.accrued, "gateway_lost") for key, hold in holds if hold}
            return [
                each for key, each in entries.items() if ledger.charge(tx, key, each, self.copies)
            ]

        for entry in await self._store.transact(close):
            log.info("a call has ended: gateway_lost, with %s", entry)
            self.charged(entry)

    async def _read_secrets(self) -> None:
        """Only once there is a rail, so that a free gateway stores nothing."""
        if not self._has_secrets:
            self._manifests = Manifests(await self._store.secret(MANIFEST_SECRET))
            self._tokens = Tokens(await self._store.secret("balance_tokens"))
            self._has_secrets = True

    async def _from_balance(self, flow: Flow, quote: Quote, rail: str, payer: str) -> Payment:
        if not (rate := await flow.hooks.rail_rate.ask(rail)):
            text = f'the balance token is for the rail "{rail}", which is not on'
            raise Refusal(403, text, reason="bad_balance_token")
        if (manifest_id := flow.request.headers.get(MANIFEST)) is None:
            terms = quote.direct(rail, quote.price.convert(rate))
        else:
            for_payer = self._manifests.read(rail, manifest_id, payer, [quote.runner.id])
            terms = quote.terms(rail, manifest_id, payer if for_payer else "")
        return Payment(terms, payer, 0, "")

    def _funded(self, manifest_id: str, value: bytes | None) -> None:
        if value is not None and (sale := self.timed.get(manifest_id)) is not None:  # noqa: SIM102
            if (stored := stored_sale.decode(value)).hold == sale.key:
                sale.funded(stored.held)


@lru_cache(1024)
def label(text: str | None) -> str:
    """A plugin's text as a field of an entry, and of the names of its totals."""
    if not text:
        return ""
    if type(text) is str and text.isprintable() and len(text) <= MAX_LABEL:
        return text
    return "".join(each if each.isprintable() else "?" for each in str(text)[:MAX_LABEL])


def _checked(payment: object) -> Payment | None:
    if payment is None:
        return None
    if not isinstance(payment, Payment) or type(payment.terms.price) is not int:
        raise TypeError("accept_payment must return None, or a Payment with a whole price")
    (payment.payer + payment.source).encode()  # What cannot be stored must fail here, and alone.
    return payment
