"""One suite for both logs, then what is particular to each."""

import asyncio
import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

import aiohttp
import msgspec
import pytest

from ce_gateway import ConfigError
from ce_gateway.gateway import Gateway, load_config
from ce_gateway_kafka.broker import Broker
from ce_gateway_node.identity import Identity, settlement_message
from ce_gateway_node.ledger import records
from ce_gateway_node.replication.file_log import FileLog
from ce_gateway_node.replication.kafka_log import KafkaLog
from ce_gateway_node.replication.shared_log import LogUnavailable
from tests.support.kafka import PASSWORD, USERNAME, kafka  # noqa: F401
from tests.support.node import CREDIT, Network
from tests.support.podman import IMAGE
from tests.support.waiting import eventually

NOBODY = "ab" * 32
on_kafka = pytest.mark.xdist_group("kafka")


@pytest.fixture
def on_topic(kafka, start, spawn, http, tmp_path):  # noqa: F811
    network = Network(start, spawn, http, tmp_path, f"{kafka.url}/{uuid.uuid4().hex}")
    network.defaults["block_interval"] = "300ms"
    return network


@pytest.fixture(params=["network", pytest.param("on_topic", marks=on_kafka)])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def open_log(either, stack):
    async def open_log():
        url, _, topic = either.log.rpartition("/")
        opening = (
            KafkaLog.open(Broker.parse(url), topic)
            if "://" in url
            else FileLog.open(Path(either.log))
        )
        stack.push_async_callback((log := await opening).close)
        return log

    return open_log


async def everything(log):
    found, last = [], await log.last()
    while not found or found[-1].position < last:
        found += await log.read(found[-1].position + 1 if found else 0)
    return found


async def same_tip(nodes):
    async def agreed():
        tips = await asyncio.gather(*(node.get("/beacon") for node in nodes))
        return all(tip == tips[0] for tip in tips) and tips[0]

    return await eventually(agreed, within=60)


async def received(node):
    await node.next_block()
    rows, cursor = [], ""
    while page := await node.get(f"/transactions/{NOBODY}?limit=500{cursor}"):
        rows, cursor = rows + page, f"&before={page[-1]['height']}"
    return [row["tx_id"] for row in rows]


async def test_writers_share_one_order_stamped_by_the_log(open_log):
    one, two = await asyncio.gather(open_log(), open_log())
    assert await one.last() == -1
    batches = [[b"%c%d" % (name, n) for n in range(400)] for name in b"ab"]
    await asyncio.gather(one.append(batches[0]), two.append(batches[1]))
    found = await everything(one)
    assert found == await everything(two)
    assert [[each.data for each in found if each.data[0] == name] for name in b"ab"] == batches
    assert all(abs(each.time_ms / 1000 - time.time()) < 120 for each in found)
    assert (await one.read(found[700].position))[0] == found[700]
    assert await one.read(found[-1].position + 1) == []


async def test_every_node_skips_bad_records_alike(either, open_log):
    log = await open_log()
    await log.append([b"junk before the network is founded"])
    one, two = await either.node(), await either.node()
    await one.funded()
    sent = (await one.post("/transfer", {"to": NOBODY, "amount": 5}))["tx_id"]
    written = await everything(log)
    (copy,) = [each.data for each in written if records.record_id(each.data) == sent]
    network, stranger = records.record_id(written[1].data), Identity(os.urandom(32))
    theft = records.Record(one.id, 2**63 - 1, records.Transfer(NOBODY, 1))

    def strange(nonce, body):
        body = msgspec.Raw(body) if isinstance(body, bytes) else body
        return records.signed(stranger, network, records.Record(stranger.id, nonce, body))

    await log.append(
        [
            *(b"", b"\x01", os.urandom(300), b"\x02" + copy[1:], copy, copy + b" "),
            records.signed(stranger, network, theft),
            records.signed(one.identity, "11" * 32, theft),
            strange(1, records.Transfer(NOBODY, 1)),
            strange(2, records.Transfer(NOBODY, -1)),
            strange(3, records.Genesis(5, 0)),
            strange(4, records.Seal(2**70)),
            strange(5, records.Signal(None, [], b"", records.BurnProof(sent, 2**200, 0, sent), 0)),
            strange(6, records.Signal(None, [], b"", None, 0)),
            strange(7, b'{"type": "UptimeReward", "amount": 1}'),
            strange(8, b'{"x":' + b"[" * 50_000 + b"]" * 50_000 + b"}"),
        ]
    )
    later = (await one.post("/transfer", {"to": NOBODY, "amount": 6}))["tx_id"]
    await one.next_block()
    for node in (one, two, await either.node()):
        assert await received(node) == [later, sent]
    await same_tip(either.nodes)


