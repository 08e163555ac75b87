"""The smallest whole payment rail, to start your own from. For real API keys, use `[customers]`.

Callers spend prepaid cents, named by the header X-Prepaid-Key.
`[prepaid] balances_file` has a line for each key: the key, then all the cents ever paid in for it.
A metered session is topped up by posting the same header to its `.../payment`.
"""

import hashlib
import uuid

from pydantic import SecretStr

from ce_gateway import ConfigError, Flow, Price, Refusal, hookimpl
from ce_gateway.gateway import Config, Gateway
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


def read_balances(config: Config) -> dict[str, int]:
    if (settings := config.section(Settings)) is None:
        raise ConfigError("prepaid: add a [prepaid] section with balances_file")
    paid_in = {}
    for number, line in enumerate(settings.balances.get_secret_value().splitlines(), 1):
        if (words := line.split()) and not words[0].startswith("#"):
            if len(words) != 2 or not words[1].isdecimal() or account(words[0]) in paid_in:
                raise ConfigError(
                    f"prepaid.balances_file: line {number} needs a new key and whole cents"
                )
            paid_in[account(words[0])] = int(words[1]) * PER_CENT
    return paid_in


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
def check_settings(config: Config) -> None:
    read_balances(config)


@hookimpl
def startup(gateway: Gateway) -> None:
    if gateway.orchestrator is None:
        raise ConfigError("prepaid: there is nothing to charge for; add [orchestrator] or --app")
    gateway.orchestrator.withhold(HEADER)
    gateway.register(Prepaid(read_balances(gateway.config)))
