"""What one member, under any number of keys, can make every node hold."""

import os
import tracemalloc

from ce_gateway_node.identity import Identity
from ce_gateway_node.ledger import channels, ledger, records, signals

SIZES = {"image": "a", "cpu_cores": 1, "mem_mb": 8, "duration_secs": 1}
LARGE = SIZES | {"cmd": ["x" * 100_000] * 5}
NOBODY = "ab" * 32


async def test_a_nodes_open_bids_stop_at_32_mib_across_a_restart_until_one_ends(still):
    payer = await still.fund(await still.process())
    jobs = [(await payer.post("/jobs/bid", LARGE | {"bid": 1}))["job_id"] for _ in range(66)]
    await still.seal(1441)
    await payer.get("/jobs")
    await payer.restart()
    before = len(still.records())
    answer = await payer.call("POST", "/jobs/bid", LARGE | {"bid": 1})
    assert (answer.status, "32 MiB" in answer.json["error"]) == (400, True)
    assert len(still.records()) == before
    await payer.post(f"/jobs/{jobs[0]}/expire")
    assert (await payer.call("POST", "/jobs/bid", LARGE | {"bid": 1})).status == 201


async def test_new_keys_get_no_more_room_for_bids_than_the_network_has(still, payer, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_BID_BYTES", 1 << 20)
    keys = [Identity(os.urandom(32)) for _ in range(3)]
    free = records.JobBid(records.Workload(**LARGE), 0, NOBODY)
    still.append(*(bids := [still.record(free, key) for key in keys]))
    await still.seal()
    jobs = [records.record_id(bid) for bid in bids]
    assert [(await payer.call("GET", f"/jobs/{job}")).status for job in jobs] == [200, 200, 404]
    answer = await payer.call("POST", "/jobs/bid", LARGE | {"bid": 1})
    assert (answer.status, "network's open bids" in answer.json["error"]) == (503, True)
    still.append(still.record(records.JobWithdraw(jobs[0]), keys[0]))
    assert (await payer.call("POST", "/jobs/bid", LARGE | {"bid": 1})).status == 201


def test_no_shape_of_bid_takes_much_more_memory_than_it_counts_for():
    for more in (
        {"cmd": ["ab"] * 1024},
        {"env": [("ab", "cd")] * 1024},
        {"cmd": ["x" * 100_000 + "\U0001f600"]},
    ):
        key, bid = Identity(bytes(32)), records.JobBid(records.Workload(**SIZES, **more), 0)
        data = records.signed(key, NOBODY, records.Record(key.id, 1, bid))
        tracemalloc.start()
        try:
            held, (size, _) = records.parsed(data).body, tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert size < 2 * ledger.footprint(held.workload, None)


async def test_listing_refused_deployments_does_not_load_their_commands(still, peer):
    deployment = records.JobBid(records.Workload(**LARGE), 0, peer.id)
    still.append(*(bids := [still.record(deployment) for _ in range(20)]))
    for bid in bids:
        await peer.job(records.record_id(bid), "failed")
    tracemalloc.start()
    try:
        assert len(await peer.get("/jobs")) == 20
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


async def test_the_network_has_a_limit_on_open_channels(still, payer, peer, monkeypatch):
    monkeypatch.setattr(channels, "MAX_OPEN", 1)
    await still.fund(peer)
    body = {"host": NOBODY, "capacity": 1, "expiry_height": 1}
    channel = (await payer.post("/channels/open", body))["channel_id"]
    answer = await peer.call("POST", "/channels/open", body)
    assert (answer.status, "open channels" in answer.json["error"]) == (503, True)
    await payer.post(f"/channels/{channel}/expire")
    assert (await peer.call("POST", "/channels/open", body)).status == 201


async def test_a_full_atlas_forgets_its_stalest_node_but_not_that_nodes_nonce(
    still, peer, monkeypatch
):
    def announce(key, nonce, time_ms):
        said = [records.Capability("cpu", 1), records.Capability("mem_mb", 1)]
        signal = signals.with_signature(key, records.Signal(None, said, b"", None, nonce))
        still.append(still.record(signal, key), times=[time_ms])

    async def listed():
        await still.seal()
        return {each["node_id"] for each in await peer.get("/atlas")}

    monkeypatch.setattr(signals, "MAX_ATLAS", 3)
    a, b, c = (Identity(os.urandom(32)) for _ in range(3))
    for time_ms, key in enumerate((a, b, c), 1):
        announce(key, 0, time_ms)
    assert await listed() == {b.id, c.id}
    announce(a, 0, 4)
    assert await listed() == {b.id, c.id}
    announce(a, 1, 5)
    assert await listed() == {a.id, c.id}
