import asyncio

import pytest

from ce_gateway_node.replication import queries
from tests.support.node import CREDIT, StillNetwork

NOBODY = "ab" * 32


async def open_channel(payer, host, capacity=10 * CREDIT, **more):
    body = {"host": host.id, "capacity": str(capacity), **more}
    answer = await payer.call("POST", "/channels/open", body)
    assert answer.status == 201
    return answer.json["channel_id"]


async def receipt(payer, host, channel, cumulative):
    body = {"channel_id": channel, "host": host.id, "cumulative": str(cumulative)}
    return await payer.post("/channels/receipt", body)


async def pay_by_channel(still, payer, host, amount):
    channel = await open_channel(payer, host, amount)
    await still.seal()
    await host.post(f"/channels/{channel}/close", await receipt(payer, host, channel, amount))
    await still.seal()


async def test_status_has_every_field_and_amounts_are_strings(payer):
    assert await payer.get("/status") == {
        "node_id": payer.id,
        "height": 2,
        "difficulty": 0,
        "burn_bps": 100,
        "block_ms": 10_000,
        "balance": str(100 * CREDIT),
        "circulating_supply": str(2000 * CREDIT),
        "burned_total": "0",
        "bond": "0",
        "weight": "0",
        "free": str(100 * CREDIT),
        "locked_channels": "0",
        "locked_bond": "0",
    }


@pytest.mark.parametrize("written", [str(25 * CREDIT + 1), 25 * CREDIT + 1, f" {25 * CREDIT + 1} "])
async def test_a_transfer_above_64_bits_moves_exactly(still, payer, peer, written):
    answer = await payer.call("POST", "/transfer", {"to": peer.id.upper(), "amount": written})
    assert answer.status == 201
    assert await peer.get(f"/transactions/{peer.id}") == []
    await still.seal()
    assert (await payer.amount(), await peer.amount()) == (75 * CREDIT - 1, 25 * CREDIT + 1)
    row = {**answer.json, "height": 3, "kind": "Transfer", "amount": str(25 * CREDIT + 1)}
    assert await payer.get(f"/transactions/{peer.id}") == [
        row | {"counterparty": payer.id, "direction": "in"}
    ]
    assert await peer.get(f"/transactions/{payer.id}?limit=1") == [
        row | {"counterparty": peer.id, "direction": "out"}
    ]


async def test_a_transfer_to_oneself_moves_nothing(still, payer):
    await payer.post("/transfer", {"to": payer.id, "amount": 5})
    await still.seal()
    assert await payer.amount() == 100 * CREDIT
    assert (await payer.get(f"/transactions/{payer.id}"))[0]["direction"] == "self"


async def test_identical_transfers_both_move_money(payer):
    body = {"to": NOBODY, "amount": 7}
    assert await payer.post("/transfer", body) != await payer.post("/transfer", body)
    assert await payer.amount() == 100 * CREDIT - 14


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/transfer", {"to": NOBODY, "amount": 60 * CREDIT}),
        ("/channels/open", {"host": NOBODY, "capacity": 60 * CREDIT}),
        (
            "/jobs/bid",
            {"image": "a", "cpu_cores": 1, "mem_mb": 8, "duration_secs": 1, "bid": 60 * CREDIT},
        ),
    ],
)
async def test_a_repeated_idempotency_key_acts_once(still, payer, path, body):
    key = {"Idempotency-Key": "once"}
    answers = await asyncio.gather(*(payer.post(path, body, key) for _ in range(5)))
    await still.seal()
    await payer.get(f"/history/{payer.id}")
    answers.append(await payer.post(path, body, key))
    assert all(answer == answers[0] for answer in answers)
    assert await payer.amount("free") == 40 * CREDIT
    other = await payer.call("POST", "/transfer", {"to": NOBODY, "amount": 1}, key)
    assert (other.status, "Idempotency-Key" in other.json["error"]) == (400, True)


async def test_a_refused_request_does_not_spend_its_key(still, peer):
    body, key = {"to": NOBODY, "amount": 1}, {"Idempotency-Key": "k"}
    assert (await peer.call("POST", "/transfer", body, key)).status == 402
    await still.fund(peer)
    assert (await peer.call("POST", "/transfer", body, key)).status == 201


