"""A Valkey that fails over, hides its settings, or does not sync."""

import asyncio

import pytest

from ce_gateway import ConfigError
from ce_gateway.store import StoreUnavailable
from tests.payments.conftest import Rail
from tests.support.apps import raw_app
from tests.support.valkey import DURABLE, ValkeyServer
from tests.support.waiting import eventually


async def test_after_a_failover_the_address_is_dialled_again(valkey, orchestrator, stack, tmp_path):
    options = "--replicaof", "127.0.0.1", valkey.port
    standby = ValkeyServer(tmp_path / "standby", *DURABLE, *options)
    stack.push_async_callback(standby.kill)
    await valkey.command("CONFIG", "SET", "repl-diskless-sync-delay", 0)
    await standby.start()
    primary = valkey

    async def pipe(reader, writer):
        try:
            while data := await reader.read(1 << 16):
                writer.write(data)
        finally:
            writer.close()

    async def address(client, to_client):
        server, to_server = await asyncio.open_connection("127.0.0.1", primary.port)
        await asyncio.gather(
            pipe(client, to_server), pipe(server, to_client), return_exceptions=True
        )

    url = (await stack.enter_async_context(raw_app(address))).replace("http", "valkey")
    orch = await orchestrator(sections=valkey.sections(url=url), heartbeat_ttl="1h")
    await orch.register(capacity=100)
    session = await orch.reserve()
    await orch.gateway.store.transact(lambda tx: tx.put("marks/last", b""))
    await eventually(lambda: standby.command("EXISTS", "ce-gateway:space:marks"))

    await asyncio.gather(*(orch.gateway.store.scan("marks") for _ in range(8)))

    await standby.command("REPLICAOF", "NO", "ONE")
    primary = standby
    await valkey.command("REPLICAOF", "127.0.0.1", standby.port)

    async def reserved():
        return (await orch.try_reserve()).status == 200

    async def abandoned():
        return len(await valkey.command("CLIENT LIST", "TYPE", "normal")) == 1

    await eventually(abandoned)
    await eventually(reserved)
    assert (await session.get()).status == 200


async def test_a_user_without_dangerous_commands_is_enough(valkey, orchestrator, caplog):
    await valkey.command("ACL", "SETUSER", "gw", "on", ">sesame", "~*", "+@all", "-@dangerous")
    sections = valkey.sections(username="gw", password="sesame")
    orch = await orchestrator(Rail(), sections=sections)
    await orch.register(price_info={"price": 0})
    assert (await (await orch.reserve()).get()).status == 200
    assert "+info and +config|get" in caplog.text


@pytest.mark.parametrize("setting", [("appendfsync", "everysec"), ("appendonly", "no")])
async def test_payments_need_a_valkey_that_syncs_each_write(valkey, orchestrator, setting):
    await valkey.command("CONFIG", "SET", *setting)
    with pytest.raises(ConfigError, match=r"appendfsync always.*cluster.allow_lost_payments"):
        await orchestrator(Rail(), sections=valkey.sections())
    free = await orchestrator(sections=valkey.sections())
    knowing = await orchestrator(Rail(), sections=valkey.sections(allow_lost_payments=True))
    assert (free.gateway.store.fault, knowing.gateway.store.fault) == (None, None)


async def test_a_valkey_that_stops_syncing_is_not_written_to(valkey, orchestrator, monkeypatch):
    monkeypatch.setattr("ce_gateway_valkey.replica.CHECK_SECONDS", 0.05)
    store = (await orchestrator(Rail(), sections=valkey.sections(timeout="2s"))).gateway.store
    await valkey.command("CONFIG", "SET", "appendfsync", "everysec")
    assert "does not sync each write" in await eventually(lambda: store.fault)
    with pytest.raises(StoreUnavailable):
        await store.sync()
    await valkey.command("CONFIG", "SET", "appendfsync", "always")
    await eventually(lambda: store.fault is None)
