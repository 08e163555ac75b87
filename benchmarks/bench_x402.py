"""CPU per x402-paid call with an instant facilitator, beside Caddy."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import uvloop

from benchmarks import app, peers
from benchmarks.loads import CONNECTIONS
from benchmarks.measure import Result, gateway
from benchmarks.prepared import measured, request, to_caddy
from ce_gateway_tickets.protocol.keys import Key
from ce_gateway_x402.networks import Token, usdc
from ce_gateway_x402.protocol import wire
from ce_gateway_x402.protocol.authorization import Authorization

CALLS = 4000
ROUNDS = 7
PAYERS = 16
PAY_TO, PRICE = bytes.fromhex("12" * 20), 10_000
LOCAL = {"listen": "127.0.0.1:0"}


def paid_calls(url: str, token: Token, keys: list[Key]) -> Iterator[bytes]:
    """As a stock client sends them, with its copy of the offer."""
    accepted = {
        "scheme": wire.SCHEME,
        "network": token.network,
        "asset": f"0x{token.address.hex()}",
        "amount": str(PRICE),
        "payTo": f"0x{PAY_TO.hex()}",
        "maxTimeoutSeconds": 300,
        "extra": {"name": token.name, "version": token.version},
    }
    envelope = {"x402Version": 2, "accepted": accepted, "resource": {"url": url}}
    for number in range(CALLS):
        key = keys[number % len(keys)]
        expiry = int(time.time()) + 300
        signed = Authorization(key.address, PAY_TO, PRICE, 0, expiry, os.urandom(32))
        proof = {**envelope, "payload": signed.payload(signed.sign(token, key))}
        yield request(url, {wire.PROOF: wire.encode_header(proof)})


def run(folder: Path) -> Iterator[Result]:
    token, keys = usdc(84532), [Key.generate() for _ in range(PAYERS)]
    assert token is not None
    with ExitStack() as stack:
        sidecar = {"app": stack.enter_context(peers.app(folder))}
        x402 = {
            "network": token.network,
            "pay_to": f"0x{PAY_TO.hex()}",
            "facilitator_url": stack.enter_context(peers.app(folder, "facilitator.py")),
        }
        priced = sidecar | {"price": "0.01", "unit": "fixed"}
        settings = {"orchestrator": LOCAL, "sidecar": priced, "x402": x402}
        paid = stack.enter_context(gateway(folder / "paid", settings))
        caddy = stack.enter_context(peers.caddy(folder, sidecar["app"]))
        url, rounds = f"{paid.urls['orchestrator']}/small", []
        for _ in range(1 + ROUNDS):
            calls = list(paid_calls(url, token, keys))
            cost, answers = uvloop.run(measured(paid.pid, url, calls, float, caddy))
            assert set(answers) == {app.SMALL}
            rounds.append(cost)
    what = f"x402-paid call, {CONNECTIONS} in flight: CPU"
    yield Result(what, median(cost.whole for cost in rounds[1:]) * 1e6, "µs")
    yield to_caddy(what, rounds[1:])
