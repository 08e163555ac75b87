"""Settlements whose outcome is unknown. The chain resolves them, or else the operator."""

import logging
import time
from fractions import Fraction
from functools import partial
from typing import NamedTuple, Self

import msgspec
from aiohttp import web

from ce_gateway import Refusal, hookimpl
from ce_gateway.gateway import Gateway, Warnings
from ce_gateway.metrics import Series
from ce_gateway.money import PARTS_PER_USD, decimal_text
from ce_gateway.payments import Attempt, open_attempts, resolve_attempt
from ce_gateway.routing import json_response, read_json
from ce_gateway_x402.facilitators.remote import SETTLE_SECONDS, TRANSACTION
from ce_gateway_x402.protocol.authorization import Authorization
from ce_gateway_x402.selling.chain import ChainError, ChainReader, Search
from ce_gateway_x402.selling.defaulters import Defaulters
from ce_gateway_x402.settings import RAIL

log = logging.getLogger(__name__)

#: With this many, no further proof is taken.
MAX_UNKNOWN = 1000
#: An attempt that is this old is no longer under way on any replica.
SURELY_OVER_MS = (SETTLE_SECONDS + 30) * 1000
LOOKUPS_A_ROUND = 8


class Note(NamedTuple):
    """What finds an attempt's authorization on the chain. Bytes are in bare hex."""

    chain_id: int
    asset: str
    to: str
    nonce: str
    valid_before: int

    def text(self) -> str:
        return f"{self.chain_id} {self.asset} {self.to} {self.nonce} {self.valid_before}"

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        chain_id, asset, to, nonce, valid_before = attempt.note.split()
        return cls(int(chain_id), asset, to, nonce, int(valid_before))


class _Resolution(msgspec.Struct, forbid_unknown_fields=True):
    transaction: str | None