async def test_the_first_record_fixes_the_networks_rules(either):
    await either.node(burn_bps=8000)
    with pytest.raises(ConfigError, match=r"node\.burn_bps: .* founded with 8000"):
        await either.node(burn_bps=100)
    with pytest.raises(ConfigError, match=r"node\.block_interval: .* founded with \d00ms"):
        await either.node(block_interval="10s")
    del either.defaults["block_interval"]
    await (await either.node()).funded()


async def test_all_that_was_acknowledged_survives_kill_9_and_retries_pay_once(either):
    node = await either.process()
    await node.funded()
    work = {"image": "a", "cpu_cores": 1, "mem_mb": 8, "duration_secs": 1, "bid": CREDIT}
    await node.post("/jobs/bid", work)
    jobs, nonce = (
        await node.get("/jobs"),
        (await node.post("/signals/send", {"to": NOBODY}))["nonce"],
    )
    tried, acknowledged = [], {}

    async def pay(key):
        body = {"to": NOBODY, "amount": 1}
        return (await node.post("/transfer", body, {"Idempotency-Key": key}))["tx_id"]

    async def keep_paying():
        with suppress(aiohttp.ClientError):
            while len(tried) < 2000:
                tried.append(key := uuid.uuid4().hex)
                acknowledged[key] = await pay(key)

    payers = asyncio.gather(*(keep_paying() for _ in range(8)))
    await eventually(lambda: len(acknowledged) > 40)
    await node.process.kill()
    await payers
    await node.restart()
    retried = dict(zip(tried, await asyncio.gather(*map(pay, tried)), strict=True))
    assert acknowledged.items() <= retried.items()
    assert sorted(await received(node)) == sorted(set(retried.values()))
    assert len(set(retried.values())) == len(tried)
    status = await node.get("/status")
    assert int(status["balance"]) == int(status["circulating_supply"]) - len(tried)
    assert int(status["free"]) == int(status["balance"]) - CREDIT
    assert await node.get("/jobs") == jobs
    assert (await node.post("/signals/send", {"to": NOBODY}))["nonce"] > nonce


async def test_a_node_refuses_a_log_that_is_not_the_one_it_followed(tmp_path):
    def on(log):
        node = {"listen": "127.0.0.1:0", "log": str(tmp_path / log)}
        return Gateway(load_config(None, {"data_dir": str(tmp_path / "data"), "node": node}))

    async with on("first"):
        pass
    with pytest.raises(ConfigError, match="not the log that the node has followed"):
        await on("second").__aenter__()
    async with on("first") as gateway:
        assert not any(gateway.faults().values())


@pytest.mark.parametrize("landed", [False, True])
async def test_an_append_of_unknown_fate_is_a_503_and_its_retry_pays_once(
    network, monkeypatch, landed
):
    node = await network.node()
    await node.funded()
    append = FileLog.append

    async def faulty(log, batch):
        if not any(b"Transfer" in record for record in batch):
            return await append(log, batch)
        monkeypatch.undo()
        if landed:
            await append(log, batch)
        raise LogUnavailable("no answer")

    monkeypatch.setattr(FileLog, "append", faulty)
    call = ("/transfer", {"to": NOBODY, "amount": 1}, {"Idempotency-Key": "k"})
    assert (await node.call("POST", *call)).status == (201 if landed else 503)
    assert [(await node.post(*call))["tx_id"]] == await received(node)


