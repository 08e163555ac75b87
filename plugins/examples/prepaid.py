"""A whole payment rail: callers spend prepaid cents, named by the header X-Prepaid-Key.

`[prepaid] balances_file` has a line for each key: the key, then all the cents ever paid in for it.
A metered session is topped up by posting the same header to its `.../payment`.
"""

import hashlib
import uuid

from pydantic import SecretStr

from ce_gateway import ConfigError, Flow, Price, Refusal, hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway.payments import Payment, Quote
from ce_gateway.settings import Section
from ce_gateway.store import Transaction

RAIL = "prepaid"
HEADER = "X-Prepaid-Key"
SECONDS_PER_PAYMENT = 10
#: Balances are kept in millionths of a cent, because a second costs far less than a cent.
PER_CENT = 10**6
PER_USD = 100 * PER_CENT


class Settings(Section):
    balances: SecretStr


def account(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()[:32]


class Prepaid:
    def __init__(self, paid_in: dict[str, int]) -> None:
        self._paid_in = paid_in

    @hookimpl
    def advertise_price(self, price: Price) -> dict[str, object]:
        return {RAIL: {"price": price.convert(PER_USD), "unit": price.unit}}

    @hookimpl
    def payment_challenge(self, quote: Quote) -> dict[str, object]:
        return {RAIL: {"header": HEADER, "price": quote.price.convert(PER_USD)}}

    @hookimpl
    def accept_payment(self, flow: Flow, quote: Quote) -> Payment | None:
        if HEADER not in flow.request.headers:
            return None
        payer = account(flow.request.headers[HEADER])
        if payer not in self._paid_in:
            raise Refusal(403, "unknown prepaid key", reason="unknown_key")
        if quote.session is None:
            terms = quote.issue(RAIL, quote.price.convert(PER_USD))
        else:
            terms = quote.terms(RAIL, quote.session.id)
        amount = terms.price * (1 if terms.unit == "fixed" else SECONDS_PER_PAYMENT)

        def spend(tx: Transaction) -> None:
            spent = int(tx.get(f"{RAIL}/{payer}") or 0) + amount
            if spent > self._paid_in[payer]:
                raise Refusal(402, "the prepaid balance is too low", reason="underpaid")
            tx.put(f"{RAIL}/{payer}", b"%d" % spent)

        # A retry that repeats its Idempotency-Key is not charged for a call that never ran.
        proof = flow.request.headers.get("Idempotency-Key") or uuid.uuid4().hex
        return Payment(terms, payer, amount, proof, update=spend)


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {RAIL: Settings}


@hookimpl
def startup(gateway: Gateway) -> None:
    settings = gateway.config.section(Settings)
    if settings is None or gateway.orchestrator is None:
        raise ConfigError("prepaid: add [prepaid] with balances_file, and [orchestrator] or --app")
    rows = [line.split() for line in settings.balances.get_secret_value().splitlines()]
    if any(len(row) != 2 or not row[1].isdecimal() for row in rows if row):
        raise ConfigError("prepaid.balances_file: each line is a key, then whole cents")
    gateway.orchestrator.withhold(HEADER)
    gateway.register(Prepaid({account(row[0]): int(row[1]) * PER_CENT for row in rows if row}))
