"""Plugins that take over a part of settlement: all of it, or only the signature."""

from functools import partial
from time import monotonic
from typing import Any

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway_tickets.chain.contracts import redeem_calldata
from ce_gateway_tickets.chain.interface import ChainUnavailable
from ce_gateway_tickets.protocol.keys import checksummed, recover_transaction
from ce_gateway_tickets.protocol.ticket import Ticket
from ce_gateway_tickets.recipient.settler import Settler
from ce_gateway_tickets.recipient.winners import reveal

HANDED_OVER = "a plugin is redeeming it"


class PluginSettler(Settler):
    """The `Settler` that hands winners to `settle_winner`.

    A winner counts against its payer until the chain shows it used, or it expires.
    """

    pays_all_gas = True

    async def _pass(self) -> None:
        await self._store.sync()
        head = self._chain.head()
        for winner in self._due(head):
            ticket = winner.ticket
            self._look_again[ticket.signature] = monotonic() + self._retry_after
            if await self._is_over(winner, head) or winner.note == HANDED_OVER:
                continue
            await self._store.transact(partial(reveal, params=ticket.params))
            try:
                await self._gateway.hooks.settle_winner.each(ticket=_described(ticket))
            except Refusal as refusal:
                await self._hold(winner, refusal.message)
            else:
                await self._change(winner, note=HANDED_OVER)


class PluginKey:
    """The `Sender` behind `sign_redemption`."""

    def __init__(self, gateway: Gateway, address: bytes) -> None:
        self.address = address
        self._hook = gateway.hooks.sign_redemption

    async def sign_transaction(self, fields: dict[str, Any]) -> bytes:
        as_json = fields | {"to": checksummed(fields["to"]), "data": f"0x{fields['data'].hex()}"}
        try:
            raw = await self._hook.first(transaction=as_json)
            signer = checksummed(recover_transaction(raw))
        except Exception as error:
            raise ChainUnavailable(f"sign_redemption gave no transaction: {error}") from None
        if signer != checksummed(self.address):
            raise ChainUnavailable(f"sign_redemption signed as {signer}, not tickets.redeemer")
        return bytes(raw)


def _described(ticket: Ticket) -> dict[str, Any]:
    params = ticket.params
    return {
        "hash": f"0x{ticket.hash.hex()}",
        "sender": checksummed(ticket.sender),
        "recipient": checksummed(params.recipient),
        "face_value": params.face_value,
        "creation_round": params.creation_round,
        "calldata": f"0x{redeem_calldata(ticket).hex()}",
    }
