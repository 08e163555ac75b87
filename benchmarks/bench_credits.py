"""CPU per credit-paid call, against the one Ed25519 verification that it cannot avoid."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from statistics import median

import aiohttp
import uvloop
from nacl.signing import VerifyKey

from benchmarks import app, peers
from benchmarks.loads import CONNECTIONS
from benchmarks.measure import (
    LOAD_CORE,
    Result,
    gateway,
    seconds_each,
)
from benchmarks.prepared import measured, request, to_caddy
from ce_gateway_credits import wire
from ce_gateway_credits.client import NodeClient
from ce_gateway_credits.identity import Identity, receipt_message
from ce_gateway_credits.values import CREDIT

CALLS = 4000
ROUNDS = 7
PRICE = CREDIT // 10_000
LOCAL = {"listen": "127.0.0.1:0"}


def bare_verification(key: Identity) -> float:
    message = receipt_message(bytes(32), bytes(32), 1)
    return seconds_each(partial(VerifyKey(key.id).verify, message, key.sign(message)))


def paid_call(url: str, key: Identity, channel: str, host: str, cumulative: int) -> bytes:
    signature = key.sign(receipt_message(bytes.fromhex(channel), bytes.fromhex(host), cumulative))
    return request(
        url, {wire.CHANNEL: channel, wire.CUMULATIVE: cumulative, wire.SIGNATURE: signature.hex()}
    )


async def measure(folder: Path) -> list[Result]:
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(aiohttp.ClientSession())
        app_url = stack.enter_context(peers.app(folder))
        caddy = stack.enter_context(peers.caddy(folder, app_url))
        section = {"node": LOCAL | {"log": str(folder / "log.sqlite"), "block_interval": "500ms"}}
        nodes = []
        for name in ("buyer", "host"):
            node = stack.enter_context(gateway(folder / name, section, core=LOAD_CORE))
            token = (folder / name / "data" / "api.token").read_text()
            nodes.append(NodeClient(http, node.urls["node"], token))
        buyer, host = nodes
        host_id = (await host.status()).node_id
        async with asyncio.timeout(60):
            while not int((await buyer.status()).free):
                await asyncio.sleep(0.1)
            channel = await buyer.open_channel(host_id, 100 * CREDIT)
            while not await host.channels():
                await asyncio.sleep(0.1)
        settings = {
            "orchestrator": LOCAL,
            "sidecar": {"app": app_url, "price": "0.0001", "unit": "fixed"},
            "credits": {
                "node_url": host.url,
                "node_token_file": folder / "host" / "data" / "api.token",
                "credits_per_usd": "1",
            },
        }
        tested = stack.enter_context(gateway(folder / "seller", settings))
        url = f"{tested.urls['orchestrator']}/small"
        key = Identity((folder / "buyer" / "data" / "identity" / "node.key").read_bytes())

        rounds = []
        for first in range(1, (1 + ROUNDS) * CALLS, CALLS):
            counts = range(first, first + CALLS)
            calls = [paid_call(url, key, channel, host_id, n * PRICE) for n in counts]
            cost, answers = await measured(
                tested.pid, url, calls, partial(bare_verification, key), caddy
            )
            assert set(answers) == {app.SMALL}
            rounds.append(cost)
    kept, what = rounds[1:], f"credit-paid call, {CONNECTIONS} in flight: CPU"
    return [
        Result("bare Ed25519 verification: CPU", median(cost.bare for cost in kept) * 1e6, "µs"),
        Result(what, median(cost.whole for cost in kept) * 1e6, "µs"),
        Result(
            f"{what} over that", median(cost.whole / cost.bare for cost in kept), "x", at_most=6
        ),
        to_caddy(what, kept),
    ]


def run(folder: Path) -> Iterator[Result]:
    yield from uvloop.run(measure(folder))
