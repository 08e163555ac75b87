"""The release at 0748b7a wrote the files in `2/`, and `2/facts.json` says what it had stored.

Never write them again with a later release. It was killed with two calls and three sessions open.
"""

import asyncio
import json
import os
import shutil
import signal
from collections import Counter
from fractions import Fraction
from pathlib import Path

import pytest

from ce_gateway import migrations
from ce_gateway.payments import ledger, open_attempts
from ce_gateway.payments.accounts import journal, reports
from ce_gateway.store import MIGRATED
from ce_gateway.store.local import LocalStore
from ce_gateway_tickets.keystore import write_keystore
from ce_gateway_tickets.protocol.keys import Key
from tests.customers.shop import bearer
from tests.formats.saved import restored
from tests.support.books import Rail, all_balances, charges, exactly_paid_in
from tests.support.process import COMMAND, run_command
from tests.support.waiting import eventually

SAVED = Path(__file__).with_name("2")
FACTS = json.loads((SAVED / "facts.json").read_text())
FIXED = {"price": 1, "unit": "fixed"}


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "saved")


@pytest.fixture(params=["sqlite", "valkey"])
async def seller(request, stack, orchestrator, saved):
    sections = await restored(request.param, saved, stack) | {"customers": {}}
    seller = await orchestrator(Rail(), sections=sections, heartbeat_ttl="1h")
    seller.facts, seller.store = FACTS[request.param], seller.gateway.store
    secret = seller.facts["secrets"]["fixed"]
    await seller.register(
        runner_id="fixed", secret=secret, mode="single-shot", capacity=5, price_info=FIXED
    )
    return seller


async def rebuilt_balances(store):
    """Each must be the sum of its entries, less its holds."""
    sums, balances = Counter(), await all_balances(store)
    for entry in map(journal.decode, (await store.scan(journal.ENTRIES)).values()):
        sums[entry.rail, entry.payer] += journal.SIGNS[entry.kind] * entry.amount
    assert sums == Counter({who: each.available + each.held for who, each in balances.items()})
    return balances


async def after_the_orphans(seller):
    async def closed():
        return not await seller.store.scan(ledger.OF_CALLS)

    await eventually(closed, within=30)
    return await rebuilt_balances(seller.store)


async def test_every_entry_and_total_is_still_there(seller):
    now = {each["id"]: each for each in await charges(seller.store, "all")}
    for entry in seller.facts["entries"]:
        assert now[entry["id"]] == entry | {"model": "", "key": ""}
    rows = await reports.totals(seller.store, ("day", "payer"), reports.Selection())
    assert [row for row in seller.facts["earnings"]["rows"] if row not in rows] == []
    (eris,), _ = await reports.entries(seller.store, reports.Selection(payer="ERIN"))
    selection = reports.Selection(request_id=eris["request_id"])
    assert await reports.entries(seller.store, selection) == ([eris], None)


async def test_balances_are_whole_and_get_an_opening_entry_where_they_need_one(seller):
    balances = await after_the_orphans(seller)
    assert exactly_paid_in(balances["test", "Alice"]) == Fraction(1001, 3)
    assert exactly_paid_in(balances["test", "carol"]) == Fraction(200001, 2)
    openings = {each["payer"]: each["amount"] for each in await charges(seller.store, "opening")}
    assert (openings["Alice"], openings["erin"]) == ("333", "500")
    # A customer's credits were entries already.
    assert not [payer for payer in openings if payer.startswith("cus_")]
    summary = await reports.summary(seller.store, reports.Selection(), ())
    for row in summary:
        theirs = [each for (rail, _), each in balances.items() if rail == row["rail"]]
        assert int(row["owed"]) == sum(each.available + each.held for each in theirs)


async def test_calls_that_were_open_are_charged_what_they_had_served(seller):
    balances = await after_the_orphans(seller)
    lost = {e["payer"]: e["amount"] for e in await charges(seller.store) if "lost" in e["outcome"]}
    assert lost["gus"] == "0" and lost["fay"] in ("200", "300")
    assert (balances["test", "fay"].held, balances["test", "gus"].available) == (0, 100)


