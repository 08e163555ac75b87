"""Money that is set aside for one call or session, until its charge is known.

Each function runs inside a transaction. A hold is closed once, whoever tries.
"""

from collections.abc import Iterable

import msgspec

from ce_gateway.money import Terms, Units, dump_units, load_units
from ce_gateway.payments import earnings
from ce_gateway.payments.balances import Balance, balance_of
from ce_gateway.payments.earnings import Entry, Kind
from ce_gateway.payments.tariffs import NO_CHARGE, Charge, Tariff, tariff_of
from ce_gateway.store import Transaction

#: Keyed by the process that must close them, so that a dead one's can be found.
OF_CALLS = "hold"
#: Closed with their sessions, by any process.
OF_SESSIONS = "session_hold"


class Hold(msgspec.Struct, omit_defaults=True):
    terms: Terms
    payer: str
    app: str
    request_id: str
    #: The price of one unit, as it was quoted.
    usd: str
    amount: str = "0"
    #: What it is charged if its process dies.
    accrued: Charge = NO_CHARGE
    #: What a rail that collects late calls the payment.
    reference: str = ""

    @property
    def held(self) -> Units:
        return load_units(self.amount)

    @property
    def tariff(self) -> Tariff:
        return tariff_of(self.terms, load_units(self.usd))


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Hold).decode


def load(tx: Transaction, key: str) -> Hold | None:
    stored = tx.get(key)
    return _decode(stored) if stored else None


def save(tx: Transaction, key: str, hold: Hold) -> None:
    tx.put(key, _encode(hold))


def grow(tx: Transaction, key: str, hold: Hold, balance: Balance, amount: Units) -> None:
    """Move `amount` of the balance into the hold, and store both."""
    balance.held += amount
    balance.save(tx)
    save(tx, key, msgspec.structs.replace(hold, amount=dump_units(hold.held + amount)))


def close(
    tx: Transaction,
    key: str,
    hold: Hold,
    charge: Charge,
    outcome: str,
    copies: Iterable[str] = (),
    kind: Kind = "charge",
) -> Entry:
    """Charge it, and give the rest back. `hold` is as `load` gave it, in this transaction."""
    terms, held = hold.terms, hold.held
    if not 0 <= charge.amount <= held:
        raise ValueError("a charge must be within its hold")
    balance = balance_of(tx, terms.rail, hold.payer)
    balance.held -= held
    balance.holds -= 1
    balance.charged += charge.amount
    balance.save(tx)
    tx.delete(key)
    entry = Entry(
        kind,
        earnings.now_ms(),
        terms.rail,
        hold.payer,
        charge.amount,
        charge.usd,
        hold.request_id,
        hold.app,
        terms.runner_id,
        outcome,
        charge.usage,
        charge.estimated,
        hold.reference,
    )
    earnings.write(tx, entry, copies)
    return entry


def adopt(tx: Transaction, key: str, terms: Terms, payer: str, app: str, credited: Units) -> None:
    """Make the hold of a session that was stored in format 1, which kept no price in USD."""
    earnings.uncarry(tx, terms.rail, app, credited)
    balance = balance_of(tx, terms.rail, payer)
    balance.paid_in += credited
    balance.holds += 1
    grow(tx, key, Hold(terms, payer, app, "", "0"), balance, credited)
