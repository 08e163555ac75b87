"""A seller's side of the money, and a price list with every kind of price."""

import asyncio
from fractions import Fraction

from ce_gateway import Price, Refusal, hookimpl
from ce_gateway.payments import Cost
from ce_gateway_tickets.chain.network import network_of
from tests.support.books import all_balances, exactly_paid_in, settled_books
from tests.support.credits import payouts
from tests.support.waiting import eventually

RECIPIENT = bytes(range(1, 21))
FEE_USD = Fraction(1, 1000)


class Meter:
    ceiling = 4 * FEE_USD

    def read(self, response):
        return None

    def cost(self):
        return Cost(FEE_USD, {"words": 1})


class Prices:
    """By `?price=`: `dear` is three fees, `timed` one a second, and `usage` holds four for one."""

    @hookimpl
    def quote_price(self, flow):
        prices = {"dear": Price(3 * FEE_USD, "fixed"), "timed": Price(FEE_USD, "seconds")}
        return prices.get(flow.request.query.get("price"))

    @hookimpl
    def meter_usage(self, flow):
        return Meter() if flow.request.query.get("price") == "usage" else None


class FullQueue:
    """Turns paid requests away as a seller's queue does, before their proofs are spent."""

    reason, seconds = "queue_full", 0

    def __init__(self, *proof_headers):
        self._proof_headers = proof_headers

    @hookimpl(tryfirst=True)
    async def accept_payment(self, flow, quote):
        is_paid = flow.payer or any(name in flow.request.headers for name in self._proof_headers)
        if self.reason and is_paid and flow.kind == "call":
            await asyncio.sleep(self.seconds)
            raise Refusal(429, "no room", reason=self.reason, headers={"Retry-After": "2"})


def without_luck(rail):
    """Tickets that all but surely win, and channels that are closed soon after their use."""
    if rail.name == "tickets":
        worth = str(rail.fee + 1)
        rail.sections["tickets"] = {
            "face_value": worth,
            "ticket_ev": worth,
            "recipient": f"0x{RECIPIENT.hex()}",
            "params_lifetime_blocks": 1000,
        }
    else:
        rail.sections["credits"] |= {"idle_timeout": "8s"}


async def earned(seller):
    return sum(balance.charged for balance in (await settled_books(seller)).values())


async def paid_in(seller):
    return sum(map(exactly_paid_in, (await all_balances(seller.gateway.store)).values()))


async def paid_out(node, amount):
    async def has_arrived():
        return sum(await payouts(node)) >= amount

    await eventually(has_arrived, within=40)
    assert sum(await payouts(node)) == amount


async def settles(rail, seller, amount):
    """Wait until this much has arrived on the ledger or the chain, and no more."""
    if rail.name == "credits":
        return await paid_out(rail.host, amount)
    chain = (await network_of(seller.gateway)).chain
    chain.advance(1010)
    winnings = round(amount / rail.fee) * (rail.fee + 1)

    async def redeemed():
        return await chain.earned_fees(RECIPIENT) >= winnings

    await eventually(redeemed, within=60)
    assert await chain.earned_fees(RECIPIENT) == winnings