async def test_keys_proofs_and_collections_are_as_they_were(seller):
    async def status(headers):
        return (await seller.call("/", "fixed", headers=headers)).status

    facts = seller.facts
    assert await status(bearer(facts["key"])) == 200
    assert await status(bearer(facts["revoked_key"])) == 401
    assert await status(facts["spent_proof"]) == 403
    assert await status({"Pay": "- 1 1", "Payer": "bob"}) == 200
    (attempt,) = await open_attempts(seller.store, "x402")
    assert (attempt.payer, attempt.amount) == (facts["x402_payer"], 10_000)
    await after_the_orphans(seller)


async def test_open_sessions_go_on_and_are_charged_at_their_quoted_price(seller, http):
    live, room = (f"{seller.url}/apps/{runner}/session" for runner in ("live", "room"))
    carols, facts = f"{live}/{seller.facts['live_session']}", seller.facts
    top_up = await http.post(
        f"{carols}/payment", headers={"Pay": f"{facts['live_session']} 1 50", "Payer": "carol"}
    )
    assert top_up.headers["Gateway-Hold"] == "100050"
    for url in (carols, f"{live}/{facts['drawing_session']}", f"{room}/{facts['fixed_session']}"):
        assert (await http.post(f"{url}/stop")).ok
    ended = await http.get(f"{live}/{facts['ended_session']}/app")
    assert (await ended.json())["reason"] == "client_stop"
    balances = await after_the_orphans(seller)
    assert not any(each.held or each.holds for each in balances.values())
    (entry,) = (each for each in await charges(seller.store) if each["payer"] == "carol")
    seconds = entry["usage"]["seconds"]
    assert (entry["amount"], entry["usd"]) == (str(100 * seconds), str(seconds))
    assert balances["test", "dave"].charged == 100


async def test_a_migration_that_is_interrupted_anywhere_ends_the_same(tmp_path, monkeypatch):
    async def migrated(name, interruptions):
        folder = shutil.copytree(SAVED / "data_dir", tmp_path / name)
        while True:
            await (store := LocalStore(lambda: folder)).open()
            transact, steps = (
                store.transact,
                iter(range(interruptions[0] if interruptions else 999)),
            )

            def until_killed(change, transact=transact, steps=steps):
                if next(steps, None) is None:
                    raise InterruptedError
                return transact(change)

            store.transact = until_killed
            try:
                await migrations.run(store)
                store.transact = transact
                assert await store.get(MIGRATED) is not None and not await store.scan("migrating")
                totals = await reports.totals(store, ("day", "payer"), reports.Selection())
                return await rebuilt_balances(store), totals, await store.scan("session")
            except InterruptedError:
                interruptions = interruptions[1:]
            finally:
                await store.close()

    monkeypatch.setattr(migrations, "AT_ONCE", 3)
    expected = await migrated("whole", [])
    for steps in range(2, 26):
        assert await migrated(f"after {steps}", [steps, 3]) == expected


async def test_totals_outlive_entries_that_had_expired(saved):
    await (store := LocalStore(lambda: saved / "data_dir")).open()
    names = list(await store.scan("sorted_entry"))
    await store.transact(lambda tx: [tx.delete(f"sorted_entry/{name}") for name in names[::2]])
    await migrations.run(store)
    rows = await reports.totals(store, ("day", "payer"), reports.Selection())
    assert rows == FACTS["sqlite"]["earnings"]["rows"]
    await rebuilt_balances(store)
    await store.close()


async def test_a_command_reads_an_older_store_and_leaves_it_as_it_is(saved):
    file = saved / "data_dir" / "state.sqlite"
    before = await asyncio.to_thread(file.read_bytes)
    arguments = "--by", "day,payer", "--json", "--set", f"data_dir={file.parent}"
    status, out, err = await run_command("earnings", *arguments)
    assert (status, json.loads(out)["rows"]) == (0, FACTS["sqlite"]["earnings"]["rows"]), err
    assert await asyncio.to_thread(file.read_bytes) == before


async def test_pay_resumes_its_budget_from_an_older_state_folder(saved, stack):
    write_keystore(saved / "wallet.json", Key.generate(), "", light=True)
    flags = "--listen=127.0.0.1:0", "--wallet=wallet.json", "--network=dev", "--budget=1"
    process = await asyncio.create_subprocess_exec(
        *(*COMMAND, "pay", *flags, "--state-dir=pay", f"--url={FACTS['sqlite']['pay_target']}"),
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"CE_WALLET_PASSWORD": ""},
        cwd=saved,
    )
    stack.callback(lambda: process.returncode is None and process.kill())
    await process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert (await process.communicate())[0] == b"In all, spent 0.02 USD of 1 USD\n"
