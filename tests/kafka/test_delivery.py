"""Events reach real Kafka, whatever stops on the way."""

import asyncio
import json
import signal
import zlib
from contextlib import suppress

import aiohttp
import pytest

from ce_gateway.routing import encode_json
from tests.support.kafka import PASSWORD, USERNAME
from tests.support.signer import SIGNER, Recorder, Signer
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("kafka")


async def drained(service):
    async def empty():
        return await service.metric("signer_kafka_pending_events") == 0

    await eventually(empty, within=70)


async def failed_to_publish(service):
    await eventually(lambda: service.metric("signer_kafka_publish_errors_total"), within=30)


def sessions(records):
    return {json.loads(record.value)["data"]["session_id"] for record in records}


async def test_each_event_arrives_keyed_by_its_id_in_the_partition_of_its_crc32(signer, kafka):
    topic = await kafka.topic(partitions=3)
    sections = {"kafka": {"broker": kafka.url, "topic": topic}}
    service = await signer(recorder := Recorder(), sections=sections)
    for app in ["vidéo"] * 150 + ["a" * ((1 << 20) - 2500)] * 2:
        assert (await service.pay(app=app)).status == 200
    await drained(service)
    records = await kafka.records(topic)
    assert {record.key.decode(): record.value for record in records} == {
        event["id"]: encode_json(event) for event in recorder.events
    }
    assert all(r.partition == zlib.crc32(r.key) % 3 and not r.headers for r in records)
    assert await service.metric("signer_kafka_delivered_events_total") == 152


def secured(kafka, protocol, topic, **settings):
    tls = protocol.endswith("SSL")
    section = {"broker": f"kafka{'s' * tls}://127.0.0.1:{kafka.ports[protocol]}", "topic": topic}
    if tls:
        section["ca_file"] = str(kafka.ca_file)
    if protocol.startswith("SASL"):
        section |= {"username": USERNAME, "password": PASSWORD}
    return {"kafka": section | settings}


async def test_tls_and_each_sasl_method_work(signer, kafka):
    topic = await kafka.topic()
    services = [
        await signer(sections=secured(kafka, protocol, topic, **settings))
        for protocol, settings in (
            ("SSL", {}),
            ("SASL_SSL", {}),
            ("SASL_SSL", {"auth_method": "plain"}),
            ("SASL_PLAINTEXT", {"auth_method": "scram-sha-256"}),
        )
    ]
    paid = {(await service.pay()).state["StateID"] for service in services}
    await asyncio.gather(*map(drained, services))
    assert sessions(await kafka.records(topic)) == paid


async def test_a_wrong_password_or_an_untrusted_broker_leaves_events_waiting(signer, kafka, caplog):
    topic = await kafka.topic()
    services = [
        await signer(sections=secured(kafka, "SASL_SSL", topic, password="not-the-password")),
        await signer(sections=secured(kafka, "SSL", topic, ca_file=None)),
    ]
    assert [(await service.pay()).status for service in services] == [200, 200]
    for service in services:
        await failed_to_publish(service)
        assert await service.metric("signer_kafka_pending_events") == 1
    assert await kafka.records(topic) == []
    assert "they are kept and sent again" in caplog.text and "not-the-password" not in caplog.text


async def test_signing_goes_on_while_kafka_is_down_until_the_outbox_is_full(
    signer, kafka, monkeypatch
):
    monkeypatch.setattr("ce_gateway_kafka.relay.MAX_RETRY_DELAY", 1)
    topic = await kafka.topic()
    sections = {"kafka": {"broker": kafka.url, "topic": topic, "outbox_max_bytes": 20_000}}
    service = await signer(sections=sections)
    paid = [await service.pay()]
    await drained(service)
    kafka.stop()
    paid.append(await service.pay())
    await failed_to_publish(service)
    assert (await service.readiness())[0] == 200
    while (answer := await service.pay()).status == 200:
        paid.append(answer)
    assert (answer.status, (await service.readiness())[0]) == (503, 503) and len(paid) > 15

    await kafka.start()
    await drained(service)
    assert (await service.readiness())[0] == 200
    assert sessions(await kafka.records(topic)) == {answer.state["StateID"] for answer in paid}


# Kills the process at the moment named in a file, which it removes.
CRASH = """
import os, pathlib
from ce_gateway import hookimpl
from ce_gateway_kafka.outbox import Outbox

def crash_if_asked(moment):
    if (asked := pathlib.Path(__file__).with_name(moment)).exists():
        asked.unlink()
        os.kill(os.getpid(), 9)

def around(name):
    write = getattr(Outbox, name)
    async def watched(*arguments):
        crash_if_asked("before_" + name.strip("_"))
        result = await write(*arguments)
        crash_if_asked("after_" + name.strip("_"))
        return result
    setattr(Outbox, name, watched)

@hookimpl
def startup():
    around("_store")
    around("remove")
"""


async def test_kill_9_around_each_write_loses_no_returned_payment_and_leaks_no_secret(
    kafka, spawn, http, app, tmp_path
):
    async def approve(request):
        return aiohttp.web.json_response({"status": 200})

    app.handlers["/url-secret"] = approve
    topic, crash = await kafka.topic(partitions=2), tmp_path / "crash.py"
    crash.write_text(CRASH)
    sections = secured(kafka, "SASL_SSL", topic) | {"log": {"level": "debug", "access": True}}
    secrets = {
        "CE_GATEWAY_KAFKA__PASSWORD": sections["kafka"].pop("password"),
        "CE_GATEWAY_SIGNER__AUTH_WEBHOOK": f"{app.url}/url-secret",
        "CE_GATEWAY_SIGNER__AUTH_WEBHOOK_HEADERS": "Token: header-secret",
    }
    process = await spawn(SIGNER | sections, "--plugin", crash, env=secrets)
    service, paid = Signer(process, http), []

    async def keep_paying():
        with suppress(aiohttp.ClientError):
            for _ in range(2000):
                answer = await service.pay(headers={"Authorization": "Bearer client-secret"})
                assert answer.status == 200
                paid.append(answer)
                await asyncio.sleep(0.02)

    for moment in "before_store", "after_store", "before_remove", "after_remove", None:
        clients, earlier = asyncio.gather(*(keep_paying() for _ in range(4))), len(paid)
        await eventually(lambda: len(paid) > earlier + 8)  # noqa: B023
        if moment:
            (tmp_path / moment).touch()
        else:
            await asyncio.sleep(0.07)
            await process.kill()
        await clients
        assert await process.process.wait() == -signal.SIGKILL
        await process.start()
    await drained(service)
    paid.append(await service.pay())
    assert await process.kill(signal.SIGTERM) == 0

    records = await kafka.records(topic)
    assert sessions(records) >= {answer.state["StateID"] for answer in paid}
    copies = {(record.key, record.value) for record in records}
    assert len(records) > len(copies) == len(dict(copies)) == len(sessions(records))

    key = (process.folder / "data" / "signer.dev.key").read_text().strip()
    credentials = [*paid[0].payment_headers.values(), *paid[0].body["state"].values()]
    for secret in PASSWORD, key, "url-secret", "header-secret", "client-secret", *credentials:
        assert secret not in process.log
