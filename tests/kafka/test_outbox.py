"""The outbox while no broker answers."""

import asyncio
import json
import resource
import sqlite3
import stat
from contextlib import closing

import pytest

from ce_gateway import ConfigError
from ce_gateway.gateway import Gateway, load_config
from ce_gateway.routing import encode_json
from ce_gateway_kafka.outbox import Outbox
from tests.support.programs import free_port
from tests.support.signer import SIGNER, Recorder, Signer, challenge
from tests.support.waiting import eventually


def offline(**settings):
    return {"kafka": {"broker": f"kafka://127.0.0.1:{free_port()}", "topic": "t", **settings}}


def stored(path):
    with closing(sqlite3.connect(path)) as db:
        return [payload for (payload,) in db.execute("SELECT payload FROM events")]


async def test_a_full_outbox_refuses_payments_and_holds_every_one_it_returned(signer):
    service = await signer(sections=offline(outbox_max_bytes=20_000))
    answers = await asyncio.gather(*(service.pay() for _ in range(40)))
    paid = [answer for answer in answers if answer.status == 200]
    assert {(a.status, *a.body) for a in answers if a.status != 200} == {(503, "error")}

    path = service.gateway.data_dir / "events.sqlite"
    payloads = stored(path)
    size = sum(map(len, payloads))
    assert len(payloads) == len(paid) and size <= 20_000 < size + len(payloads[0])
    assert all(a.state["StateID"].encode() in b"".join(payloads) for a in paid)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    status, text = await service.readiness()
    assert status == 503 and "outbox_max_bytes" in text
    assert await service.metric("signer_kafka_pending_bytes") == size
    assert await service.metric("signer_kafka_enqueue_errors_total") == 40 - len(paid)
    assert await service.metric("signer_kafka_oldest_event_age_seconds") > 0


@pytest.mark.parametrize(("quota", "largest"), [("256MiB", (1 << 20) - 1024), (5000, 5000)])
async def test_an_event_that_could_never_be_sent_is_a_413(signer, signer_clock, quota, largest):
    await (await signer(recorder := Recorder())).pay()
    room = largest - len(encode_json(recorder.events[0]))
    service = await signer(sections=offline(outbox_max_bytes=quota))
    answer = await service.pay(app="a" * (room + 1))
    assert (answer.status, list(answer.body)) == (413, ["error"])
    assert (await service.readiness())[0] == 200
    assert (await service.pay(app="a" * room)).status == 200
    assert await service.metric("signer_kafka_pending_bytes") == largest


async def test_an_event_stays_though_its_client_has_left_and_a_retry_adds_another(
    signer, monkeypatch
):
    store, go_on = Outbox._store, asyncio.Event()

    async def stall_once_stored(*arguments):
        outcomes = await store(*arguments)
        await go_on.wait()
        return outcomes

    async def client_is_gone():
        return await service.metric("http_requests_total", status="499")

    monkeypatch.setattr(Outbox, "_store", stall_once_stored)
    service, info = await signer(sections=offline()), challenge()
    path = service.gateway.data_dir / "events.sqlite"
    try:
        paying = asyncio.create_task(service.pay(info))
        await eventually(lambda: service.metric("signer_kafka_pending_events"))
        paying.cancel()
        await eventually(client_is_gone)
    finally:
        go_on.set()
    assert (await service.pay(info)).status == 200
    assert len({json.loads(payload)["id"] for payload in stored(path)}) == 2


async def test_a_disk_that_cannot_be_written_stops_payments_until_it_recovers(spawn, http):
    process = await spawn(SIGNER | offline())
    service, pid = Signer(process, http), process.process.pid
    assert (await service.pay()).status == 200
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE, (8192, resource.RLIM_INFINITY))
    answer = await service.pay()
    assert (answer.status, answer.message) == (503, "the signer is unavailable; try again")
    status, text = await service.readiness()
    assert status == 503 and "cannot be written" in text

    async def ready():
        return (await service.readiness())[0] == 200

    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    await eventually(ready)
    assert (await service.pay()).status == 200
    assert len(stored(process.folder / "data" / "events.sqlite")) == 2


async def test_unsent_events_tie_the_outbox_to_its_signer_broker_and_topic(http, tmp_path):
    kafka = offline()["kafka"]

    def gateway(signer=(), **changes):
        sections = {"signer": SIGNER["signer"] | dict(signer), "kafka": kafka | changes}
        return Gateway(load_config(None, SIGNER | sections | {"data_dir": str(tmp_path)}))

    async with gateway(topic="an-empty-outbox-may-move"):
        pass
    async with gateway() as first:
        assert (await Signer(first, http).pay()).status == 200
    other_key = {"keystore_file": str(tmp_path / "other.json")}
    for changed in gateway(topic="u"), gateway(broker="kafka://127.0.0.1:1"), gateway(other_key):
        with pytest.raises(ConfigError, match=r'holds 1 unsent events .* topic "t"'):
            await changed.__aenter__()
    async with gateway():
        assert len(stored(tmp_path / "events.sqlite")) == 1


async def test_two_running_signers_cannot_share_an_outbox(signer, tmp_path):
    sections = offline(outbox_file=str(tmp_path / "new" / "outbox.sqlite"))
    await signer(sections=sections)
    with pytest.raises(ConfigError, match="its own"):
        await signer(sections=sections)


async def test_a_start_that_is_refused_sends_its_events_to_no_other_broker(http, tmp_path):
    def gateway(sections):
        return Gateway(load_config(None, SIGNER | sections | {"data_dir": str(tmp_path)}))

    def dialled(reader, writer):
        callers.append(writer)
        writer.close()

    callers = []
    async with gateway(offline()) as first:
        assert (await Signer(first, http).pay()).status == 200
    async with await asyncio.start_server(dialled, "127.0.0.1", 0) as other:
        broker = f"kafka://127.0.0.1:{other.sockets[0].getsockname()[1]}"
        with pytest.raises(ConfigError, match="unsent events"):
            await gateway(offline(broker=broker)).__aenter__()
    assert callers == []
