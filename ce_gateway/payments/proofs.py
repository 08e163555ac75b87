"""Spends a proof, once. Each function runs inside the transaction that credits it."""

import hashlib

from ce_gateway.errors import Refusal
from ce_gateway.money import Terms, fraction
from ce_gateway.payments.types import Credit, Payment
from ce_gateway.store import Transaction

#: Replay guards outlast what they guard, in case the wall clock steps back.
CLOCK_MARGIN = 600
#: The value of a replay guard, by which a restore finds those of any rail.
GUARD = b"spent"
MAX_SHORT = 8
#: Follows each proof that fell short, in the list of those that a manifest has taken.
_SHORT = b"~"
_NOTHING = Credit(0, 0)


def digest(payment: Payment) -> str:
    """Empty for a payment that only says who the payer is."""
    if not payment.proof and not payment.amount:
        return ""
    text = f"{payment.terms.rail}\0{payment.source or payment.payer}\0{payment.proof}"
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=20).hexdigest()


def spend(tx: Transaction, payment: Payment) -> Credit:
    """Guard against a repeat, keep the rail's records, and return what it is worth."""
    for key in payment.replay_keys:
        if tx.get(key) is not None:
            # The first copy of one that is collected late may still be under way.
            raise _replay(403 if payment.collect is None else 409)
    if payment.replay_keys:
        keep_guards(tx, payment)
    updated = payment.update(tx) if payment.update else None
    for key, value in payment.records.items():
        tx.put(key, value)
    if not (worth := payment.amount if updated is None else updated):
        return _NOTHING
    amount, earmarked = map(fraction, worth if isinstance(worth, Credit) else (worth, worth))
    if amount < 0 or earmarked < 0:
        raise TypeError("a payment's amount must not be negative")
    return Credit(amount, earmarked)


def keep_guards(tx: Transaction, payment: Payment, for_good: bool = False) -> None:
    for key, until in payment.replay_keys.items():
        tx.put(key, GUARD, None if for_good or until is None else until + CLOCK_MARGIN)


def admit(tx: Transaction, payment: Payment, proof: str) -> tuple[Credit, bool]:
    """Take the first payment for new work. Also says whether it is new, and not an unserved one."""
    terms = payment.terms
    if not proof:
        return spend(tx, payment), True
    # Its value is what the proof is still worth, beside what it has put in the balance.
    unserved = tx.get(f"unserved/{proof}")
    if unserved is None:
        # This refusal comes before the rail's own rules. The time that those take may depend on
        # what the payer must not learn, such as whether a ticket won.
        _spend_manifest(tx, terms, proof)
        return spend(tx, payment), True
    tx.delete(f"unserved/{proof}")
    if not (tx.get(_manifest_key(terms)) or b"").endswith(proof.encode()):
        _spend_manifest(tx, terms, proof)
    if payment.collect is None:
        return Credit(worth := int(unserved or 0), worth), False
    # Nothing was credited, so the rail's rules apply afresh.
    for key in payment.replay_keys:
        tx.delete(key)
    return spend(tx, payment), True


def manifest_spent() -> Refusal:
    return Refusal(402, "this manifest has already been used", reason="manifest_spent")


def leave_unserved(tx: Transaction, terms: Terms, proof: str) -> None:
    """Let the same paid request in once more, to spend the balance that it has made."""
    if proof:
        tx.put(f"unserved/{proof}", b"", terms.expires_at + CLOCK_MARGIN)


def leave_open(tx: Transaction, terms: Terms, proof: str) -> None:
    """The proof fell short, so its manifest takes another, a few times."""
    spent_by = tx.get(key := _manifest_key(terms)) if proof else None
    if spent_by and len(spent_by) < MAX_SHORT * len(proof):
        tx.put(key, spent_by + _SHORT, terms.expires_at + CLOCK_MARGIN)


def is_spent(tx: Transaction, terms: Terms) -> bool:
    return not (tx.get(_manifest_key(terms)) or _SHORT).endswith(_SHORT)


def _spend_manifest(tx: Transaction, terms: Terms, proof: str) -> None:
    spent_by = tx.get(key := _manifest_key(terms)) or b""
    if proof.encode() in spent_by:
        raise _replay()
    if spent_by and not spent_by.endswith(_SHORT):
        raise manifest_spent()
    tx.put(key, spent_by + proof.encode(), terms.expires_at + CLOCK_MARGIN)


def _manifest_key(terms: Terms) -> str:
    # In time order, so that a group of commits touches few pages of the store.
    return f"manifest/{terms.expires_at}:{terms.manifest_id}"


def _replay(status: int = 403) -> Refusal:
    return Refusal(status, "this payment has already been used", reason="replay")
