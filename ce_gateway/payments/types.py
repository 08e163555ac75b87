"""What a payment rail is given, and what it returns."""

from collections.abc import Callable, Mapping
from fractions import Fraction

import msgspec

from ce_gateway.errors import Refusal
from ce_gateway.flow import RunnerView, SessionView
from ce_gateway.money import Price, Terms
from ce_gateway.payments.manifests import Manifests
from ce_gateway.store import Transaction


class Quote(msgspec.Struct, frozen=True):
    """The price of one request. `session` is set when it tops up an open session."""

    runner: RunnerView
    price: Price
    service_url: str
    _manifests: Manifests
    session: SessionView | None = None

    def issue(self, rail: str, price: int, holder: str = "") -> Terms:
        """Make a manifest. Nothing is stored: its id carries the terms, under a MAC."""
        return self._manifests.issue(rail, self.runner, self.price, price, holder)

    def terms(self, rail: str, manifest_id: str, holder: str = "") -> Terms:
        """The terms of a manifest that a client names. Refuses one issued for anything else."""
        if self.session is None:
            return self._manifests.verify(rail, manifest_id, self.runner, self.price, holder)
        terms = self.session.terms
        if terms is None or (rail, manifest_id) != (terms.rail, terms.manifest_id):
            raise Refusal(403, "the payment is for another session", reason="wrong_manifest")
        if holder != terms.holder:
            raise Refusal(403, "the session belongs to another payer", reason="wrong_payer")
        return terms

    def payment_url(self, terms: Terms) -> str:
        return payment_url(self.service_url, terms)


def payment_url(service_url: str, terms: Terms) -> str:
    return f"{service_url}/apps/{terms.runner_id}/session/{terms.manifest_id}/payment"


class Payment(msgspec.Struct, frozen=True):
    """A verified proof. The core commits all of it with the credit, or none of it.

    `proof` names these exact credentials, so that a request which never reached the app can be
    sent again. Each of `replay_keys` (store key: Unix time to keep it) must be new. `records` are
    written as they are. `update` is for rules that read the store: it runs inside the commit, may
    raise `Refusal`, and may return the amount to credit in place of `amount`. `reply` is the
    body of the answer to a top-up. `on_credit` is called once, after the commit, for metrics.
    """

    terms: Terms
    payer: str
    amount: Fraction | int
    proof: str
    replay_keys: Mapping[str, int | None] = {}
    records: Mapping[str, bytes] = {}
    update: Callable[[Transaction], Fraction | int | None] | None = None
    reply: Mapping[str, object] = {}
    on_credit: Callable[[], None] | None = None
