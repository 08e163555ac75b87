"""A payer and a facilitator that share no code with the rail."""

import base64
import json
import secrets
import time

from aiohttp import web

from tests.support.ethereum_accounts import Account

USDC = "0x036CbD53842c5426634e7929541eC2318f3dCF7e"
PAY_TO = "0x209693Bc6afc0C5328bA36FaF03C514EF312287C"
PRICE = 10_000
FIELDS = {"from": "address", "to": "address", "value": "uint256"}
FIELDS |= {"validAfter": "uint256", "validBefore": "uint256", "nonce": "bytes32"}


def encoded(value):
    return base64.b64encode(json.dumps(value).encode()).decode()


def decoded(header):
    return json.loads(base64.b64decode(header, validate=True))


class Payer:
    """Signs with eth-account."""

    def __init__(self):
        self.account = Account.create()
        self.address = self.account.address

    def proof(self, seconds=300, **changes):
        fields = {"from": self.address, "to": PAY_TO, "value": PRICE, "validAfter": 0}
        fields |= {"validBefore": int(time.time()) + seconds, "nonce": f"0x{secrets.token_hex(32)}"}
        fields |= changes
        domain = {"name": "USDC", "version": "2", "chainId": 84532, "verifyingContract": USDC}
        types = {"TransferWithAuthorization": [{"name": n, "type": t} for n, t in FIELDS.items()]}
        signature = self.account.sign_typed_data(domain, types, fields).signature.to_0x_hex()
        authorization = {name: str(value) for name, value in fields.items()}
        return {
            "x402Version": 2,
            "accepted": {"scheme": "exact", "network": "eip155:84532", "asset": USDC},
            "payload": {"signature": signature, "authorization": authorization},
        }

    def headers(self, **changes):
        return paying(self.proof(**changes))


def paying(proof):
    return {"PAYMENT-SIGNATURE": encoded(proof)}


def paying_v1(proof):
    envelope = {"x402Version": 1, "scheme": "exact", "network": "base-sepolia"}
    return {"X-PAYMENT": encoded(envelope | {"payload": proof["payload"]})}


def refusal(response):
    return response.status, response.headers.get("Gateway-Refusal")


def answering(status=200, **fields):
    async def answer(request):
        return web.json_response(fields, status=status)

    return answer


REFUSED = answering(success=False, errorReason="invalid_exact_evm_insufficient_balance")
OUT_OF_GAS = answering(
    success=False,
    errorReason="transaction_failed",
    errorMessage="insufficient funds for gas * price + value",
)


async def hanging_up(request):
    request.transport.abort()
    return web.Response()


class Facilitator:
    """Approves everything, until a test replaces `verify` or `settle`."""

    url = ""
    has_listed = False

    def __init__(self):
        self.asked = {"verify": [], "settle": []}
        self.transactions = []
        self.verify = answering(isValid=True)
        self.settle = self.settled
        self.application = web.Application()
        self.application.router.add_post("/x402/{route}", self._handle)
        self.application.router.add_get("/x402/supported", self._supported)

    async def settled(self, request):
        self.transactions.append(f"0x{secrets.token_hex(32)}")
        return web.json_response({"success": True, "transaction": self.transactions[-1]})

    async def _supported(self, request):
        self.has_listed = True
        kinds = [{"x402Version": 2, "scheme": "exact", "network": "eip155:84532"}]
        return web.json_response({"kinds": kinds})

    async def _handle(self, request):
        self.asked[route := request.match_info["route"]].append(await request.json())
        self.headers = request.headers
        return await getattr(self, route)(request)

    def section(self, **settings):
        url = f"{self.url}/x402"
        return {"network": "base-sepolia", "pay_to": PAY_TO, "facilitator_url": url, **settings}
