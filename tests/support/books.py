"""A rail whose proofs a test writes by hand, and an audit of any gateway's accounts."""

import itertools
from collections import Counter, defaultdict
from fractions import Fraction

from ce_gateway import hookimpl
from ce_gateway.payments import Payment, ledger
from ce_gateway.payments.accounts import journal, reports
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


async def all_balances(store):
    stored = await store.scan(ledger.BALANCES)
    return {
        tuple(name.split("\t", 2)[1:]): ledger.decode_balance(each) for name, each in stored.items()
    }


def exactly_paid_in(balance):
    """With the part of a unit that a ticket's worth may leave."""
    return balance.paid_in + Fraction(balance.remainder)


async def audit(store):
    """Rebuild every balance from its entries and holds, and check the totals. Nothing may move."""
    balances, held, counts = await all_balances(store), Counter(), Counter()
    for space in (ledger.OF_CALLS, ledger.OF_SESSIONS):
        for hold in map(ledger.decode_hold, (await store.scan(space)).values()):
            held[hold.rail, hold.payer] += hold.amount
            counts[hold.rail, hold.payer] += 1
    by_kind, earned = defaultdict(Counter), Counter()
    for entry in map(journal.decode, (await store.scan(journal.ENTRIES)).values()):
        by_kind[entry.rail, entry.payer][entry.kind] += entry.amount
        earned[entry.rail] += entry.amount * {"charge": 1, "refund": -1}.get(entry.kind, 0)
    assert held.keys() | by_kind.keys() <= balances.keys()
    owed = Counter()
    for who, balance in balances.items():
        sums = by_kind[who]
        assert (balance.held, balance.holds) == (held[who], counts[who])
        assert balance.paid_in == sums["credit"] + sums["payment"] + sums["opening"]
        assert balance.charged == sums["charge"] + sums["transfer"] - sums["refund"]
        assert balance.taken_back == sums["debit"]
        assert balance.available == balance.paid_in - sums["debit"] - balance.charged - held[who]
        assert balance.available >= -balance.taken_back - balance.credit_limit
        owed[who[0]] += balance.available + balance.held
    summary = await reports.summary(store, reports.Selection(), ())
    assert Counter({row["rail"]: int(row["owed"]) for row in summary}) == owed
    for by in (("day",), ("payer",), ("day", "payer"), ("model", "runner"), ("key",)):
        totals = Counter()
        for row in await reports.totals(store, (*by, "rail"), reports.Selection()):
            totals[row["rail"]] += int(row["amount"])
        assert totals == earned
    return balances


async def settled_books(seller):
    """The audited balances by rail and payer, once no call holds anything."""
    store = getattr(seller, "gateway", seller).store

    async def no_call_is_open():
        return not await store.scan(ledger.OF_CALLS)

    await eventually(no_call_is_open, within=30)
    return await audit(store)
