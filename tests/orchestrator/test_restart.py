"""One process, killed and started again on the same data_dir."""

import asyncio
import signal
import sqlite3
from contextlib import closing, suppress

import aiohttp
import pytest

from ce_gateway import hookimpl
from ce_gateway.livepeer.session import decode_record
from ce_gateway.payments import ledger
from tests.support.orchestrator import BOOTSTRAP, Orchestrator
from tests.support.process import run_command
from tests.support.programs import EXAMPLES, free_port
from tests.support.sdk import sdk_script
from tests.support.waiting import eventually

PREPAID = {"X-Prepaid-Key": "key"}
LIVE = {"price": "36", "unit": "hour"}
#: What the prepaid example credits for a payment: ten seconds.
PAYMENT = 10 * 10**6
ENV = {
    "CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": BOOTSTRAP,
    "CE_GATEWAY_PREPAID__BALANCES": "key 100000000",
}


@pytest.fixture
def durable(spawn, http, app):
    async def durable(**settings):
        settings |= {"listen": f"127.0.0.1:{free_port()}", "runner_grants": ["127.0.0.1"]}
        plugins = {"paths": [EXAMPLES / "prepaid.py"]}
        sections = {"orchestrator": settings, "plugins": plugins, "shutdown_timeout": "100ms"}
        process = await spawn(sections, env=ENV)
        return process, Orchestrator(process.urls, http, app)

    return durable


def stored(process, key):
    with closing(sqlite3.connect(process.folder / "data/state.sqlite")) as db:
        return db.execute("SELECT value FROM entries WHERE key = ?", [key]).fetchone()[0]


async def test_urls_credentials_and_numbering_outlive_a_kill(durable, http):
    process, orch = await durable(session_proxy_grants=["127.0.0.1"])
    runner = await orch.register(proxy=True, capacity=2)
    session, stopped = await orch.reserve(), await orch.reserve()
    await stopped.stop()
    await orch.reserve()
    channel, proxy = await session.channel(), await (await session.callback("proxy")).json()
    for index in range(3):
        await http.post(f"{channel}/{index}", data=b"old")
    last_event = int(await (await http.get(f"{runner['o2r']['url']}/next")).text())

    await process.kill()
    await process.start()
    assert [(await http.get(url)).status for url in (session.app_url, proxy["url"])] == [200, 200]
    assert await session.channel() == channel
    assert await stopped.end_reason() == "client_stop"
    assert (await orch.try_reserve()).status == 503
    beat = await orch.heartbeat(runner["heartbeat_secret"], proxy=True, capacity=2)
    assert session.session_id in (await beat.json())["session_ids"]
    assert await (await http.get(f"{channel}/next")).text() == "3"
    assert (await http.get(f"{channel}/2")).status == 470
    await http.post(f"{channel}/3", data=b"new")
    assert await (await http.get(f"{channel}/3")).read() == b"new"
    await session.stop()
    event = await http.get(f"{runner['o2r']['url']}/{last_event}")
    assert int(event.headers["Lp-Trickle-Seq"]) >= last_event
    assert (await event.json())["session"] == session.session_id


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=lambda stop: stop.name)
async def test_the_sdks_trickle_reader_carries_on_or_subscribes_again(durable, http, stack, stop):
    async def reader(**options):
        script = await stack.enter_async_context(sdk_script("reader", url=channel, **options))
        assert await script.next() == "subscribed"
        return script

    async def waiting(count):
        async def counted():
            return await orch.metric("http_requests_in_flight", operation="trickle") == count

        await eventually(counted)

    process, orch = await durable(heartbeat_ttl="1h")
    await orch.register()
    session = await orch.reserve()
    channel = await session.channel()
    # By default it tries for two seconds, which a start on a busy machine can outlast.
    patient = await reader(max_retries=200)
    await http.post(f"{channel}/0", data=b"before")
    assert await patient.next() == [0, "before"]
    await waiting(1)

    await process.kill(stop)
    await process.start()
    orch.admin_url = process.urls["admin"]
    returning = await reader()
    await waiting(2)
    await http.post(f"{channel}/1", data=b"after")
    assert [await patient.next(), await returning.next()] == [[1, "after"]] * 2
    await session.stop()
    assert [await patient.next(), await returning.next()] == [None, None]


