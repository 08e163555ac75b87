"""CPU per credit-paid call, against the one Ed25519 verification that it cannot avoid."""

import asyncio
import os
import sys
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

import aiohttp
import uvloop
from nacl.signing import VerifyKey

from benchmarks import app
from benchmarks.measure import (
    LOAD_CORE,
    TESTED_CORE,
    Result,
    cpu_seconds,
    free_port,
    gateway,
    running,
)
from ce_gateway_credits import wire
from ce_gateway_credits.client import NodeClient
from ce_gateway_credits.identity import Identity, receipt_message
from ce_gateway_credits.values import CREDIT

IN_FLIGHT = 64
CALLS = 4000
ROUNDS = 5
PRICE = CREDIT // 10_000
LOCAL = {"listen": "127.0.0.1:0"}


def bare_seconds(key: Identity, repeats: int = 2000) -> float:
    message = receipt_message(bytes(32), bytes(32), 1)
    signature, public = key.sign(message), VerifyKey(key.id)
    os.sched_setaffinity(0, {TESTED_CORE})
    try:
        began = time.thread_time()
        for _ in range(repeats):
            public.verify(message, signature)
        return (time.thread_time() - began) / repeats
    finally:
        os.sched_setaffinity(0, {LOAD_CORE})


def paid_request(key: Identity, channel: str, host: str, cumulative: int) -> bytes:
    signature = key.sign(receipt_message(bytes.fromhex(channel), bytes.fromhex(host), cumulative))
    return (
        f"GET /small HTTP/1.1\r\nHost: bench\r\n{wire.CHANNEL}: {channel}\r\n"
        f"{wire.CUMULATIVE}: {cumulative}\r\n{wire.SIGNATURE}: {signature.hex()}\r\n\r\n"
    ).encode()


async def send(port: int, requests: Iterator[bytes]) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for request in requests:
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200") or await reader.readexactly(1024) != app.SMALL:
            raise RuntimeError(f"a paid call got {head!r}")
    writer.close()


async def measure(folder: Path) -> list[Result]:
    async with AsyncExitStack() as stack:
        http, app_port = await stack.enter_async_context(aiohttp.ClientSession()), free_port()
        command = [sys.executable, "-m", "benchmarks.app", app_port]
        stack.enter_context(running(command, folder / "app.log", LOAD_CORE))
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
            "sidecar": {"app": f"http://127.0.0.1:{app_port}", "price": "0.0001", "unit": "fixed"},
            "credits": {
                "node_url": host.url,
                "node_token_file": folder / "host" / "data" / "api.token",
                "credits_per_usd": "1",
            },
        }
        tested = stack.enter_context(gateway(folder / "seller", settings))
        port = int(tested.urls["orchestrator"].rpartition(":")[2])
        key = Identity((folder / "buyer" / "data" / "identity" / "node.key").read_bytes())

        rounds = []
        for first in range(1, (1 + ROUNDS) * CALLS, CALLS):
            counts = range(first, first + CALLS)
            requests = iter([paid_request(key, channel, host_id, n * PRICE) for n in counts])
            bare, before = bare_seconds(key), cpu_seconds(tested.pid)
            await asyncio.gather(*(send(port, requests) for _ in range(IN_FLIGHT)))
            rounds.append(((cpu_seconds(tested.pid) - before) / CALLS, bare))
    kept, what = rounds[1:], f"credit-paid call, {IN_FLIGHT} in flight: CPU"
    return [
        Result("bare Ed25519 verification: CPU", median(bare for _, bare in kept) * 1e6, "us"),
        Result(what, median(cpu for cpu, _ in kept) * 1e6, "us"),
        Result(f"{what} over that", median(cpu / bare for cpu, bare in kept), "x", at_most=6),
    ]


def run(folder: Path) -> Iterator[Result]:
    yield from uvloop.run(measure(folder))
