"""The CE node: transfers against bare signatures, and whether a long chain slows it down."""

import asyncio
import os
import signal
import sqlite3
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.measure import Result, cpu_seconds, gateway
from ce_gateway.commands import run_async
from ce_gateway.settings import Address
from ce_gateway_node.identity import Identity, ensure_identity, receipt_message, signed_by
from ce_gateway_node.ledger import records
from ce_gateway_node.replication.file_log import FileLog

TRANSFERS, CONNECTIONS = 10_000, 64
SIZES = (10_000, 100_000)
BLOCK_TRANSACTIONS, RECIPIENTS = 50, 1000


def run(folder: Path) -> Iterator[Result]:
    yield from _transfers(folder / "transfers")
    yield from _growth(folder)


def _settings(folder: Path) -> dict[str, object]:
    return {"data_dir": str(folder), "node": {"listen": "127.0.0.1:0"}}


def _address(url: str) -> Address:
    return Address.parse(url.removeprefix("http://"))


def _get(connection: HTTPConnection, path: str) -> Any:
    connection.request("GET", path)
    answer = connection.getresponse()
    if answer.status != 200:
        raise RuntimeError(f"{path} answered {answer.status}")
    return msgspec.json.decode(answer.read())


def _write_chain(folder: Path, transactions: int) -> Identity:
    """A log of past blocks, each with a channel paid and transfers to many recipients."""
    folder.mkdir()
    node, host, path = ensure_identity(folder), Identity(os.urandom(32)), folder / "network.sqlite"
    rows: list[tuple[int, bytes]] = []
    network = records.NO_NETWORK

    def add(slot: int, body: records.AnyBody, signer: Identity = node) -> str:
        data = records.signed(signer, network, records.Record(signer.id, len(rows) + 1, body))
        rows.append((slot * 10_000, data))
        return records.record_id(data)

    network = add(0, records.Genesis(10_000, 100))
    add(0, records.Seal(0))
    for slot in range(1, transactions // BLOCK_TRANSACTIONS + 1):
        channel = add(slot, records.ChannelOpen(host.id, 100, 0))
        receipt = node.sign(receipt_message(channel, host.id, 100))
        add(slot, records.ChannelClose(channel, 100, receipt.hex()), host)
        for _ in range(BLOCK_TRANSACTIONS - 3):
            add(slot, records.Transfer(f"{len(rows) % RECIPIENTS:064x}", 1))
        add(slot, records.Seal(slot))

    async def create() -> None:
        await (await FileLog.open(path)).close()

    run_async(create())
    with closing(sqlite3.connect(path)) as db, db:
        db.executemany("INSERT INTO records VALUES (NULL, ?, ?)", rows)
    return node


def _signatures_a_second() -> float:
    identity, message, rounds = Identity(os.urandom(32)), os.urandom(256), 3000
    began = time.process_time()
    for _ in range(rounds):
        if not signed_by(identity.id, message, identity.sign(message)):
            raise RuntimeError("a signature did not verify")
    return rounds / (time.process_time() - began)


async def _pay(address: Address, token: str, count: int) -> None:
    body = f'{{"to": "{"ab" * 32}", "amount": "1"}}'
    request = (
        f"POST /transfer HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}"
    ).encode()
    left = iter(range(count))

    async def client() -> None:
        reader, writer = await asyncio.open_connection(*address)
        with closing(writer):
            for _ in left:
                writer.write(request)
                if not (answer := await reader.readuntil(b"}")).startswith(b"HTTP/1.1 201"):
                    raise RuntimeError(f"a transfer was refused: {answer!r}")

    await asyncio.gather(*(client() for _ in range(CONNECTIONS)))


def _transfers(folder: Path) -> Iterator[Result]:
    token = _write_chain(folder, 0).key.api_token()
    with gateway(folder, _settings(folder)) as node:
        address = _address(node.urls["node"])
        began, used = time.perf_counter(), cpu_seconds(node.pid)
        run_async(_pay(address, token, TRANSFERS))
        with closing(HTTPConnection(*address)) as connection:
            # This read waits for the history to be written, so that work is counted too.
            _get(connection, f"/history/{'ab' * 32}")
            seconds, cpu = time.perf_counter() - began, cpu_seconds(node.pid) - used
            status = _get(connection, "/status")
    if int(status["circulating_supply"]) - int(status["balance"]) != TRANSFERS:
        raise RuntimeError("the transfers did not all move money")
    bare = _signatures_a_second()
    yield Result(
        f"durable transfers over HTTP, {CONNECTIONS} connections", TRANSFERS / seconds, "/s"
    )
    yield Result("bare Ed25519 sign plus verify", bare, "/s")
    yield Result("transfers a second, to bare sign plus verify", TRANSFERS / seconds / bare, "x")
    yield Result("the same, by the node's CPU time", TRANSFERS / cpu / bare, "x")


def _medians(trials: list[Callable[[], object]], rounds: int) -> list[float]:
    """Interleaved, so that a noisy moment falls on each alike."""
    times: list[list[float]] = [[] for _ in trials]
    for _ in range(rounds):
        for trial, taken in zip(trials, times, strict=True):
            began = time.perf_counter()
            trial()
            taken.append(time.perf_counter() - began)
    return [statistics.median(taken) for taken in times]


def _compared(name: str, seconds: list[float]) -> Iterator[Result]:
    small, large = seconds
    yield Result(f"{name} at {SIZES[1]:,} transactions", large * 1000, "ms")
    yield Result(f"{name}, to its time at {SIZES[0]:,}", large / small, "x", at_most=2)


def _growth(folder: Path) -> Iterator[Result]:
    folders = [folder / str(size) for size in SIZES]
    ids = [_write_chain(each, size).id for each, size in zip(folders, SIZES, strict=True)]
    with ExitStack() as stack:
        reads: dict[str, list[Callable[[], object]]] = {"status": [], "history": [], "paging": []}
        for each, id_, size in zip(folders, ids, SIZES, strict=True):
            node = stack.enter_context(gateway(each, _settings(each)))
            connection = stack.enter_context(closing(HTTPConnection(*_address(node.urls["node"]))))
            blocks = size // BLOCK_TRANSACTIONS
            paths = ("/status", f"/history/{id_}", f"/transactions/{id_}?before={blocks // 2}")
            _, history, page = (_get(connection, path) for path in paths)
            if history["jobs_paid"] != blocks or len(page) != 100:
                raise RuntimeError("the node did not replay the whole log")
            # It would go idle while the next node replays, and it reopens at its next use.
            connection.close()
            for trials, path in zip(reads.values(), paths, strict=True):
                trials.append(partial(_get, connection, path))
        for name, trials in reads.items():
            yield from _compared(name, _medians(trials, 200))

    def restart(each: Path) -> None:
        with gateway(each, _settings(each)) as node:
            os.kill(node.pid, signal.SIGKILL)

    yield from _compared("restart", _medians([partial(restart, each) for each in folders], 3))
