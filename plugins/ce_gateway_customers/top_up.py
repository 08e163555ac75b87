"""`POST /top-up?usd=N`: a payment on another rail buys credit for a key, or a new key."""

import asyncio
from fractions import Fraction

from aiohttp import web

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.money import decimal_text
from ce_gateway.payments import balance_of
from ce_gateway.routing import json_response
from ce_gateway.store import Transaction
from ce_gateway_customers import records
from ce_gateway_customers.keys import Keys, confirmed, key_in, wrong_key
from ce_gateway_customers.rail import TOP_UP
from ce_gateway_customers.records import KEY_PREFIX, RAIL, Limits, usd_text
from ce_gateway_customers.settings import CustomerSettings


class TopUp:
    def __init__(self, gateway: Gateway, settings: CustomerSettings, keys: Keys) -> None:
        assert gateway.orchestrator is not None
        self._sell = gateway.orchestrator.sell
        self._store, self._hooks = gateway.store, gateway.hooks
        self._settings = settings
        self._keys = keys

    async def top_up(self, request: web.BaseRequest) -> web.Response:
        if len(self._hooks.accept_payment.implementations) < 2:
            text = "no rail is on to pay for a top-up; ask the operator for credit"
            raise Refusal(404, text, reason="no_rail")
        usd, most = self._amount(request), self._settings.max_customers
        sent = key_in(request.headers)
        key = sent or records.new_key()
        if request.query.get("new") == "true":
            _require_own_key(sent)
            await self._store.sync()  # Another replica may have given out the key a moment ago.
            customer = self._keys.known(key) or records.new_customer("", key, Limits())
        elif sent:
            customer = await self._keys.owner(key)
        else:
            customer = records.new_customer("", key, Limits())
        has_left = False

        def check(tx: Transaction) -> None:
            if records.exists(tx, customer):
                confirmed(tx, customer)
            elif records.has_used_key(tx, customer):
                raise wrong_key()
            else:
                records.require_room(tx, most)

        def deliver(tx: Transaction) -> dict[str, str]:
            if has_left and not sent:
                # Nobody would learn the key. The money stays in the payer's balance on its rail.
                raise ConnectionResetError
            check(tx)
            if not records.exists(tx, customer):
                records.insert(tx, customer, most)
            records.credit(tx, customer.id, usd, TOP_UP)
            balance = usd_text(balance_of(tx, RAIL, customer.id).available)
            return {"id": customer.id, **({} if sent else {"key": key}), "balance_usd": balance}

        # Whatever can be refused is refused before any money moves.
        await self._store.transact(check)
        try:
            answer, headers = await self._sell(request, TOP_UP, usd, deliver)
        except asyncio.CancelledError:
            has_left = True
            raise
        return json_response(answer, headers=headers)

    def _amount(self, request: web.BaseRequest) -> Fraction:
        least, most = self._settings.min_top_up, self._settings.max_top_up
        given = request.query.getall("usd", ())
        if len(given) != 1 or not least <= (usd := records.dollars(given[0], "usd")) <= most:
            text = f"give ?usd= once, from {decimal_text(least, 18)} to {decimal_text(most, 18)}"
            raise Refusal(400, text, reason="bad_amount")
        return usd


def _require_own_key(sent: str | None) -> None:
    if not (sent and records.is_well_formed(sent)):
        text = f"with new=true, send a key of your own: {KEY_PREFIX} and 48 random hex digits"
        raise Refusal(400, text, reason="bad_key")
