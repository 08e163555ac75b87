import asyncio
import os
import socket
import time

from ce_gateway_node.identity import Identity
from ce_gateway_node.ledger import records, signals
from ce_gateway_node.replication.file_log import FileLog
from tests.support.node import CREDIT
from tests.support.orchestrator import metric
from tests.support.waiting import eventually

NOBODY = "ab" * 32
COMPUTE = [{"name": "compute", "version": 1}]


async def spent(still, node):
    tx_id = (await node.post("/transfer", {"to": NOBODY, "amount": 1000}))["tx_id"]
    await still.seal()
    return tx_id


def test_a_signal_has_the_real_nodes_bytes_and_id(vectors):
    (vector,) = vectors["signal"]
    given, identity = vector["inputs"], Identity(bytes.fromhex(vector["seed_hex"]))
    proof = given["burn_proof"]
    signal = records.Signal(
        None,
        [records.Capability(**each) for each in given["capabilities"]],
        bytes.fromhex(given["payload_hex"]),
        records.BurnProof(**proof | {"amount": int(proof["amount"])}),
        given["nonce"],
    )
    signal = signals.with_signature(identity, signal)
    assert signals.signed_bytes(identity.id, signal).hex() == vector["signed_bytes_hex"]
    assert signal.signature == vector["signature_hex"]
    assert signals.signal_id(identity.id, signal) == vector["signal_id"]


async def test_a_signal_reaches_the_list_and_the_stream(still, payer, peer):
    burn = await spent(still, payer)
    beacon = await payer.get("/beacon")
    body = {"to": "broadcast", "capabilities": COMPUTE, "payload_hex": "DEADbeef"}
    async with peer.stream("signals") as event:
        sent = await payer.call("POST", "/signals/send", body | {"burn_tx_id_hex": burn})
        direct = await payer.post("/signals/send", {"to": peer.id})
        (_, first), (_, second) = await event(), await event()
    assert (sent.status, sent.json["nonce"], direct["nonce"]) == (202, 1, 2)
    assert first == body | sent.json | {
        "from": payer.id,
        "payload_hex": "deadbeef",
        "burn_proof": {
            "tx_id": burn,
            "amount": "1000",
            "block_height": beacon["height"],
            "block_hash": beacon["hash"],
        },
    }
    assert (second["to"], second["burn_proof"], second["payload_hex"]) == (peer.id, None, "")
    assert (await peer.get("/signals"))[-2:] == [first, second]


async def test_a_payload_needs_a_confirmed_transaction_of_the_sender(still, payer, peer):
    burn = await spent(still, payer)
    await payer.post("/channels/open", {"host": NOBODY, "capacity": 1})
    await still.seal()
    opening = (await payer.get(f"/transactions/{payer.id}"))[0]["tx_id"]
    pending = (await payer.post("/transfer", {"to": NOBODY, "amount": 1}))["tx_id"]
    for node, tx in [
        (payer, None),
        (payer, NOBODY),
        (payer, pending),
        (payer, opening),
        (peer, burn),
    ]:
        body = {"to": "broadcast", "payload_hex": "00", "burn_tx_id_hex": tx}
        answer = await node.call("POST", "/signals/send", body)
        assert (answer.status, "burn_tx_id_hex" in answer.json["error"]) == (400, True)

    before = await peer.get("/signals")
    for proof in (None, records.BurnProof(burn, 1000, 3, NOBODY)):
        signal = signals.with_signature(still.bank, records.Signal(None, [], b"x", proof, 0))
        still.append(still.record(signal))
    still.append(still.record(records.Signal(None, [], b"", None, 0, "00" * 64)))
    await still.seal()
    assert await peer.get("/signals") == before


async def test_the_list_keeps_the_last_100_newest_last(peer):
    await asyncio.gather(*(peer.post("/signals/send", {"to": "broadcast"}) for _ in range(105)))
    assert [each["nonce"] for each in await peer.get("/signals")] == list(range(6, 106))


