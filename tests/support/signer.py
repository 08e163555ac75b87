"""A signer as its clients use it, and challenges that need no orchestrator."""

import base64
import json
import os
import time
from datetime import UTC, datetime, timedelta

import pytest

from ce_gateway import hookimpl
from ce_gateway_tickets.chain.dev_rules import round_hash
from ce_gateway_tickets.protocol import wire, wire_pb2
from ce_gateway_tickets.protocol.ticket import M, Params
from tests.support.orchestrator import metric

RECIPIENT = bytes.fromhex("61415671Eb9EBb12F7fc7377D3A237C26a1a1dBC")
WEI_PER_USD = 5 * 10**14
#: Sections for a signer on play money.
SIGNER = {
    "chain": {"network": "dev", "wei_per_usd": WEI_PER_USD},
    "signer": {"listen": "127.0.0.1:0", "max_hourly_price": "20", "max_fixed_price": "1"},
}


def challenge(price=1000, ev=1000, per=1, auth_lasts=3600, manifest="manifest-1", **params):
    """An OrchestratorInfo whose tickets are worth exactly `ev` wei. Keywords are `Params`'."""
    fields = {
        "recipient": RECIPIENT,
        "face_value": ev * 5,
        "win_prob": M // 5,
        "rand_hash": os.urandom(32),
        "seed": os.urandom(32),
        "expiration_block": 2**40,
        "creation_round": 7,
        "round_hash": round_hash(7),
    } | params
    return wire_pb2.OrchestratorInfo(
        transcoder="https://orch.example.com:8935",
        ticket_params=wire.write_params(Params(**fields)),
        price_info=wire_pb2.PriceInfo(pricePerUnit=price, pixelsPerUnit=per),
        address=fields["recipient"],
        auth_token=wire_pb2.AuthToken(
            token=b"\x01" * 32, session_id=manifest, expiration=int(time.time()) + auth_lasts
        ),
    )


class Answer:
    def __init__(self, response, body):
        self.status, self.headers, self.body = response.status, response.headers, body

    @property
    def message(self):
        return self.body["error"]["message"]

    @property
    def state(self):
        return json.loads(base64.b64decode(self.body["state"]["state"]))

    @property
    def payment(self):
        return wire.decode(wire_pb2.Payment, self.body["payment"])

    @property
    def nonces(self):
        return [ticket.sender_nonce for ticket in self.payment.ticket_sender_params]

    @property
    def payment_headers(self):
        return {wire.PAYMENT: self.body["payment"], wire.SEGMENT: self.body["segCreds"]}


class Signer:
    """`gateway` is a `Gateway` or a `GatewayProcess`."""

    def __init__(self, gateway, http):
        self.gateway, self.http = gateway, http

    @property
    def url(self):
        return self.gateway.urls["signer"]

    async def address(self):
        return (await (await self.http.post(f"{self.url}/sign-orchestrator-info")).json())[
            "address"
        ]

    async def post(self, **options):
        async with self.http.post(f"{self.url}/generate-live-payment", **options) as response:
            return Answer(response, await response.json())

    async def pay(self, info=None, type="fixed", after=None, headers=None, **fields):
        """`info` is a `challenge()` or a 402's `payment_params`; `after` is the last `Answer`."""
        info = challenge() if info is None else info
        body = {"orchestrator": info if isinstance(info, str) else wire.encode(info), "type": type}
        if after is not None:
            body["state"] = after.body["state"]
        return await self.post(json=body | fields, headers=headers)

    async def statuses(self, *infos, **fields):
        return [(await self.pay(info, **fields)).status for info in infos]

    async def metric(self, name, **labels):
        return await metric(self.http, self.gateway.urls["admin"], name, **labels)

    async def readiness(self):
        async with self.http.get(f"{self.gateway.urls['admin']}/readyz") as response:
            return response.status, await response.text()


class Recorder:
    """A plugin that keeps each payment's event."""

    def __init__(self):
        self.events = []

    @hookimpl
    def record_payment(self, event):
        self.events.append(event)


@pytest.fixture
def signer(start, http):
    """Start a signer in this process. Keywords are its settings."""

    async def signer(*plugins, sections=None, **settings):
        sections = {**SIGNER, **(sections or {}), "signer": SIGNER["signer"] | settings}
        return Signer(await start(sections, plugins), http)

    return signer


@pytest.fixture
def signer_clock(monkeypatch):
    """Stops the clock of signers in this process. Call it to move on; it returns Unix time."""
    now = [datetime.now(UTC).replace(microsecond=0)]
    monkeypatch.setattr("ce_gateway_signer.signer.utc_now", lambda: now[0])

    def advance(seconds):
        now[0] += timedelta(seconds=seconds)
        return now[0].timestamp()

    return advance
