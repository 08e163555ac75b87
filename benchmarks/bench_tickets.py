"""CPU per signer request and per paid call, against the signatures that they cannot avoid."""

import asyncio
import json
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median, quantiles

import uvloop

from benchmarks import app, peers
from benchmarks.measure import GatewayUnderTest, Result, free_port, gateway, seconds_each
from benchmarks.peers import Peer
from benchmarks.prepared import Cost, measured, request, send, to_caddy
from ce_gateway_tickets.protocol import wire, wire_pb2
from ce_gateway_tickets.protocol.keys import Key, recover

ROUNDS = 11
TICKET_EV = 10**9
#: Tickets in a payment: the price in USD that needs as many, requests in a round, and the target.
BATCHES = {1: ("0.000001", 2000, 5), 100: ("0.000199", 128, 2)}
CHAIN = {"network": "dev"}
LOCAL = {"listen": "127.0.0.1:0"}


def bare_signing(count: int) -> float:
    return count * seconds_each(partial(Key.generate().sign, os.urandom(32)))


def bare_recovery(count: int) -> float:
    message = os.urandom(32)
    return count * seconds_each(partial(recover, message, Key.generate().sign(message)))


def offer(orchestrator: str, app_url: str, name: str, usd: str) -> str:
    runner = {"runner_id": name, "app": name, "runner_url": app_url, "capacity": 1000}
    priced = runner | {"mode": "single-shot", "price_info": {"price": usd, "unit": "fixed"}}
    peers.post(f"{orchestrator}/runners/heartbeat", priced, {"Authorization": peers.SECRET})
    return f"{orchestrator}/apps/{name}/app/small"


async def orders(url: str, signer: str, count: int) -> list[bytes]:
    """Requests for the signer, each to pay a challenge of its own."""
    payer = {wire.PAYER: peers.post(f"{signer}/sign-orchestrator-info")["address"]}
    challenges = map(json.loads, await send(url, [request(url, payer)] * count, 402))
    bodies = ({"type": "fixed", "orchestrator": each["payment_params"]} for each in challenges)
    return [request(f"{signer}/generate-live-payment", body=body) for body in bodies]


def paid_calls(url: str, payments: list[bytes], tickets: int) -> list[bytes]:
    calls = []
    for signed in map(json.loads, payments):
        assert len(wire.decode(wire_pb2.Payment, signed["payment"]).ticket_sender_params) == tickets
        calls.append(
            request(url, {wire.PAYMENT: signed["payment"], wire.SEGMENT: signed["segCreds"]})
        )
    return calls


async def costs(
    both: GatewayUnderTest, recording: GatewayUnderTest, caddy: Peer, url: str, tickets: int
) -> list[Result]:
    _, count, target = BATCHES[tickets]
    # Each ticket, the segment and the state are signed; the state is not sent on.
    signing, verifying = partial(bare_signing, tickets + 2), partial(bare_recovery, tickets + 1)
    rounds: defaultdict[str, list[Cost]] = defaultdict(list)
    for _ in range(1 + ROUNDS):
        for name, tested in ("signer request with outbox", recording), ("signer request", both):
            signer = tested.urls["signer"]
            asked = await orders(url, signer, count)
            cost, payments = await measured(tested.pid, signer, asked, signing, caddy)
            calls = paid_calls(url, payments, tickets)
            rounds[name].append(cost)
        cost, answers = await measured(both.pid, url, calls, verifying, caddy)
        assert set(answers) == {app.SMALL}
        rounds["paid call"].append(cost)
    results = []
    for name, (_warm_up, *kept) in rounds.items():
        what = f"{name}, {tickets} ticket{'s' * (tickets > 1)}: CPU"
        ratio = median(cost.whole / cost.bare for cost in kept)
        results.append(Result(what, median(cost.whole for cost in kept) * 1e6, "µs"))
        results.append(Result(f"{what} over bare signatures", ratio, "x", at_most=target))
        results.append(to_caddy(what, kept))
    return results


async def p99(name: str, url: str, beside: Awaitable[object]) -> Result:
    """The latency of one client's small requests, for as long as `beside` lasts."""
    load, seconds = asyncio.ensure_future(beside), []

    def timed() -> Iterator[bytes]:
        while not load.done():
            began = time.perf_counter()
            yield request(url)
            seconds.append(time.perf_counter() - began)

    assert set(await send(url, timed(), connections=1)) == {app.SMALL}
    await load
    slow = quantiles(seconds, n=100, method="inclusive")[98]
    return Result(f"small proxied request, p99, {name}", slow * 1000, "ms")


async def latencies(free: str, paid: str, signer: str) -> list[Result]:
    asked = await orders(paid, signer, 300)
    calls = paid_calls(paid, await send(signer, asked), 100)
    return [
        await p99("alone", free, asyncio.sleep(2)),
        await p99("while 100-ticket payments are signed", free, send(signer, asked, connections=4)),
        await p99("while 100-ticket payments arrive", free, send(paid, calls, connections=4)),
    ]


def run(folder: Path) -> Iterator[Result]:
    with ExitStack() as stack:
        app_url = stack.enter_context(peers.app(folder))
        caddy = stack.enter_context(peers.caddy(folder, app_url))
        settings = {
            "chain": CHAIN,
            "tickets": {"ticket_ev": TICKET_EV, "params_lifetime_blocks": 3000},
            "orchestrator": LOCAL | {"runner_grants": ["127.0.0.1"], "heartbeat_ttl": "1h"},
            "signer": LOCAL,
        }
        secret = {"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": peers.SECRET}
        both = stack.enter_context(gateway(folder / "both", settings, secret))
        # No broker answers, so this one shows what the synced write adds.
        kafka = {"broker": f"kafka://127.0.0.1:{free_port()}", "topic": "bench"}
        settings = {"chain": CHAIN, "signer": LOCAL, "kafka": kafka}
        recording = stack.enter_context(gateway(folder / "recording", settings))
        sell = partial(offer, both.urls["orchestrator"], app_url)
        urls = {tickets: sell(f"paid{tickets}", usd) for tickets, (usd, _, _) in BATCHES.items()}
        for tickets, url in urls.items():
            yield from uvloop.run(costs(both, recording, caddy, url, tickets))
        yield from uvloop.run(latencies(sell("free", "0"), urls[100], both.urls["signer"]))