async def test_the_atlas_has_each_peers_latest_capacity(still, peer, tmp_path):
    (tmp_path / "node1").mkdir()
    (tmp_path / "node1" / "extra-capabilities").write_bytes(b"eu-west\r\n\r\n")
    big = await still.node(cpu_cores=16, mem_mb=32768, announce_interval="50ms")
    (entry,) = await eventually(lambda: peer.get("/atlas"))
    assert abs(entry.pop("last_seen_secs") - time.time()) < 60
    tags = [tag for tag in entry.pop("tags") if tag != "gpu"]
    assert tags == ["linux", os.uname().machine, "manycore", "highmem", "eu-west"]
    assert entry == {"node_id": big.id, "cpu_cores": 16, "mem_mb": 32768, "running_jobs": 0}
    async with peer.stream("signals") as event:
        said = (await event())[1]["capabilities"]
    assert {"name": "cpu", "version": 16} in said and {"name": "tag:linux", "version": 1} in said
    (small,) = await big.get("/atlas")
    assert (small["node_id"], small["cpu_cores"]) == (peer.id, os.cpu_count())


async def test_transactions_stream_at_once_and_blocks_as_they_are_sealed(still, payer, peer):
    await still.seal()
    tip = await peer.get("/beacon")
    async with peer.stream("transactions") as transaction, peer.stream("blocks") as block:
        sent = await payer.post("/transfer", {"to": NOBODY, "amount": 2 * CREDIT})
        assert (await transaction())[1] == {
            "id": sent["tx_id"],
            "origin": payer.id,
            "kind": "Transfer",
            "amount": str(2 * CREDIT),
        }
        await still.seal()
        assert (await transaction())[1]["kind"] == "UptimeReward"
        _, sealed = await block()
    assert sealed.pop("timestamp") % 10 == 0
    assert sealed == {
        "index": tip["height"] + 1,
        "hash": (await payer.get("/beacon"))["hash"],
        "prev_hash": tip["hash"],
        "miner": still.bank.id,
        "tx_count": 2,
        "nonce": 0,
    }


async def test_each_stream_resumes_on_any_node_with_no_gap_or_repeat(still, payer, peer):
    async def more(count):
        for _ in range(count):
            await payer.post("/signals/send", {"to": "broadcast"})
        await still.seal(count)

    for name, count in [("signals", 3), ("blocks", 250), ("transactions", 3)]:
        await still.seal()
        async with payer.stream(name) as event:
            await (still.seal(count) if name == "blocks" else more(count))
            live = [await event() for _ in range(count)]
            async with peer.stream(name, {"Last-Event-ID": live[0][0]}) as resumed:
                await more(1)
                live.append(await event())
                assert [await resumed() for _ in range(count)] == live[1:]
    bad = await peer.call("GET", "/blocks/stream", headers={"Last-Event-ID": "x"})
    assert (bad.status, "Last-Event-ID" in bad.json["error"]) == (400, True)


async def test_an_idle_stream_gets_keep_alive_comments(still, http):
    node = await still.node(keep_alive_interval="30ms")
    for name in ("signals", "blocks", "transactions"):
        async with http.get(f"{node.url}/{name}/stream") as answer:
            assert await answer.content.readexactly(28) == b": keep-alive\n\n" * 2


async def test_a_slow_subscriber_is_dropped_and_holds_up_nobody(still, payer, http):
    body = {"to": "broadcast", "burn_tx_id_hex": await spent(still, payer)}
    admin = payer.gateway.urls["admin"]
    with socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slow.connect(payer.gateway.addresses["node"])
        slow.sendall(b"GET /signals/stream HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await eventually(lambda: metric(http, admin, "node_stream_subscribers"))
        async with payer.stream("signals") as event:
            for _ in range(400):
                sent = await payer.post("/signals/send", body | {"payload_hex": "00" * 30_000})
                assert (await event())[1]["id"] == sent["id"]
                if await metric(http, admin, "node_stream_drops_total"):
                    break
            assert await metric(http, admin, "node_stream_drops_total") == 1
            assert await metric(http, admin, "node_stream_subscribers") == 1


async def test_a_signal_that_timed_out_on_its_way_does_not_spoil_the_next(still, monkeypatch):
    node = await still.node(log_timeout="2s")
    append, released = FileLog.append, asyncio.Event()

    async def held(log, batch):
        await released.wait()
        await append(log, batch)

    monkeypatch.setattr(FileLog, "append", held)
    assert (await node.call("POST", "/signals/send", {"to": NOBODY})).status == 503
    assert "log_timeout" in node.gateway.faults()["node"]
    asyncio.get_running_loop().call_later(0.1, released.set)
    assert (await node.post("/signals/send", {"to": NOBODY}))["nonce"] == 2
    assert node.gateway.faults()["node"] is None