async def test_downtime_is_neither_debited_nor_counted_against_a_ttl(durable, http):
    process, orch = await durable(heartbeat_ttl="8s", session_idle_timeout="8s")
    await orch.register(price_info=LIVE)
    session = await orch.reserve(headers=PREPAID)
    await process.kill()
    await asyncio.sleep(11)
    await process.start()
    await asyncio.sleep(0.5)
    assert await session.end_reason() is None
    assert (await http.post(f"{session.control_url}/payment", headers=PREPAID)).status == 200
    await session.stop()
    record = decode_record(stored(process, f"session/{session.session_id}"))
    assert record.sale.held == 2 * PAYMENT and record.charged < PAYMENT // 2


async def test_a_slow_start_is_downtime_too(start):
    seen = []

    class Slow:
        @hookimpl
        async def startup(self, gateway):
            await asyncio.sleep(0.1)
            seen.append(gateway.clock.now())

    await start({"orchestrator": {"listen": "127.0.0.1:0"}}, [Slow()])
    assert seen == [0]


async def test_a_kill_amid_payments_loses_none_that_was_acknowledged(durable, http):
    process, orch = await durable()
    await orch.register(price_info=LIVE)
    session = await orch.reserve(headers=PREPAID)
    sent = acknowledged = 1

    async def pay():
        nonlocal sent, acknowledged
        with suppress(aiohttp.ClientError):
            while True:
                sent += 1
                answer = await http.post(f"{session.control_url}/payment", headers=PREPAID)
                acknowledged += answer.status == 200

    for goal in 100, 300:
        payers = asyncio.gather(*(pay() for _ in range(20)))
        await eventually(lambda goal=goal: acknowledged > goal)
        await process.kill()
        await payers
        await process.start()
        credited = decode_record(stored(process, f"session/{session.session_id}")).sale.held
        assert acknowledged <= credited / PAYMENT <= sent
        payer = decode_record(stored(process, f"session/{session.session_id}")).sale.payer
        balance = ledger.decode_balance(stored(process, ledger.balance_key("prepaid", payer)))
        assert balance == ledger.Balance(paid_in=credited, held=credited, holds=1)


async def test_a_metered_call_that_died_with_the_process_frees_its_slot(durable):
    process, orch = await durable()
    await orch.register(mode="single-shot", price_info=LIVE)
    held = await orch.call("/events", headers=PREPAID)
    assert (held.status, (await orch.call(headers=PREPAID)).status) == (200, 503)
    await process.kill()
    await process.start()

    async def served():
        return (await orch.call(headers=PREPAID)).status == 200

    await eventually(served)
    assert "ended: gateway_lost" in process.log


async def test_a_backup_of_a_running_gateway_restores_its_sessions(durable, tmp_path):
    process, orch = await durable()
    await orch.register()
    session, data = await orch.reserve(), process.folder / "data"
    with closing(sqlite3.connect(data / "state.sqlite")) as db:
        db.execute("VACUUM INTO ?", [str(tmp_path / "backup")])
    await process.kill()
    for file in data.glob("state.sqlite*"):
        file.unlink()
    (tmp_path / "backup").rename(data / "state.sqlite")
    await process.start()
    assert (await session.get()).status == 200


async def test_a_second_process_on_the_same_data_dir_is_refused(durable):
    process, orch = await durable()
    elsewhere = ENV | {"CE_GATEWAY_ORCHESTRATOR__LISTEN": "127.0.0.1:0"}
    status, _, err = await run_command("run", "--config", process.file, env=elsewhere)
    assert status == 2 and "another ce-gateway is using" in err and "Traceback" not in err
    await orch.register()


async def test_a_free_single_shot_call_writes_nothing(start, app, http):
    gateway = await start({"sidecar": {"app": app.url}, "orchestrator": {"listen": "127.0.0.1:0"}})
    for _ in range(20):
        assert (await http.get(gateway.urls["orchestrator"])).status == 200
    await asyncio.sleep(1.2)
    assert [file.name for file in gateway.config.core.data_dir.iterdir()] == ["admin.token"]
