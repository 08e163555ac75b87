"""CPU per x402-paid call with an instant facilitator, against a call to a free sidecar."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import uvloop
from coincurve import PrivateKey

from benchmarks import app, peers
from benchmarks.loads import CONNECTIONS
from benchmarks.measure import GatewayUnderTest, Result, cpu_seconds, gateway
from benchmarks.prepared import request, send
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
    signers = [(key.address, PrivateKey(key.secret)) for key in keys]
    for number in range(CALLS):
        payer, key = signers[number % len(signers)]
        signed = Authorization(payer, PAY_TO, PRICE, 0, int(time.time()) + 300, os.urandom(32))
        proof = {**envelope, "payload": signed.payload(signed.sign(token, key))}
        yield request(url, {wire.PROOF: wire.encode_header(proof)})


def cpu_each(tested: GatewayUnderTest, calls: list[bytes]) -> float:
    before = cpu_seconds(tested.pid)
    assert set(uvloop.run(send(tested.urls["orchestrator"], calls))) == {app.SMALL}
    return (cpu_seconds(tested.pid) - before) / len(calls)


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
        plain = {"orchestrator": LOCAL, "sidecar": sidecar}
        priced = plain | {"sidecar": sidecar | {"price": "0.01", "unit": "fixed"}, "x402": x402}
        free = stack.enter_context(gateway(folder / "free", plain))
        paid = stack.enter_context(gateway(folder / "paid", priced))
        unpaid = [request(f"{free.urls['orchestrator']}/small")] * CALLS * 4
        url = f"{paid.urls['orchestrator']}/small"
        rounds = [
            (cpu_each(free, unpaid), cpu_each(paid, list(paid_calls(url, token, keys))))
            for _ in range(1 + ROUNDS)
        ][1:]
    what = f"x402-paid call, {CONNECTIONS} in flight: CPU"
    yield Result("free call to a sidecar: CPU", median(bare for bare, _ in rounds) * 1e6, "µs")
    yield Result(what, median(cpu for _, cpu in rounds) * 1e6, "µs")
    yield Result(f"{what} over that", median(cpu / bare for bare, cpu in rounds), "x", at_most=8)
