"""Release 0.1.0 wrote the files in `1/`, and `1/facts.json` says what it had stored in them.

Never write them again with a later release. Their keys hold play money.
"""

import base64
import json
import shutil
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import pytest

from ce_gateway.store.local import LocalStore
from ce_gateway_credits import tabs
from ce_gateway_signer.state import open_state
from ce_gateway_tickets.chain.network import network_of
from ce_gateway_tickets.recipient.winners import decode_winner
from tests.formats.saved import restored
from tests.support.books import all_balances
from tests.support.credits import CREDIT, FIXED, section
from tests.support.node import Node
from tests.support.orchestrator import Session
from tests.support.signer import Signer
from tests.tickets.prices import CERTAIN, FACE

SAVED = Path(__file__).with_name("1")
FACTS = json.loads((SAVED / "facts.json").read_text())


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "saved")


async def open_node(start, http, saved):
    settings = {"listen": "127.0.0.1:0", "log": str(saved / "network.sqlite")}
    gateway = await start({"data_dir": saved / "node", "node": settings})
    return Node(http, gateway.urls["node"], saved / "node")


@pytest.fixture(params=["sqlite", "valkey"])
async def seller(request, stack, orchestrator, start, http, saved):
    node = await open_node(start, http, saved)
    sections = await restored(request.param, saved, stack)
    sections["credits"] = section(node, idle_timeout="36500d")
    seller = await orchestrator(sections=sections, heartbeat_ttl="1h")
    seller.facts = FACTS[request.param]
    secret = seller.facts["heartbeat_secret"]
    await seller.register(secret=secret, mode="single-shot", capacity=5, price_info=FIXED)
    return seller


async def settled(seller):
    await seller.gateway.backlog.catch_up()
    return await all_balances(seller.gateway.store)


async def test_runners_sessions_and_channels_are_still_there(seller, http):
    assert len(await seller.runners()) >= 3
    control = f"{seller.url}/apps/live/session/{seller.facts['credits_session']}"
    assert (await http.get(f"{seller.url}/ai/trickle/{seller.facts['trickle_channel']}/next")).ok
    assert (await http.post(f"{control}/payment", headers=seller.facts["next_receipt"])).ok
    status = await (await http.get(f"{seller.admin_url}/status")).json()
    (paid,) = (each for each in status["sessions"] if each["rail"] == "credits")
    assert int(paid["credited"]) == 101 * CREDIT
    session = Session(seller, "", f"{control}/app", control)
    await session.stop()
    assert await session.end_reason() == "client_stop"


async def test_a_spent_receipt_stays_spent_and_the_totals_carry_over(seller, http):
    assert (await seller.call(headers=seller.facts["spent_receipt"])).status == 403
    status = await (await http.get(f"{seller.admin_url}/status")).json()
    # Format 1 also counted the open sessions' credit, and a fee that bought nothing.
    assert int(status["earnings"][0]["amount"]) == (104 - 100 - 1) * CREDIT
    assert [row["rail"] for row in status["earnings"]] == [
        r["rail"] for r in seller.facts["earnings"]
    ]
    assert await seller.metric("unredeemed_value", rail="credits") == 104 * CREDIT


async def test_a_manifest_id_is_still_read(seller, monkeypatch):
    then = SimpleNamespace(time=lambda: seller.facts["written_at"])
    for module in ("manifests", "sales"):
        monkeypatch.setattr(f"ce_gateway.payments.{module}.time", then)
    terms = await seller.gateway.orchestrator.terms("credits", seller.facts["manifest_id"])
    assert (terms.runner_id, terms.price, terms.unit) == ("r1", CREDIT, "fixed")


async def test_winners_the_dev_chain_the_outbox_and_a_signers_state_open(start, http, saved):
    facts = FACTS["sqlite"]
    sections = {
        "data_dir": saved / "data_dir",
        "settle_interval": "1h",
        "chain": {"network": "dev"},
        "tickets": CERTAIN,
        "signer": {"listen": "127.0.0.1:0"},
        "kafka": {"broker": "kafka://127.0.0.1:11999", "topic": "t"},
    }
    signer = Signer(gateway := await start(sections), http)
    assert await signer.address() == facts["signer"]
    assert await signer.metric("signer_kafka_pending_events") == 1
    winners = await gateway.store.scan("winner_dev") | await gateway.store.scan("settled_dev")
    assert [decode_winner(each).ticket.params.face_value for each in winners.values()] == [FACE] * 6

    chain, _ = await network_of(gateway)
    funds = await chain.read_funds(payer := bytes.fromhex(facts["signer"][2:]), bytes(20))
    assert (int(facts["deposit"]) - funds.deposit) in range(0, 6 * FACE + 1, FACE)
    signed, signature = (base64.b64decode(facts["signer_state"][part]) for part in ("state", "sig"))
    assert open_state(signed, signature, payer).manifest_id == facts["tickets_session"]


@pytest.mark.parametrize("rebuilt", [False, True])
async def test_a_node_opens_its_database_and_replays_its_log(saved, start, http, rebuilt):
    if rebuilt:
        (saved / "node" / "node.sqlite").unlink()
    node, facts = await open_node(start, http, saved), FACTS["node"]
    assert node.id == facts["id"]
    assert await node.amount("height") >= facts["height"]
    assert await node.get("/channels") == facts["channels"]
    assert await node.get(f"/transactions/{facts['buyer']}") == facts["buyer_history"]


async def test_a_fee_that_bought_nothing_still_buys_a_call(seller):
    headers = seller.facts["unserved_receipt"]
    assert [(await seller.call(headers=headers)).status for _ in range(2)] == [200, 403]
    assert (await settled(seller))["credits", FACTS["node"]["buyer"]].charged == CREDIT


async def test_an_open_session_is_charged_for_its_seconds_and_no_longer_for_its_credit(
    seller, http
):
    await http.post(f"{seller.url}/apps/live/session/{seller.facts['credits_session']}/stop")
    balance = (await settled(seller))["credits", FACTS["node"]["buyer"]]
    assert (balance.paid_in, balance.held) == (100 * CREDIT, 0)
    status = await (await http.get(f"{seller.admin_url}/status")).json()
    assert int(status["earnings"][0]["amount"]) == 3 * CREDIT + balance.charged < 50 * CREDIT


async def test_what_a_receipt_promised_beyond_its_calls_is_credited_once(saved):
    def overpay(tx):
        tab = tabs.load(tx, FACTS["sqlite"]["channel"])
        tab.highest += 7 * CREDIT
        tabs.save(tx, tab)

    await (store := LocalStore(lambda: saved / "data_dir")).open()
    await store.transact(overpay)
    for _ in range(2):
        await tabs.migrate(store, Fraction(100 * CREDIT))
    assert (await all_balances(store))["credits", FACTS["node"]["buyer"]].available == 7 * CREDIT
    await store.close()
