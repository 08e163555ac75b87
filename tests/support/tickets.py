"""A payer that signs tickets by itself, with no signer."""

from math import ceil

from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol import wire_pb2 as pb
from ce_gateway_tickets.protocol.keys import Key, checksummed
from ce_gateway_tickets.protocol.ticket import segment_message


class Payer:
    def __init__(self, key=None):
        self.key = key or Key.generate()
        self.address = checksummed(self.key.address)
        #: What gets a challenge: `http.post(url, headers=payer.headers)`.
        self.headers = {wire.PAYER: self.address}

    async def challenged(self, response, status=402):
        assert response.status == status, await response.text()
        return Challenge(self, await response.json())


class Challenge:
    def __init__(self, payer, body):
        self.payer = payer
        self.body = body
        self.manifest_id = body["manifest_id"]
        self.payment_url = body["payment_url"]
        self.info = wire.decode(pb.OrchestratorInfo, body["payment_params"])
        self.params = wire.read_params(self.info.ticket_params)
        self.price = self.info.price_info.pricePerUnit
        self.last_nonce = 0

    def pay(self, count=None, nonces=None):
        """Headers with the next `count` tickets: by default, enough for the price once."""
        if nonces is None:
            count = ceil(self.price / self.params.ev) if count is None else count
            nonces = range(self.last_nonce + 1, self.last_nonce + count + 1)
            self.last_nonce += count
        key, params = self.payer.key, wire.read_params(self.info.ticket_params)
        tickets = [(nonce, key.sign(params.ticket_hash(key.address, nonce))) for nonce in nonces]
        signature = key.sign(segment_message(self.info.auth_token.session_id))
        # Like Livepeer's own signers, it knows nothing of that field.
        self.info.ClearField("full_price")
        return self.payer.headers | {
            wire.PAYMENT: wire.payment_header(self.info, key.address, tickets),
            wire.SEGMENT: wire.segment_header(self.info, signature),
        }

    async def refreshed(self, http, origin):
        body = {"sender": self.payer.address, "manifest_id": self.manifest_id}
        response = await http.post(f"{origin}/refresh-payment", json=body)
        return await self.payer.challenged(response, status=200)