class UnknownOutcomes:
    """The settlements that may or may not have paid, and the admin routes for them."""

    def __init__(
        self,
        gateway: Gateway,
        chain: ChainReader | None,
        defaulters: Defaulters,
        is_dev: bool,
        gauge: Series,
    ) -> None:
        self._store, self._leads, self._defaulters = gateway.store, gateway.leads, defaulters
        self._chain, self._is_dev, self._gauge = chain, is_dev, gauge
        #: Alone on its store, a process knows that earlier attempts died with another.
        self._started = 0 if gateway.store.shared else _now_ms()
        #: The notes of those that this process has given up on.
        self._given_up: set[str] = set()
        self._searches: dict[str, Search] = {}
        self._warnings = Warnings(log)
        if gateway.admin_api is not None:
            gateway.admin_api.add("GET", "/api/x402/unknown", self.list_unknown)
            gateway.admin_api.add("POST", "/api/x402/unknown/{name}", self.resolve_unknown)

    def add(self, note: str) -> None:
        self._given_up.add(note)

    def refusal(self) -> Refusal | None:
        if self._gauge.value < MAX_UNKNOWN:
            return None
        text = "x402 is paused, since too many settlements have an unknown outcome"
        return Refusal(503, text, reason="too_many_unknown", headers={"Retry-After": "60"})

    @hookimpl
    def status_fields(self) -> dict[str, object]:
        return {"x402_unknown_settlements": int(self._gauge.value)}

    @hookimpl
    async def needs_attention(self) -> list[dict[str, str]]:
        advice = "Look for its nonce on the chain, and resolve it."
        if self._chain is not None:
            advice = "The gateway is looking on the chain. If it lasts, resolve it yourself."
        return [
            {
                "kind": "x402",
                "subject": each.id,
                "payer": each.payer,
                "what": "It is unknown whether a payment of "
                f"{decimal_text(Fraction(each.usd, PARTS_PER_USD), 6)} USD came. "
                f"Its nonce is 0x{Note.of(each).nonce}",
                "advice": advice,
            }
            for each in await self._unknown()
        ]

    @hookimpl
    async def settle(self) -> None:
        if not (unknown := await self._unknown()):
            return
        if self._is_dev:
            for attempt in unknown:
                await self._resolve(attempt, None)
        elif self._chain is None:
            self._warn(len(unknown), "see GET /api/x402/unknown, or set rpc_url_file")
        elif await self._leads("x402"):
            self._searches = {each.id: self._searches.get(each.id) or Search() for each in unknown}
            unknown.sort(key=lambda each: self._searches[each.id].looked_at)
            try:
                for attempt in unknown[:LOOKUPS_A_ROUND]:
                    await self._look_up(self._chain, attempt)
            except ChainError as error:
                self._warn(len(unknown), f"x402.rpc_url: {error}")

    async def list_unknown(self, request: web.BaseRequest) -> web.Response:
        return json_response({"unknown": [_shown(each) for each in await self._unknown()]})

    async def resolve_unknown(self, request: web.BaseRequest, name: str) -> web.Response:
        transaction = (await read_json(request, _Resolution)).transaction
        if transaction is not None and not TRANSACTION.fullmatch(transaction):
            text = "transaction must be 0x and 64 hex digits, or null if no money came"
            raise Refusal(400, text, reason="bad_transaction")
        attempt = next((each for each in await self._unknown() if each.id == name), None)
        if attempt is None:
            raise Refusal(404, "no unknown settlement has this id", reason="unknown_attempt")
        if transaction is None and (left := Note.of(attempt).valid_before - time.time()) > 0:
            text = f"the money can still come for {int(left) + 1} s; look again after that"
            raise Refusal(409, text, reason="still_valid")
        await self._resolve(attempt, transaction and transaction.lower())
        return json_response({**_shown(attempt), "transaction": transaction})

    async def _unknown(self) -> list[Attempt]:
        given_up = set(self._given_up)
        before = max(self._started, _now_ms() - SURELY_OVER_MS)
        attempts = await open_attempts(self._store, RAIL)
        self._given_up -= given_up - {each.note for each in attempts}
        unknown = [each for each in attempts if each.time < before or each.note in given_up]
        self._gauge.value = len(unknown)
        return unknown

    async def _look_up(self, chain: ChainReader, attempt: Attempt) -> None:
        search = self._searches[attempt.id]
        note = Note.of(attempt)
        search.looked_at = time.monotonic()
        if note.chain_id != chain.id:
            return
        payer, to, nonce = map(bytes.fromhex, (attempt.payer[2:], note.to, note.nonce))
        began = attempt.time // 1000
        signed = Authorization(payer, to, attempt.amount, began, note.valid_before, nonce)
        if (outcome := await chain.outcome(f"0x{note.asset}", signed, search)) is not None:
            await self._resolve(attempt, outcome.transaction)
            if outcome.was_withdrawn:
                await self._defaulters.note_failure(attempt.payer, "a nonce spent elsewhere")

    async def _resolve(self, attempt: Attempt, transaction: str | None) -> None:
        await self._store.transact(partial(resolve_attempt, attempt=attempt, reference=transaction))
        found = f"came in {transaction}, and is in its balance" if transaction else "never came"
        log.info("x402: the payment of %s for %s %s", attempt.payer, attempt.request_id, found)

    def _warn(self, count: int, why: str) -> None:
        self._warnings.warn("x402 settlements: ", f"{count} unknown; {why}")


def _shown(attempt: Attempt) -> dict[str, object]:
    note = Note.of(attempt)
    return {
        "id": attempt.id,
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(attempt.time // 1000)),
        "request_id": attempt.request_id,
        "payer": attempt.payer,
        "amount": str(attempt.amount),
        "network": f"eip155:{note.chain_id}",
        "asset": f"0x{note.asset}",
        "pay_to": f"0x{note.to}",
        "nonce": f"0x{note.nonce}",
        "valid_before": note.valid_before,
    }


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
