"""Server-sent events. An event's id is its position in the log, the same on every node."""

import asyncio
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from sqlite3 import Connection
from typing import Any

from aiohttp import web
from msgspec.json import encode
from msgspec.structs import astuple

from ce_gateway import Refusal
from ce_gateway.metrics import Metrics
from ce_gateway_node.ledger.facts import Block, Fact, Transaction
from ce_gateway_node.ledger.records import Entry, Signal
from ce_gateway_node.ledger.signals import rendered
from ce_gateway_node.replication.database import NodeDatabase

MAX_SUBSCRIBERS = 1024
MAX_BACKLOG = 1 << 20
_PAGE = 100


def _block(
    index: int, hash_: str, prev_hash: str, timestamp: int, miner: str, tx_count: int
) -> bytes:
    fields = {"index": index, "hash": hash_, "prev_hash": prev_hash, "timestamp": timestamp}
    return encode(fields | {"miner": miner, "tx_count": tx_count, "nonce": 0})


def _transaction(id_: str, origin: str, kind: str, amount: object) -> bytes:
    return encode({"id": id_, "origin": origin, "kind": kind, "amount": str(amount)})


#: Each stream's table has its name: these are the columns, and what renders them.
_SOURCES: dict[str, tuple[str, Callable[..., bytes]]] = {
    "blocks": ("height, hash, prev_hash, timestamp, miner, tx_count", _block),
    "transactions": ("id, origin, kind, amount", _transaction),
    "signals": ("value", bytes),
}


def _event(position: int, data: bytes) -> bytes:
    return b"id: %d\ndata: %b\n\n" % (position, data)


class _Subscriber:
    """One open stream, and the events that it has yet to be sent."""

    def __init__(self, request: web.BaseRequest, after: int) -> None:
        self.request = request
        self.after = after
        self.backlog = bytearray()
        self.woken = asyncio.Event()


class Streams:
    """The subscribers to blocks, transactions and signals."""

    def __init__(self, database: NodeDatabase, keep_alive: float, metrics: Metrics) -> None:
        self._database = database
        self._keep_alive = keep_alive
        self._subscribers: dict[str, set[_Subscriber]] = {name: set() for name in _SOURCES}
        self._open = metrics.gauge("node_stream_subscribers", "Open streams.", ("stream",))
        self._dropped = metrics.counter(
            "node_stream_drops_total", "Subscribers dropped for falling behind.", ("stream",)
        )

    def observe(self, entry: Entry, facts: list[Fact]) -> None:
        at, record = entry.position, entry.record
        if isinstance(record.body, Signal):
            self._publish("signals", at, rendered, record.signer, record.body)
        for f in facts:
            if isinstance(f, Transaction):
                self._publish("transactions", at, _transaction, f.id, f.origin, f.kind, f.amount)
            elif isinstance(f, Block):
                self._publish("blocks", at, _block, *astuple(f)[1:])

    async def serve(
        self, name: str, request: web.BaseRequest, headers: Mapping[str, str]
    ) -> web.StreamResponse:
        seen = request.headers.get("Last-Event-ID", "").strip()
        now = self._database.position
        if not re.fullmatch(r"[0-9]{0,18}", seen):
            raise Refusal(400, "Last-Event-ID must be the id of an event", reason="bad_field")
        if sum(map(len, self._subscribers.values())) >= MAX_SUBSCRIBERS:
            raise Refusal(503, f"a node serves at most {MAX_SUBSCRIBERS} streams", reason="busy")
        response = web.StreamResponse(headers={"Cache-Control": "no-cache", **headers})
        response.content_type = "text/event-stream"
        if request.method == "HEAD":
            return response
        subscriber = _Subscriber(request, int(seen or now))
        self._subscribers[name].add(subscriber)
        self._open.labels(name).value += 1
        try:
            await response.prepare(request)
            after = subscriber.after
            while after < now and (missed := await self._missed(name, after, now)):
                await response.write(b"".join(_event(*each) for each in missed))
                after = missed[-1][0]
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._keep_alive):
                        await subscriber.woken.wait()
                subscriber.woken.clear()
                events, subscriber.backlog = subscriber.backlog, bytearray()
                await response.write(events or b": keep-alive\n\n")
        finally:
            self._subscribers[name].discard(subscriber)
            self._open.labels(name).value -= 1

    async def _missed(self, name: str, after: int, until: int) -> list[tuple[int, bytes]]:
        columns, render = _SOURCES[name]
        query = f"""SELECT position, {columns} FROM {name}
            WHERE position > ? AND position <= ? ORDER BY position LIMIT {_PAGE}"""

        def read(db: Connection) -> list[tuple[int, bytes]]:
            return [(at, render(*row)) for at, *row in db.execute(query, (after, until))]

        return await self._database.read(read)

    def _publish(self, name: str, at: int, render: Callable[..., bytes], *values: Any) -> None:
        subscribers = self._subscribers[name]
        if not subscribers:
            return
        event = _event(at, render(*values))
        for subscriber in [each for each in subscribers if at > each.after]:
            subscriber.backlog += event
            subscriber.woken.set()
            if len(subscriber.backlog) > MAX_BACKLOG:
                subscribers.discard(subscriber)
                self._dropped.labels(name).value += 1
                if transport := subscriber.request.transport:
                    transport.abort()