async def test_racing_transfers_cannot_overspend_and_each_success_confirms(still, payer):
    body = {"to": NOBODY, "amount": 30 * CREDIT}
    answers = await asyncio.gather(*(payer.call("POST", "/transfer", body) for _ in range(20)))
    assert sorted(answer.status for answer in answers) == [201] * 3 + [402] * 17
    await still.seal()
    confirmed = {row["tx_id"] for row in await payer.get(f"/transactions/{NOBODY}")}
    assert confirmed == {answer.json["tx_id"] for answer in answers if answer.status == 201}


async def test_a_refusal_leaves_nothing_in_the_log(still, payer):
    before = still.records()
    answer = await payer.call("POST", "/transfer", {"to": NOBODY, "amount": 101 * CREDIT})
    assert (answer.status, str(100 * CREDIT) in answer.json["error"]) == (402, True)
    assert still.records() == before


async def test_a_channel_pays_its_host_less_the_burn_and_unlocks_the_rest(still, payer, peer):
    channel = await open_channel(payer, peer)
    await still.seal()
    assert await peer.get("/channels") == [
        {
            "channel_id": channel,
            "payer": payer.id,
            "host": peer.id,
            "capacity": str(10 * CREDIT),
            "expiry_height": 2 + 8640,
        }
    ]
    assert await payer.amount("locked_channels") == 10 * CREDIT
    assert await payer.amount("free") == 90 * CREDIT
    too_much = {"host": peer.id, "capacity": 90 * CREDIT + 1}
    assert (await payer.call("POST", "/channels/open", too_much)).status == 402

    signed = await receipt(payer, peer, channel, 1099)
    assert (signed["channel_id"], signed["cumulative"]) == (channel, "1099")
    closed = await peer.call("POST", f"/channels/{channel}/close", signed)
    assert (closed.status, closed.json) == (202, {"status": "submitted"})
    assert len(await peer.get("/channels")) == 1
    await still.seal()
    assert await payer.get("/channels") == []
    assert (await payer.amount("free"), await peer.amount()) == (100 * CREDIT - 1099, 1089)
    assert await payer.amount("burned_total") == await peer.amount("burned_total") == 10
    assert await peer.amount("circulating_supply") == 4000 * CREDIT - 10
    row = (await peer.get(f"/transactions/{peer.id}"))[0]
    assert (row["kind"], row["amount"], row["direction"]) == ("ChannelClose", "1099", "in")
    assert (await peer.call("POST", f"/channels/{channel}/close", signed)).status == 404


async def test_the_burn_is_the_networks(start, spawn, http, tmp_path):
    still = StillNetwork(start, spawn, http, tmp_path, burn_bps=8000)
    payer, host = await still.fund(await still.node()), await still.node()
    await pay_by_channel(still, payer, host, 1000)
    assert (await host.amount(), await host.amount("burned_total")) == (200, 800)


async def test_a_close_that_could_not_confirm_is_refused(still, payer, peer):
    channel = await open_channel(payer, peer, 100)
    good = await receipt(payer, peer, channel, 50)
    for node, body, word in [
        (peer, good | {"cumulative": "51"}, "payer_sig"),
        (peer, await receipt(peer, peer, channel, 50), "payer_sig"),
        (peer, await receipt(payer, payer, channel, 50), "payer_sig"),
        (peer, await receipt(payer, peer, channel, 101), "capacity"),
        (payer, good, "host"),
    ]:
        answer = await node.call("POST", f"/channels/{channel}/close", body)
        assert (answer.status, word in answer.json["error"]) == (400, True)
    assert (await peer.call("POST", f"/channels/{NOBODY}/close", good)).status == 404
    own = await payer.call("POST", "/channels/open", {"host": payer.id, "capacity": 1})
    assert own.status == 400


async def test_the_payer_reclaims_a_channel_only_after_its_expiry(still, payer, peer):
    channel = await open_channel(payer, peer, expiry_height=5)
    signed, path = await receipt(payer, peer, channel, 1), f"/channels/{channel}/expire"
    await still.seal(2)
    assert (await payer.call("POST", path)).status == 400
    await still.seal()
    assert (await peer.call("POST", path)).status == 400
    assert (await payer.call("POST", path)).status == 202
    await still.seal()
    assert await payer.amount("free") == 100 * CREDIT
    assert (await peer.call("POST", f"/channels/{channel}/close", signed)).status == 404
    assert (await payer.call("POST", path)).status == 404


