"""What the core does for any rail."""

import pytest

from ce_gateway.money import PARTS_PER_USD
from ce_gateway.payments import ledger
from ce_gateway.payments.accounts import journal
from ce_gateway.payments.collection import Attempt, begin_attempt
from tests.support.backups import back_up, restore, same_place
from tests.support.books import Rail, charges, paying, settled_books
from tests.support.waiting import eventually

FEE, BY_THE_HOUR = {"price": 1, "unit": "fixed"}, {"price": 36, "unit": "hour"}


@pytest.mark.parametrize(
    ("store_sections", "is_lost"), [({}, False), ({}, True)], ids=["readable", "lost"]
)
async def test_a_challenge_from_before_is_void_and_a_new_one_works(orchestrator, tmp_path, is_lost):
    async def challenge():
        return (await (await orch.call()).json())["manifest"]

    orch = await orchestrator(Rail(), heartbeat_ttl="1h")
    await orch.register(mode="single-shot", price_info=FEE)
    saved = await back_up(orch.gateway, tmp_path / "one.backup")
    proof = paying(100, manifest=await challenge())
    assert (await orch.call(headers=proof)).status == 200
    await restore(orch.gateway, saved, is_lost)
    orch = await orchestrator(Rail(), sections=same_place(orch.gateway))
    assert (await orch.call(headers=proof)).status == 403
    assert (await orch.call(headers=paying(100, manifest=await challenge()))).status == 200


async def test_a_proof_that_needs_no_challenge_keeps_its_guard(orchestrator, tmp_path):
    orch = await orchestrator(Rail(), heartbeat_ttl="1h")
    await orch.register(mode="single-shot", price_info=FEE)
    saved = await back_up(orch.gateway, tmp_path / "one.backup")
    assert (await orch.call(headers=(proof := paying(100)))).status == 200
    await settled_books(orch)
    assert "1 payment, of 1 USD" in await restore(orch.gateway, saved)
    orch = await orchestrator(Rail(), sections=same_place(orch.gateway))
    assert (await orch.call(headers=proof)).headers["Gateway-Refusal"] == "replay"


async def test_a_session_that_was_open_ends_at_once_and_frees_its_slot(orchestrator, tmp_path):
    orch = await orchestrator(Rail(), heartbeat_ttl="1h")
    await orch.register(capacity=1, price_info=BY_THE_HOUR)
    session = await orch.reserve(headers=paying(1000))
    saved = await back_up(orch.gateway, tmp_path / "one.backup")
    await session.stop()
    assert "1 open session will end" in await restore(orch.gateway, saved)
    orch = await orchestrator(Rail(), sections=same_place(orch.gateway))
    (entry,) = await eventually(lambda: charges(orch.gateway.store))
    assert entry["outcome"] == "gateway_lost" and int(entry["amount"]) < 30
    await orch.reserve(headers=paying(1000))
    assert (await orch.try_reserve(headers=paying(1000))).status == 503
    await settled_books(orch)


async def test_a_refund_that_is_lost_is_named(orchestrator, tmp_path):
    orch = await orchestrator(Rail(), heartbeat_ttl="1h")
    await orch.register(mode="single-shot", price_info=FEE)
    saved = await back_up(orch.gateway, tmp_path / "one.backup")
    for _ in range(2):
        assert (await orch.call(headers=paying(100))).status == 200
    await settled_books(orch)
    entries = map(journal.decode, (await orch.gateway.store.scan(journal.ENTRIES)).values())
    charge = next(each for each in entries if each.kind == "charge")
    await orch.gateway.store.transact(lambda tx: ledger.refund(tx, charge, 0, 1))
    said = await restore(orch.gateway, saved)
    assert "2 charges, of 1 USD after refunds" in said and "1 refund, of 1 USD" in said


async def test_a_payment_of_unknown_outcome_that_is_lost_is_named(orchestrator, tmp_path):
    orch = await orchestrator(Rail())
    saved = await back_up(orch.gateway, tmp_path / "one.backup")
    attempt = Attempt("1", "test", "alice", 100, journal.now_ms(), "", "", PARTS_PER_USD)
    await orch.gateway.store.transact(lambda tx: begin_attempt(tx, attempt))
    said = await restore(orch.gateway, saved)
    assert "1 unknown payment, of 1 USD" in said and '"alice"' in said
