"""`POST /top-up?usd=N`: a payment on another rail buys credit for a key, or a new key."""

import asyncio
from fractions import Fraction

from aiohttp import web
from msgspec.structs import replace

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.money import decimal_text
from ce_gateway.payments import balance_of
from ce_gateway.routing import json_response
from ce_gateway.store import Transaction
from ce_gateway_customers import records, unused_keys
from ce_gateway_customers.keys import Keys, confirmed, key_in, wrong_key
from ce_gateway_customers.rail import TOP_UP
from ce_gateway_customers.records import KEY_PREFIX, RAIL, Customer, Limits, usd_text
from ce_gateway_customers.settings import CustomerSettings


class TopUp:
    def __init__(self, gateway: Gateway, settings: CustomerSettings, keys: Keys) -> None:
        assert gateway.orchestrator is not None
        self._orchestrator = gateway.orchestrator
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
        customer = await self._customer(request, sent, key)
        recovers, has_left = request.query.get("recover") == "true", False
        if recovers and sent:
            raise Refusal(400, "with recover=true, send no key", reason="bad_key")

        def check(tx: Transaction) -> None:
            if records.exists(tx, customer):
                confirmed(tx, customer)
            elif records.has_used_key(tx, customer):
                raise wrong_key()
            else:
                records.require_room(tx, most)

        def deliver(tx: Transaction, rail: str, payer: str) -> dict[str, object]:
            if has_left and not sent:
                # Nobody would learn the key. The money stays in the payer's balance on its rail.
                raise ConnectionResetError
            check(tx)
            credited = customer if sent else _link_to_wallet(tx, rail, payer, customer, recovers)
            if not records.exists(tx, credited):
                records.insert(tx, credited, most)
            records.credit(tx, credited.id, usd, TOP_UP)
            return {
                "id": credited.id,
                **({} if sent else {"key": key}),
                "balance_usd": usd_text(balance_of(tx, RAIL, credited.id).available),
                **({"recovered": credited.id != customer.id} if recovers else {}),
            }

        # Whatever can be refused is refused before any money moves.
        await self._store.transact(check)
        try:
            answer, headers = await self._orchestrator.sell_to(request, TOP_UP, usd, deliver)
        except asyncio.CancelledError:
            has_left = True
            raise
        return json_response(answer, headers=headers)

    async def _customer(self, request: web.BaseRequest, sent: str | None, key: str) -> Customer:
        """The owner of the key that was `sent`, or a customer that is not stored yet."""
        if request.query.get("new") == "true":
            _require_own_key(sent)
            await self._store.sync()  # Another replica may have given out the key a moment ago.
            return self._keys.known(key) or records.new_customer("", key, Limits())
        return await self._keys.owner(key) if sent else records.new_customer("", key, Limits())

    def _amount(self, request: web.BaseRequest) -> Fraction:
        least, most = self._settings.min_top_up, self._settings.max_top_up
        given = request.query.getall("usd", ())
        if len(given) != 1 or not least <= (usd := records.dollars(given[0], "usd")) <= most:
            text = f"give ?usd= once, from {decimal_text(least, 18)} to {decimal_text(most, 18)}"
            raise Refusal(400, text, reason="bad_amount")
        return usd


def _link_to_wallet(
    tx: Transaction, rail: str, payer: str, new: Customer, recovers: bool
) -> Customer:
    """Whom a top-up with no key credits: `new`, or a recovered customer, which takes its key."""
    if rail not in unused_keys.WALLET_RAILS:
        return new
    wallet = f"{rail}:{payer}"
    unused = unused_keys.of(tx, wallet)
    if not (recovers and unused):
        unused_keys.save(tx, wallet, [new, *unused])
        return new
    recovered = replace(unused[0], digest=new.digest)
    records.save(tx, recovered)
    # Last, so that asking again reaches each of the others, and then this one.
    unused_keys.save(tx, wallet, [*unused[1:], recovered])
    return recovered


def _require_own_key(sent: str | None) -> None:
    if not (sent and records.is_well_formed(sent)):
        text = f"with new=true, send a key of your own: {KEY_PREFIX} and 48 random hex digits"
        raise Refusal(400, text, reason="bad_key")
