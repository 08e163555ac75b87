"""The demo's scenes of payment in tickets, on play money."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import aiohttp

from ce_gateway.demo import Stage
from ce_gateway.gateway import Gateway
from ce_gateway_tickets.chain.dev import DevChain
from ce_gateway_tickets.chain.network import network_of
from ce_gateway_tickets.protocol import wire, wire_pb2
from ce_gateway_tickets.protocol.keys import parse_address


class Customer:
    """Does what the Livepeer SDK does: takes a 402 to the signer, and carries its state."""

    address: str
    challenge: dict[str, str]

    def __init__(self, stage: Stage, gateway: Gateway, kind: str) -> None:
        self._http = stage.http
        self._signer = gateway.urls["signer"]
        self._order: dict[str, Any] = {"type": kind}

    async def ask(self, url: str) -> int:
        async with self._http.post(f"{self._signer}/sign-orchestrator-info") as response:
            self.address = (await response.json())["address"]
        async with self._http.get(url, headers={wire.PAYER: self.address}) as response:
            self.challenge = await response.json()
            return response.status

    @property
    def offer(self) -> wire_pb2.OrchestratorInfo:
        return wire.decode(wire_pb2.OrchestratorInfo, self.challenge["payment_params"])

    async def payment(self) -> dict[str, str]:
        order = self._order | {"orchestrator": self.challenge["payment_params"]}
        url = f"{self._signer}/generate-live-payment"
        async with self._http.post(url, json=order, raise_for_status=True) as response:
            signed = await response.json()
        self._order["state"] = signed["state"]
        return {wire.PAYMENT: signed["payment"], wire.SEGMENT: signed["segCreds"]}


async def _market(stage: Stage, price: str, unit: str, **tickets: int) -> Gateway:
    return await stage.gateway(
        {
            "settle_interval": "200ms",
            "chain": {"network": "dev"},
            "tickets": tickets,
            "signer": {"listen": "127.0.0.1:0"},
            "orchestrator": {"listen": "127.0.0.1:0"},
            "sidecar": {"app": stage.app_url, "price": price, "unit": unit},
        }
    )


async def paid_call(stage: Stage) -> None:
    """A call paid with a Livepeer ticket, which wins and is redeemed (play money)"""
    # With the face value as low as the fee, the ticket is all but sure to win.
    gateway = await _market(stage, "0.002", "fixed", face_value=10**12 + 1, ticket_ev=10**12 + 1)
    url = f"{gateway.urls['orchestrator']}/generate"
    customer = Customer(stage, gateway, "fixed")
    status = await customer.ask(url)
    offer = customer.offer
    stage.show("Unpaid", f"{status}, {offer.price_info.pricePerUnit} wei a call", status == 402)
    stage.things_to_try.append(f"curl -H '{wire.PAYER}: {customer.address}' {url}")

    headers = await customer.payment()
    async with stage.http.get(url, headers=headers) as response:
        stage.show("Paid through the signer", response.status, response.status == 200)
    async with stage.http.get(url, headers=headers) as response:
        stage.show("The same payment again", response.status, response.status in (402, 403))

    chain = (await network_of(gateway)).chain
    payer = parse_address(customer.address)
    assert isinstance(chain, DevChain)
    before = await chain.read_funds(payer, offer.address)
    # A winner is redeemed only once its parameters have expired.
    chain.advance(wire.read_params(offer.ticket_params).expiration_block - chain.head().block + 1)
    while not (earned := await chain.earned_fees(offer.address)):
        await asyncio.sleep(0.1)
    spent = before.deposit - (await chain.read_funds(payer, offer.address)).deposit
    stage.show("Winner redeemed", f"{earned} wei, from the payer's deposit", earned == spent)


async def paid_stream(stage: Stage) -> None:
    """A stream paid by the second, and cut when payment stops (play money)"""
    # Small tickets keep the second payment, and so the scene, short.
    gateway = await _market(stage, "1", "hour", ticket_ev=5 * 10**10)
    url = f"{gateway.urls['orchestrator']}/events"
    customer = Customer(stage, gateway, "live")
    status = await customer.ask(url)
    price = customer.offer.price_info.pricePerUnit
    stage.show("Unpaid", f"{status}, {price} wei a second", status == 402)

    headers = await customer.payment()
    began = time.monotonic()
    async with stage.http.get(url, headers=headers) as stream:
        first = (await stream.content.readuntil(b"\n\n")).decode().strip()
        stage.show("Ten seconds paid ahead", f"{stream.status}, {first}", first == "data: 1")
        top_up = customer.challenge["payment_url"]
        async with stage.http.post(top_up, headers=await customer.payment()) as response:
            stage.show("One more payment", response.status, response.status == 200)
        with suppress(aiohttp.ClientPayloadError):
            await stream.read()
    lasted = time.monotonic() - began
    stage.show("No more payments", f"the stream was cut after {lasted:.0f} s", lasted > 11)
    async with stage.http.post(top_up, headers=await customer.payment()) as response:
        stage.show("Too late to pay", response.status, response.status == 404)
