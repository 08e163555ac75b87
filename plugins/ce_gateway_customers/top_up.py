"""`POST /top-up?usd=N`: a payment on another rail buys credit for a key, or a new key."""

import asyncio
from fractions import Fraction

from aiohttp import web

from ce_gateway import Refusal, hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway.money import decimal_text, usd_text
from ce_gateway.payments import balance_of
from ce_gateway.routing import json_response
from ce_gateway.store import Transaction
from ce_gateway_customers import accounts, records, unused_keys
from ce_gateway_customers.accounts import Buyer
from ce_gateway_customers.keys import HEADERS, key_in
from ce_gateway_customers.rail import TOP_UP
from ce_gateway_customers.records import RAIL
from ce_gateway_customers.settings import CustomerSettings


class TopUpRoute:
    """The route that sells credit for a payment on another rail."""

    def __init__(self, gateway: Gateway, settings: CustomerSettings) -> None:
        assert gateway.orchestrator is not None
        self._orchestrator = gateway.orchestrator
        self._store, self._hooks = gateway.store, gateway.hooks
        self._settings = settings

    async def top_up(self, request: web.BaseRequest) -> web.Response:
        if len(self._hooks.accept_payment.implementations) < 2:
            text = "no rail is on to pay for a top-up; ask the operator for credit"
            raise Refusal(404, text, reason="no_rail")
        usd = self._amount(request)
        most = self._settings.max_customers
        is_own = request.query.get("new") == "true"
        sent = accounts.sent_key(request.headers, True) if is_own else key_in(request.headers)
        key = sent or records.new_key()
        recovers = request.query.get("recover") == "true"
        has_left = False
        if recovers and sent:
            raise Refusal(400, "with recover=true, send no key", reason="bad_key")

        def check(tx: Transaction) -> Buyer:
            return accounts.find_buyer(tx, key, is_own or not sent, most)

        def deliver(tx: Transaction, rail: str, payer: str) -> dict[str, object]:
            if has_left and not sent:
                # Nobody would learn the key. The money stays in the payer's balance on its rail.
                raise ConnectionResetError
            buyer = check(tx)
            credited = buyer if sent else _link_to_wallet(tx, rail, payer, buyer, recovers)
            accounts.create(tx, credited)
            records.credit(tx, credited.customer_id, usd, TOP_UP)
            return {
                "id": credited.customer_id,
                **({} if sent else {"key": key}),
                "balance_usd": usd_text(balance_of(tx, RAIL, credited.customer_id).available),
                **({"recovered": credited is not buyer} if recovers else {}),
            }

        # Whatever can be refused is refused before any money moves.
        await self._store.transact(check)
        try:
            answer, headers = await self._orchestrator.sell_to(request, TOP_UP, usd, deliver)
        except asyncio.CancelledError:
            has_left = True
            raise
        return json_response(answer, headers=headers)

    @hookimpl
    def ways_to_pay(self) -> dict[str, dict[str, object]]:
        rails = [each.plugin for each in self._hooks.accept_payment.implementations]
        ways: dict[str, dict[str, object]] = {RAIL: {"headers": HEADERS}}
        if others := [rail for rail in dict.fromkeys(rails) if rail != RAIL]:
            ways["top_up"] = {
                "url": f"{self._orchestrator.service_url}/{TOP_UP}",
                "rails": others,
                "min_usd": decimal_text(self._settings.min_top_up, 18),
                "max_usd": decimal_text(self._settings.max_top_up, 18),
            }
        return ways

    def _amount(self, request: web.BaseRequest) -> Fraction:
        least, most = self._settings.min_top_up, self._settings.max_top_up
        given = request.query.getall("usd", ())
        if len(given) != 1 or not least <= (usd := records.dollars(given[0], "usd")) <= most:
            text = f"give ?usd= once, from {decimal_text(least, 18)} to {decimal_text(most, 18)}"
            raise Refusal(400, text, reason="bad_amount")
        return usd


def _link_to_wallet(tx: Transaction, rail: str, payer: str, new: Buyer, recovers: bool) -> Buyer:
    """Whom a top-up with no key credits: `new`, or a recovered customer, which takes its key."""
    if rail not in unused_keys.WALLET_RAILS:
        return new
    wallet = f"{rail}:{payer}"
    unused = unused_keys.of(tx, wallet)
    if not (recovers and unused):
        unused_keys.save(tx, wallet, [records.new_customer(new.new_key), *unused])
        return new
    records.save(tx, recovered := records.with_first_key(unused[0], new.new_key))
    # Last, so that asking again reaches each of the others, and then this one.
    unused_keys.save(tx, wallet, [*unused[1:], recovered])
    return Buyer(recovered.id)