async def test_receipts_and_the_token_match_the_real_nodes_bytes(still, vectors):
    node = await still.node(seed=bytes.fromhex(vectors["api_token"]["seed_hex"]))
    assert node.token == vectors["api_token"]["token"]
    for vector in vectors["channel_receipt"]:
        assert node.id == vector["node_id"]
        signed = await node.post("/channels/receipt", vector["inputs"])
        assert signed["payer_sig"] == vector["signature_hex"]


async def test_history_counts_all_time_and_a_window(still, payer, peer, monkeypatch):
    blank = await peer.get(f"/history/{NOBODY}")
    assert blank == {
        "node_id": NOBODY,
        **dict.fromkeys(["jobs_hosted", "jobs_paid", "heartbeats_hosted", "heartbeats_paid"], 0),
        **dict.fromkeys(["expiries", "first_height", "last_height"], 0),
        **dict.fromkeys(["earned", "spent", "recent_earned", "recent_spent"], "0"),
        "window_blocks": 259200,
        "window_partial": True,
    }
    monkeypatch.setattr(queries, "WINDOW_BLOCKS", 5)
    await pay_by_channel(still, payer, peer, 1000)
    await pay_by_channel(still, payer, peer, 200)
    await still.seal(2)
    assert (await payer.get(f"/history/{peer.id}"))["recent_earned"] == "1188"
    await still.seal()
    both = {"first_height": 4, "last_height": 6, "window_blocks": 5, "window_partial": False}
    hosting = {"node_id": peer.id, "jobs_hosted": 2, "earned": "1188", "recent_earned": "198"}
    paying = {"node_id": payer.id, "jobs_paid": 2, "spent": "1200", "recent_spent": "200"}
    assert await payer.get(f"/history/{peer.id}") == blank | both | hosting
    assert await peer.get(f"/history/{payer.id}") == blank | both | paying


async def test_paging_by_height_loses_no_transaction(still, payer):
    sent = []
    for size in (3, 1, 9, 2, 4, 1):
        for _ in range(size):
            sent.append((await payer.post("/transfer", {"to": NOBODY, "amount": 1}))["tx_id"])
        await still.seal()
    for limit in (0, 1, 2, 4, 5, 20, 21):
        seen, cursor = [], ""
        while page := await payer.get(f"/transactions/{NOBODY}?limit={limit}{cursor}"):
            seen += [row["tx_id"] for row in page]
            cursor = f"&before={page[-1]['height']}"
            assert len(page) >= limit or len(seen) == len(sent)
        assert seen == sent[::-1]


async def test_a_page_is_100_by_default_and_500_at_most(still, peer):
    await still.seal(600)
    path = f"/transactions/{still.bank.id}"
    rewards = await peer.get(path)
    assert [row["height"] for row in rewards] == list(range(601, 501, -1))
    assert {(r["kind"], r["amount"], r["counterparty"], r["direction"]) for r in rewards} == {
        ("UptimeReward", str(1000 * CREDIT), None, "in")
    }
    assert len(await peer.get(f"{path}?limit=9999&before={2**64 - 1}")) == 500
    assert await peer.get(f"{path}?before=0") == []


async def test_a_bond_is_locked_until_2016_blocks_after_unbonding(still, payer, peer):
    await pay_by_channel(still, payer, peer, 1000)
    await still.fund(peer, 5000)
    assert (await peer.call("POST", "/unbond")).status == 400
    assert (await peer.call("POST", "/bond", {"amount": 6000})).status == 402
    await peer.post("/bond", {"amount": 500})
    assert await peer.amount("weight") == 500
    await peer.post("/bond", {"amount": 1500})
    status = await peer.get("/status")
    shown = [status[name] for name in ("bond", "locked_bond", "weight", "free", "balance")]
    assert shown == ["2000", "2000", "990", "3990", "5990"]
    await peer.post("/unbond")
    await still.seal(2016)
    assert await peer.amount("bond") == 2000
    await still.seal()
    assert (await peer.amount("bond"), await peer.amount("free")) == (0, 5990)


async def test_nodes_take_turns_and_agree_on_the_beacon(network):
    one, two = await network.node(), await network.node()
    await one.funded(3000 * CREDIT)
    await two.funded(3000 * CREDIT)
    async with two.stream("blocks", {"Last-Event-ID": "0"}) as block:
        beacon = await one.get("/beacon")
        for _ in range(beacon["height"]):
            _, last = await block()
    assert beacon == {"height": last["index"], "hash": last["hash"]}
