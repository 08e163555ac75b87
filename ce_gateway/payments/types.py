"""What payment plugins are given, and what they return."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from fractions import Fraction
from typing import NamedTuple

import msgspec

from ce_gateway.errors import Refusal
from ce_gateway.flow import RunnerView, SessionView
from ce_gateway.money import Exact, Price, Terms, Units
from ce_gateway.payments import ledger
from ce_gateway.payments.manifests import LIFETIME, Manifests
from ce_gateway.runtime.ids import random_id
from ce_gateway.store import Store, Transaction

log = logging.getLogger(__name__)


class Offer(msgspec.Struct):
    """What is for sale, where that is no known runner. Rails read it as a `RunnerView`."""

    id: str
    app: str
    mode: str = "single-shot"
    price: Price = Price(Fraction(0), "fixed")
    metadata: str = ""


class Quote(msgspec.Struct, frozen=True):
    """The price of one request. `session` is set when it tops up an open session.

    With `by_usage`, the price is the most that the call can cost, and the rest comes back.
    """

    runner: RunnerView
    price: Price
    service_url: str
    _manifests: Manifests
    _store: Store
    session: SessionView | None = None
    by_usage: bool = False
    #: The whole price on each rail whose challenge asks for less, since its payer has a balance.
    full_prices: dict[str, str] = {}

    def issue(self, rail: str, price: int, holder: str = "") -> Terms:
        """Make a manifest. Nothing is stored: its id carries the terms, under a MAC."""
        return self._manifests.issue(rail, self.runner, self.price, price, holder)

    def direct(self, rail: str, price: int, holder: str = "") -> Terms:
        """Terms that no client will name, as when a key pays. They need no manifest."""
        name = f"session_{random_id(26)}"
        expiry = int(time.time()) + LIFETIME
        return Terms(rail, name, self.runner.id, holder, price, self.price.unit, expiry)

    def terms(self, rail: str, manifest_id: str, holder: str = "") -> Terms:
        """The terms of a manifest that a client names. Refuses one issued for anything else."""
        if self.session is None:
            return self._manifests.verify(rail, manifest_id, self.runner, self.price, holder)
        terms = self.session.terms
        if terms is None or (rail, manifest_id) != (terms.rail, terms.manifest_id):
            raise Refusal(403, "the payment is for another session", reason="wrong_manifest")
        if holder not in (terms.holder, self.session.payer):
            raise Refusal(403, "the session belongs to another payer", reason="wrong_payer")
        return terms

    async def missing(self, terms: Terms, payer: str) -> int:
        """What to ask of this payer: a fixed price less its balance, and at least one unit."""
        if (asked := await missing(self._store, terms, payer)) < terms.price:
            self.full_prices[terms.rail] = str(terms.price)
        return asked

    def payment_url(self, terms: Terms) -> str:
        return payment_url(self.service_url, terms)


async def missing(store: Store, terms: Terms, payer: str) -> int:
    """At least one unit, since spending a balance takes a proof."""
    if terms.unit != "fixed":
        return terms.price
    balance = await store.transact(lambda tx: ledger.balance_of(tx, terms.rail, payer))
    return max(terms.price - balance.available, 1)


def payment_url(service_url: str, terms: Terms) -> str:
    return f"{service_url}/apps/{terms.runner_id}/session/{terms.manifest_id}/payment"


class Challenge(NamedTuple):
    """A rail's part of the 402, if that has headers too."""

    fields: Mapping[str, object]
    headers: Mapping[str, str]


class Credit(NamedTuple):
    """What a proof adds to the balance, and how much of that its own session is to take."""

    amount: Units
    earmarked: Units


class Collected(NamedTuple):
    """The money has arrived. `reference` goes into the accounts, and `headers` to the client."""

    reference: str
    headers: Mapping[str, str] = {}


class NotCollected(Refusal):
    """It is certain that no money has moved. Any other failure leaves the outcome unknown."""


class Payment(msgspec.Struct, frozen=True):
    """A verified proof. The core commits all of it with the credit, or none of it.

    `amount` goes to the payer's balance, and the price is held from there. `proof` names these
    exact credentials, so that a request which never reached the app can be sent again. With no
    amount and no proof, it only says who the payer is, as an API key does.

    Each of `replay_keys` (store key: Unix time to keep it) must be new. `records` are written as
    they are. `update` is for rules that read the store: it runs inside the commit, may raise
    `Refusal`, and may return the amount to credit in place of `amount`. `reply` is the body of the
    answer to a top-up. `on_credit` is called once, after the commit, for metrics.

    With `collect`, the amount is only promised. It is awaited once the app has answered well.
    `note` is stored meanwhile, for `settle` to find if the outcome stays unknown.
    """

    terms: Terms
    payer: str
    amount: Exact
    proof: str
    replay_keys: Mapping[str, int | None] = {}
    records: Mapping[str, bytes] = {}
    update: Callable[[Transaction], Exact | Credit | None] | None = None
    reply: Mapping[str, object] = {}
    on_credit: Callable[[], None] | None = None
    collect: Callable[[], Awaitable[Collected]] | None = None
    note: str = ""
    #: What the money comes through, such as a channel. It is the `reference` of the entry.
    source: str = ""
    #: Whether the answer may carry a balance token. One would outlast a key that is revoked.
    gives_token: bool = True
    #: Names the API key that paid, in the entry.
    key: str = ""
    #: The Unix time after which the proof is worth nothing, if that is before its terms expire.
    expires_at: float | None = None
    #: Whether that key has a budget in the ledger.
    budgeted: bool = False
    #: The share of the quoted price that this payer is let off. `terms` has what is left.
    discount: Units = 0

    def credited(self) -> None:
        """The money has moved, so a bug in a rail's metrics must not change what follows."""
        try:
            if self.on_credit is not None:
                self.on_credit()
        except Exception:
            log.exception('on_credit failed on the rail "%s"', self.terms.rail)


class Repriced(Refusal):
    """Raised by a payment's `update` if its payer's discount has changed since it was made."""

    def __init__(self, payment: Payment) -> None:
        """The call goes on with this `payment`, which must have the same manifest id."""
        super().__init__(503, "the price has just changed; try again", reason="repriced")
        self.payment = payment


class PriceLine(NamedTuple):
    """One line of `GET /prices`. `rates` has USD for each thing counted, as `{"image": "0.01"}`."""

    name: str
    rates: Mapping[str, Exact]
    model: str = ""
    #: How to call it. `path` is the app's own.
    method: str = ""
    path: str = ""
    note: str = ""
    #: Whether the app's own price never applies.
    covers_app: bool = False


class Unsettled(NamedTuple):
    """Value that a payer has handed over, and that has not become money yet."""

    rail: str
    payer: str
    amount: int