@on_kafka
@pytest.mark.timeout(300)
async def test_three_nodes_reach_one_tip_after_a_kill_and_a_broker_restart(on_topic, kafka):  # noqa: F811
    one = await on_topic.node(log_timeout="5s")
    two, three = await on_topic.node(), await on_topic.process()
    await one.funded()
    body, key = {"to": NOBODY, "amount": 1}, {"Idempotency-Key": "during"}
    sent = [(await one.post("/transfer", body))["tx_id"]]
    await three.process.kill()
    sent.append((await one.post("/transfer", body))["tx_id"])

    kafka.stop()
    assert (await one.call("POST", "/transfer", body, key)).status == 503
    assert "log" in one.gateway.faults()["node"]
    height = await one.amount("height")
    await kafka.start()

    async def retried():
        return (await one.call("POST", "/transfer", body, key)).json.get("tx_id")

    sent.append(await eventually(retried, within=60))
    await three.restart()
    for node in (one, two, three):
        assert await received(node) == sent[::-1]
    assert (await same_tip([one, two, three]))["height"] > height
    await eventually(lambda: not one.gateway.faults()["node"], within=60)


@on_kafka
async def test_jobs_are_bid_for_deployed_killed_and_paid_over_kafka(on_topic, podman):
    payer = await on_topic.node()
    await payer.funded()
    host = await on_topic.node(**podman.hosting, roots=[payer.id], heartbeat_interval="200ms")
    work = {"image": IMAGE, "cpu_cores": 1, "mem_mb": 64, "duration_secs": 600, "bid": CREDIT}

    job = (await payer.post("/jobs/bid", work))["job_id"]
    assert (await payer.job(job, "awaiting_settlement"))["host"] == host.id
    signature = payer.identity.sign(settlement_message(job, host.id, 1000))
    await host.post(f"/jobs/{job}/settle", {"cost": 1000, "payer_sig": signature.hex()})

    deployment = work | {"node_id": host.id, "cmd": ["sleep", "600"]}
    deployed = (await payer.post("/mesh-deploy", deployment))["job_id"]
    assert [each["State"]["Running"] for each in await podman.containers(deployed)] == [True]
    await payer.post("/mesh-kill", {"node_id": host.id, "job_id": deployed})
    cost = int((await payer.job(deployed, "settled"))["cost"])
    assert 0 < cost < CREDIT
    assert await podman.containers(job) == await podman.containers(deployed) == []

    await payer.next_block()
    for node in (payer, host, await on_topic.node()):
        await node.next_block()
        assert (await node.get(f"/history/{payer.id}"))["spent"] == str(1000 + cost)
    assert await payer.get("/jobs") == await host.get("/jobs")


@on_kafka
@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"cleanup_policy": "compact"}, "cleanup.policy=delete"),
        ({"retention_ms": 1000}, "retention.ms=-1"),
        ({"retention_bytes": 10**9}, "retention.bytes=-1"),
        ({"message_timestamp_type": "CreateTime"}, "LogAppendTime"),
        ({"compression_type": "lz4"}, "compression.type=uncompressed"),
        ({"partitions": 2}, "2 partitions"),
    ],
)
async def test_a_topic_that_could_lose_or_reorder_records_is_refused(network, kafka, wrong, named):  # noqa: F811
    right = {"retention_ms": -1, "message_timestamp_type": "LogAppendTime"}
    right["compression_type"] = "uncompressed"
    with pytest.raises(ConfigError, match=named):
        await network.node(log=f"{kafka.url}/{await kafka.topic(**right | wrong)}")


@on_kafka
async def test_the_log_can_be_behind_tls_and_sasl(on_topic, kafka):  # noqa: F811
    secure = {
        "log": f"kafkas://127.0.0.1:{kafka.ports['SASL_SSL']}/{uuid.uuid4().hex}",
        "log_username": USERNAME,
        "log_ca_file": str(kafka.ca_file),
    }
    await (await on_topic.node(**secure, log_password=PASSWORD)).funded()
    with pytest.raises(ConfigError, match=r"node\.log: cannot use"):
        await on_topic.node(**secure, log_password="wrong")
