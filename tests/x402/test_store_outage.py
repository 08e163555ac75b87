"""A store that fails while the facilitator settles."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from ce_gateway.payments import open_attempts
from ce_gateway.store.local import FILE, RETRY_SECONDS
from tests.support.admin import Operator
from tests.support.books import all_balances, charges, settled_books
from tests.support.valkey import DURABLE, ValkeyServer
from tests.support.waiting import eventually
from tests.x402.parties import PRICE, refusal


class SqliteFile:
    """Refuses writes from `kill` to `start`, as a full disk would."""

    def __init__(self, data_dir):
        self.data_dir = data_dir

    def sections(self):
        return {"data_dir": str(self.data_dir)}

    async def kill(self):
        await self._run(
            "CREATE TRIGGER outage BEFORE INSERT ON entries BEGIN SELECT RAISE(ABORT, 'full'); END"
        )

    async def start(self):
        await self._run("DROP TRIGGER outage")

    async def _run(self, statement):
        def run():
            with closing(sqlite3.connect(self.data_dir / FILE, isolation_level=None)) as db:
                db.execute(statement)

        await asyncio.to_thread(run)


@pytest.fixture(params=["sqlite", "valkey"])
async def store(request, stack, tmp_path):
    if request.param == "sqlite":
        return SqliteFile(tmp_path / "sqlite")
    server = ValkeyServer(tmp_path / "valkey", *DURABLE)
    stack.push_async_callback(server.kill)
    return await server.start()


async def test_money_that_arrives_while_the_store_is_down_pays_for_the_next_call(
    seller, store, facilitator, payer, http, caplog
):
    async def settles_as_the_store_fails(request):
        await store.kill()
        return await facilitator.settled(request)

    facilitator.settle, who = settles_as_the_store_fails, ("x402", payer.address.lower())
    gateway, proof = await seller(sections=store.sections()), payer.headers()
    assert refusal(await http.get(gateway.url, headers=proof)) == (503, "collection_unknown")
    (transaction,) = facilitator.transactions
    assert any(transaction in r.getMessage() for r in caplog.records if r.levelname == "ERROR")

    # The outage outlasts several tries, and none of them may count twice.
    await asyncio.sleep(3 * RETRY_SECONDS)
    facilitator.settle = facilitator.settled
    await store.start()
    await eventually(lambda: gateway.store.fault is None)

    async def is_credited():
        return (await all_balances(gateway.store))[who].paid_in

    await eventually(is_credited)
    balance = (await settled_books(gateway))[who]
    assert (balance.paid_in, balance.available, balance.charged) == (PRICE, PRICE, 0)
    assert await open_attempts(gateway.store, "x402") == []
    assert (await Operator.of(gateway, http).get("x402/unknown"))["unknown"] == []
    assert refusal(await http.get(gateway.url, headers=proof)) == (409, "replay")

    response = await http.get(gateway.url, headers=payer.headers())
    assert (response.status, "PAYMENT-RESPONSE" in response.headers) == (200, False)
    balance = (await settled_books(gateway))[who]
    assert (balance.paid_in, balance.available, balance.charged) == (PRICE, 0, PRICE)
    assert [each["reference"] for each in await charges(gateway.store, "receipt")] == [transaction]
    assert len(facilitator.asked["settle"]) == 1
