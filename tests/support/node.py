"""CE nodes on one log, in this process or in their own."""

import asyncio
import itertools
import json
import os
import sqlite3
import time
from contextlib import asynccontextmanager, closing
from typing import NamedTuple

import pytest

from ce_gateway_node.identity import KEY_FILE, Identity, read_identity
from ce_gateway_node.ledger import records
from ce_gateway_node.replication.file_log import MIGRATIONS
from tests.support.waiting import eventually

CREDIT = 10**18


class Answer(NamedTuple):
    status: int
    json: object
    headers: object


class Node:
    """A client of one node. `gateway` or `process` is what runs it."""

    def __init__(self, http, url, data_dir, gateway=None, process=None):
        self.http, self.url, self.data_dir = http, url, data_dir
        self.gateway, self.process = gateway, process
        self.identity = read_identity(data_dir)
        self.id = self.identity.id
        self.token_file = data_dir / "api.token"
        self.token = self.token_file.read_text().strip()

    async def call(self, method, path, body=None, headers=None, **options):
        headers = {"Authorization": f"Bearer {self.token}", **(headers or {})}
        async with self.http.request(
            method, self.url + path, json=body, headers=headers, **options
        ) as answer:
            content = await answer.json() if answer.status != 204 else None
            return Answer(answer.status, content, answer.headers)

    async def get(self, path):
        async with self.http.get(self.url + path) as answer:
            assert answer.status == 200, await answer.text()
            return await answer.json()

    async def post(self, path, body=None, headers=None):
        """The JSON of an answer that must be a success."""
        answer = await self.call("POST", path, body, headers)
        assert answer.status < 300, answer
        return answer.json

    async def amount(self, name="balance"):
        return int((await self.get("/status"))[name])

    async def funded(self, amount=1000 * CREDIT):
        """Wait until block rewards have given it this much to spend."""

        async def enough():
            return await self.amount("free") >= amount

        await eventually(enough, within=60)

    async def next_block(self):
        """Wait until everything that it has accepted is confirmed."""
        height = await self.amount("height")

        async def sealed():
            return await self.amount("height") > height

        # After a jump of the clock, a node may learn the log's time only from its next beat.
        await eventually(sealed, within=90)

    async def job(self, job_id, status):
        """The job, once its status starts with `status`."""

        async def reached():
            job = (await self.call("GET", f"/jobs/{job_id}")).json
            return job if job.get("status", "").startswith(status) else None

        return await eventually(reached, within=60)

    @asynccontextmanager
    async def stream(self, name, headers=None):
        """Yields a function that returns the next event's id and data."""
        async with self.http.get(f"{self.url}/{name}/stream", headers=headers) as answer:
            assert (answer.status, answer.content_type) == (200, "text/event-stream")

            async def event():
                text = b":"
                while text.startswith(b":"):
                    text = await asyncio.wait_for(answer.content.readuntil(b"\n\n"), 30)
                fields = dict(line.split(": ", 1) for line in text.decode().strip().split("\n"))
                return fields["id"], json.loads(fields["data"])

            yield event

    async def restart(self):
        """kill -9, and start again."""
        await self.process.kill()
        await self.process.start()
        self.url = self.process.urls["node"]


class Network:
    """Nodes that share `log`. Keywords are [node] settings; `sections` are the file's others."""

    def __init__(self, start, spawn, http, folder, log=None):
        self._start, self._spawn, self._http, self._folder = start, spawn, http, folder
        self.log = log or str(folder / "network.sqlite")
        self.defaults = {"listen": "127.0.0.1:0", "log": self.log, "block_interval": "100ms"}
        self.nodes = []
        self._serial = itertools.count()

    def _settings(self, sections, seed, settings):
        data_dir = self._folder / f"node{next(self._serial)}"
        if seed:
            (data_dir / KEY_FILE).parent.mkdir(parents=True)
            (data_dir / KEY_FILE).write_bytes(seed)
        return data_dir, {
            "data_dir": str(data_dir),
            **(sections or {}),
            "node": self.defaults | settings,
        }

    async def node(self, sections=None, seed=None, plugins=(), **settings):
        data_dir, table = self._settings(sections, seed, settings)
        gateway = await self._start(table, plugins)
        self.nodes.append(Node(self._http, gateway.urls["node"], data_dir, gateway=gateway))
        return self.nodes[-1]

    async def process(self, *arguments, sections=None, env=None, **settings):
        data_dir, table = self._settings(sections, None, settings)
        process = await self._spawn(table, *arguments, env=env)
        self.nodes.append(Node(self._http, process.urls["node"], data_dir, process=process))
        return self.nodes[-1]


class StillNetwork(Network):
    """A network whose blocks come only when a test asks, so balances hold still.

    A member of the test's own, the bank, has sealed a slot far ahead, and earns every reward.
    """

    def __init__(self, *arguments, burn_bps=100):
        super().__init__(*arguments)
        del self.defaults["block_interval"]
        self.defaults["max_stall"] = "365d"
        self.bank = Identity(os.urandom(32))
        self.height = 0
        self._nonces = itertools.count(1)
        self._slots = itertools.count(time.time_ns() // 10**10 + 10**6)
        with closing(sqlite3.connect(self.log)) as db, db:
            db.execute("PRAGMA journal_mode = WAL")
            db.execute(MIGRATIONS[0][0])
            db.execute("PRAGMA user_version = 1")
        self.id = records.NO_NETWORK
        genesis = self.record(records.Genesis(10_000, burn_bps))
        self.id = records.record_id(genesis)
        self.append(genesis)
        self._seal(1)

    def record(self, body, signer=None):
        signer = signer or self.bank
        return records.signed(signer, self.id, records.Record(signer.id, next(self._nonces), body))

    def append(self, *data, times=None):
        rows = zip(times or itertools.repeat(time.time_ns() // 10**6), data, strict=False)
        with closing(sqlite3.connect(self.log, timeout=30)) as db, db:
            db.executemany("INSERT INTO records VALUES (NULL, ?, ?)", rows)

    def records(self):
        with closing(sqlite3.connect(self.log, timeout=30)) as db:
            return [data for (data,) in db.execute("SELECT data FROM records ORDER BY position")]

    def _seal(self, blocks):
        slots = list(itertools.islice(self._slots, blocks))
        seals = [self.record(records.Seal(slot)) for slot in slots]
        self.append(*seals, times=[slot * 10_000 for slot in slots])
        self.height += blocks

    async def seal(self, blocks=1):
        """Make blocks, and wait until every node has them."""
        self._seal(blocks)
        for node in self.nodes:

            async def caught_up(node=node):
                return await node.amount("height") == self.height

            await eventually(caught_up, within=60)

    async def fund(self, node, amount=100 * CREDIT):
        self.append(self.record(records.Transfer(node.id, amount)))
        await self.seal()
        return node


@pytest.fixture
def network(start, spawn, http, tmp_path):
    return Network(start, spawn, http, tmp_path)


@pytest.fixture
def still(start, spawn, http, tmp_path):
    return StillNetwork(start, spawn, http, tmp_path)
