"""What a payment changes in the store. Each function runs inside one transaction."""

import hashlib
from fractions import Fraction
from math import lcm

import msgspec

from ce_gateway.errors import Refusal
from ce_gateway.payments import Payment, Terms
from ce_gateway.store import Transaction

#: Replay guards outlast what they guard, in case the wall clock steps back.
CLOCK_MARGIN = 600
#: Whole amounts stay `int`, whose arithmetic costs a small part of a fraction's.
Amount = Fraction | int


def proof_digest(payment: Payment) -> str:
    text = f"{payment.terms.rail}\0{payment.payer}\0{payment.proof}"
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=20).hexdigest()


def credit(tx: Transaction, payment: Payment, app: str) -> Amount:
    """Spend the proof, keep the rail's records, and return what it is worth."""
    for key, keep_until in payment.replay_keys.items():
        if tx.get(key) is not None:
            raise _replay()
        tx.put(key, b"", None if keep_until is None else keep_until + CLOCK_MARGIN)
    updated = payment.update(tx) if payment.update else None
    amount = payment.amount if updated is None else updated
    if not isinstance(amount, (int, Fraction)) or amount.numerator < 0:
        raise TypeError("a payment's amount must be an int or a Fraction, and not negative")
    for key, value in payment.records.items():
        tx.put(key, value)
    earned = f"earned/{payment.terms.rail}/{app}"
    tx.put(earned, _plus(tx.get(earned) or b"0", amount))
    return amount


def admit(tx: Transaction, payment: Payment, proof: str, app: str) -> Amount | None:
    """Take a session's first payment. None means that it was credited before, and not served."""
    terms = payment.terms
    owed = tx.get(f"unserved/{proof}")
    if owed is None:
        # Refusals that cost the payer nothing come before the rail's own rules. The time that
        # those take may depend on what the payer must not learn, such as whether a ticket won.
        _spend_manifest(tx, terms, proof)
        if payment.amount:
            _require_enough(terms, payment.amount)
        amount = credit(tx, payment, app)
        _require_enough(terms, amount)
        return amount
    paid = msgspec.json.decode(owed, type=Terms)
    if (paid.runner_id, paid.unit) != (terms.runner_id, terms.unit) or paid.price < terms.price:
        raise Refusal(403, "this payment was made for other work", reason="wrong_price")
    if paid.manifest_id != terms.manifest_id:
        _spend_manifest(tx, terms, proof)
    tx.delete(f"unserved/{proof}")
    return None


def leave_unserved(tx: Transaction, terms: Terms, proof: str) -> None:
    """Let the same paid request in once more."""
    tx.put(f"unserved/{proof}", msgspec.json.encode(terms), terms.expires_at + CLOCK_MARGIN)


def is_spent(tx: Transaction, terms: Terms) -> bool:
    return tx.get(_manifest_key(terms)) is not None


def _spend_manifest(tx: Transaction, terms: Terms, proof: str) -> None:
    key = _manifest_key(terms)
    if (spent_by := tx.get(key)) == proof.encode():
        raise _replay()
    if spent_by is not None:
        raise Refusal(402, "this manifest has already been used", reason="manifest_spent")
    tx.put(key, proof.encode(), terms.expires_at + CLOCK_MARGIN)


def _manifest_key(terms: Terms) -> str:
    # In time order, so that a group of commits touches few pages of the store.
    return f"manifest/{terms.expires_at}:{terms.manifest_id}"


def _require_enough(terms: Terms, amount: Amount) -> None:
    least = terms.price * amount.denominator if terms.unit == "fixed" else 1
    if amount.numerator < least:
        raise Refusal(402, "the payment does not cover the price", reason="underpaid")


def _replay() -> Refusal:
    return Refusal(403, "this payment has already been used", reason="replay")


def _plus(stored: bytes, amount: Amount) -> bytes:
    """Exact, but not in lowest terms: reducing a sum of tickets takes two 256-bit gcds."""
    top, _, bottom = stored.partition(b"/")
    ours, theirs = int(bottom or 1), amount.denominator
    parts = lcm(ours, theirs)
    return b"%d/%d" % (int(top) * (parts // ours) + amount.numerator * (parts // theirs), parts)


def dump(amount: Amount) -> bytes:
    return b"%d/%d" % (amount.numerator, amount.denominator)


def load(stored: bytes) -> Amount:
    numerator, _, denominator = stored.partition(b"/")
    return (
        int(numerator) if denominator in (b"", b"1") else Fraction(int(numerator), int(denominator))
    )
