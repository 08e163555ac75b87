"""Customers in any order, with their count. A running gateway has them all in memory."""

from aiohttp import web

from ce_gateway.payments import all_balances
from ce_gateway.routing import Listing, require_known
from ce_gateway.store import Store
from ce_gateway_customers.keyring import Json
from ce_gateway_customers.keys import Keys
from ce_gateway_customers.operating.management import shown
from ce_gateway_customers.records import RAIL, Customer

_IN_BALANCE = {"balance_usd": "available", "held_usd": "held", "spent_usd": "charged"}


async def ordered_page(request: web.BaseRequest, store: Store, keys: Keys) -> Json:
    require_known(request, "q", "order", "limit", "next")
    await store.sync()
    customers = list(keys.customers.values())

    async def complete(rows: list[Json]) -> None:
        wanted = [keys.customers[row["id"]] for row in rows]
        found = await store.transact(lambda tx: [shown(tx, each) for each in wanted])
        for row, whole in zip(rows, found, strict=True):
            row.update(whole)

    listing = Listing(request, complete, adds_text=False)
    amounts = dict[str, int]()
    # One pass over the balances is far quicker than a read for each customer.
    if part := _IN_BALANCE.get(listing.field):
        amounts = {payer: getattr(each, part) async for payer, each in all_balances(store, RAIL)}

    def outline(customer: Customer) -> Json:
        row: Json = {"id": customer.id, "name": customer.name}
        if part:
            row[listing.field] = amounts.get(customer.id, 0)
        elif listing.field == "created":
            row["created"] = customer.created.encode()  # As bytes, a search passes it over.
        return row

    return await listing.page("customers", map(outline, customers))
