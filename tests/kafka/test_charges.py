"""Each charge reaches real Kafka, with no signer."""

import json

import pytest
from aiohttp import web

from tests.customers.shop import Shop
from tests.support.programs import free_port
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("kafka")

PRICE = {"price": "0.01", "unit": "fixed"}


async def events(kafka, topic, count):
    found = {}

    async def all_arrived():
        found.update({r.key.decode(): json.loads(r.value) for r in await kafka.records(topic)})
        return len(found) >= count

    await eventually(all_arrived, within=60)
    return found


async def test_every_replicas_charges_arrive(start, http, app, kafka, valkey):  # noqa: F811
    topic = await kafka.topic(partitions=2)
    sections = valkey.sections() | {"kafka": {"broker": kafka.url, "charges_topic": topic}}
    sellers = [await Shop.open(start, http, app.url, sidecar=PRICE, **sections) for _ in range(2)]
    key = await sellers[0].key()
    for seller in sellers * 10:
        assert (await seller.get(key)).status == 200
    entries = await sellers[0].charges()
    found = await events(kafka, topic, 20)
    assert {name: event["data"] for name, event in found.items()} == {e["id"]: e for e in entries}
    assert {(event["type"], event["version"]) for event in found.values()} == {("charge", 1)}

    async def none_waits():
        return not await sellers[0].gateway.store.scan("sorted_kafka_charge")

    await eventually(none_waits)


async def test_a_failed_jobs_refund_arrives_beside_its_charge(start, http, app, kafka):
    async def failed(request):
        return web.json_response({"id": "a", "failed": True})

    app.handlers |= {"/jobs": failed, "/jobs/a": failed}
    job = {"started_by": "POST /jobs", "id": "response.id", "paths": ["/jobs/{id}"]}
    sidecar = PRICE | {"jobs": [job | {"failed": "response.failed"}]}
    topic = await kafka.topic()
    broker = {"broker": kafka.url, "charges_topic": topic}
    seller = await Shop.open(start, http, app.url, sidecar=sidecar, kafka=broker)
    url, key = seller.gateway.urls["orchestrator"], {"X-Api-Key": await seller.key()}
    for method, path in (("POST", "/jobs"), ("GET", "/jobs/a"), ("GET", "/jobs/a")):
        assert (await http.request(method, url + path, headers=key)).status == 200
    found = {each["type"]: each["data"] for each in (await events(kafka, topic, 2)).values()}
    charge, refund = found["charge"], found["refund"]
    assert (refund["kind"], refund["outcome"], refund["usd"]) == ("refund", "job_failed", "0.01")
    assert (refund["request_id"], refund["payer"]) == (charge["request_id"], charge["payer"])


async def test_charges_outlast_an_outage_and_a_kill(spawn, http, app, kafka):
    topic = await kafka.topic()
    away = f"kafka://127.0.0.1:{free_port()}"
    process = await spawn(
        {
            "sidecar": {"app": app.url, **PRICE},
            "orchestrator": {"listen": "127.0.0.1:0"},
            "customers": {},
            "kafka": {"broker": away, "charges_topic": topic},
        }
    )
    seller = Shop(http, process.urls, process.folder / "data")
    key = await seller.key()
    assert {(await seller.get(key)).status for _ in range(5)} == {200}

    async def all_charged():
        return (await seller.admin("GET", "/ada"))[1]["spent_usd"] == "0.05"

    await eventually(all_charged)
    await process.kill()
    process.file.write_text(process.file.read_text().replace(away, kafka.url))
    await process.start()
    assert [each["data"]["usd"] for each in (await events(kafka, topic, 5)).values()] == [
        "0.01"
    ] * 5


async def test_calls_stop_once_a_charge_has_waited_too_long(start, http, app):
    away = {"broker": f"kafka://127.0.0.1:{free_port()}", "max_charge_wait": "100ms"}
    seller = await Shop.open(start, http, app.url, sidecar=PRICE, kafka=away)
    key = await seller.key()
    assert (await seller.get(key)).status == 200
    await eventually(lambda: seller.gateway.faults()["kafka_charges"])
    assert (await seller.get(key)).headers["Gateway-Refusal"] == "charges_overdue"
