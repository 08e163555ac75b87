"""A rail whose proofs a test writes by hand, and an audit of any gateway's accounts."""

import itertools
from collections import Counter
from fractions import Fraction

import msgspec

from ce_gateway import hookimpl
from ce_gateway.payments import Payment, earnings, holds, reports
from ce_gateway.payments.balances import all_balances
from tests.support.waiting import eventually

_serials = itertools.count(10**6)


class Rail:
    """100 units to the dollar. A proof is `Pay: manifest serial amount`; `-` is a new manifest."""

    def __init__(self):
        self.ended = []

    @hookimpl
    def rail_rate(self, rail):
        return 100 if rail == "test" else None

    @hookimpl
    def advertise_price(self, price):
        return {"cents": price.convert(100)}

    @hookimpl
    async def payment_challenge(self, flow, quote):
        terms = quote.issue("test", quote.price.convert(100))
        asked = await quote.missing(terms, flow.request.headers.get("Payer", "alice"))
        return {"manifest": terms.manifest_id, "asked": asked}

    @hookimpl
    def accept_payment(self, flow, quote):
        if (proof := flow.request.headers.get("Pay")) is None:
            return None
        manifest, serial, amount = proof.split()
        if manifest == "-":
            terms = quote.issue("test", quote.price.convert(100))
        else:
            terms = quote.terms("test", manifest)
        payer = flow.request.headers.get("Payer", "alice")
        return Payment(terms, payer, Fraction(amount), proof, {f"serial/{serial}": None})

    @hookimpl
    def session_ended(self, reason, charged):
        self.ended.append((reason, charged))


def paying(amount, payer="alice", manifest="-"):
    return {"Pay": f"{manifest} {next(_serials)} {amount}", "Payer": payer}


def token_of(response):
    return {"Gateway-Balance-Token": response.headers["Gateway-Balance-Token"]}


async def charges(store, kind="charge"):
    """Oldest first."""
    found, more = await reports.entries(store, reports.Selection(), kind, limit=10**6)
    assert more is None
    return found[::-1]


async def audit(store):
    """Check the balances against the holds, the entries and the totals. Nothing may be moving."""
    balances, held, counts, spent = await all_balances(store), Counter(), Counter(), Counter()
    for space in (holds.OF_CALLS, holds.OF_SESSIONS):
        for stored in (await store.scan(space)).values():
            hold = msgspec.json.decode(stored, type=holds.Hold)
            held[hold.terms.rail, hold.payer] += hold.held
            counts[hold.terms.rail, hold.payer] += 1
    earned = Counter()
    for stored in (await store.scan(earnings.ENTRIES)).values():
        entry = msgspec.json.decode(stored, type=earnings.Entry)
        spent[entry.rail, entry.payer] += entry.amount * (entry.kind in ("charge", "transfer"))
        earned[entry.rail] += entry.amount * (entry.kind == "charge")
    assert held.keys() | spent.keys() <= balances.keys()
    for who, balance in balances.items():
        assert (balance.held, balance.holds, balance.charged) == (
            held[who],
            counts[who],
            spent[who],
        )
        assert balance.paid_in == spent[who] + held[who] + balance.available
        assert balance.available >= 0
    for by in (("day",), ("payer",), ("day", "payer")):
        totals = Counter()
        for row in await reports.totals(store, (*by, "rail"), reports.Selection()):
            totals[row["rail"]] += int(row["amount"])
        assert totals == earned
    return balances


async def settled_books(seller):
    """The audited balances by rail and payer, once no call holds anything."""
    store = getattr(seller, "gateway", seller).store

    async def no_call_is_open():
        return not await store.scan(holds.OF_CALLS)

    await eventually(no_call_is_open, within=30)
    return await audit(store)
