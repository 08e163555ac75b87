"""The ledger against a model, and the accounts against the ledger."""

# ruff: noqa: B023

import random
import time
from collections import Counter
from fractions import Fraction

import pytest

from ce_gateway.payments import ledger
from ce_gateway.payments.accounts import journal, reports, retention
from ce_gateway.payments.ledger import Charge, Hold, Unbalanced
from tests.support.books import all_balances, audit, charges


@pytest.fixture
async def store(orchestrator):
    return (await orchestrator()).gateway.store


@pytest.mark.parametrize("seed", range(3))
async def test_every_balance_can_be_rebuilt_from_its_entries(store, seed):
    chance, holds = random.Random(seed), {}
    paid_in, has, earned = Counter(), Counter(), Counter()
    for step in range(400):
        payer, amount = chance.choice(["ada", "Bob", "ünï\tcode"]), chance.randint(1, 100)
        key = chance.choice([*holds, f"session_hold/{step}"])
        hold = holds.get(key)
        match chance.choice(
            ["proof", "credit", "debit", *["hold"] * 3, "extend", "charge", "release"]
        ):
            case "proof" | "credit" as kind:
                worth = Fraction(amount * 3, chance.randint(1, 3))
                write = ledger.credit if kind == "proof" else ledger.record_credit
                await store.transact(lambda tx: write(tx, "test", payer, worth, 0))
                has[payer] += int(paid_in[payer] + worth) - int(paid_in[payer])
                paid_in[payer] += worth
            case "debit":
                await store.transact(lambda tx: ledger.record_debit(tx, "test", payer, amount, 0))
                has[payer] -= amount
            case "hold":
                model, runner = chance.choice("mn"), chance.choice("rs")
                new = Hold("test", payer, amount, f"request{step}", "app", runner, model)
                opening = store.transact(lambda tx: ledger.hold(tx, f"session_hold/{step}", new))
                if amount > has[payer]:
                    with pytest.raises(Unbalanced):
                        await opening
                    continue
                await opening
                holds[f"session_hold/{step}"] = new
                has[payer] -= amount
            case "extend":
                grown = await store.transact(lambda tx: ledger.extend(tx, key, amount))
                assert (grown is None) == (hold is None)
                if hold is not None:
                    assert grown.amount - hold.amount == max(min(amount, has[hold.payer]), 0)
                    has[hold.payer] -= grown.amount - hold.amount
                    holds[key] = grown
            case "charge" if hold is not None:
                entry = hold.entry(Charge(used := chance.randint(0, hold.amount)), "served")
                closed = [
                    await store.transact(lambda tx: ledger.charge(tx, key, entry)) for _ in "12"
                ]
                assert closed == [True, False]
                has[hold.payer] += holds.pop(key).amount - used
                earned[hold.model, hold.runner] += used
            case "release" if hold is not None:
                await store.transact(lambda tx: ledger.release(tx, key))
                has[hold.payer] += holds.pop(key).amount
    assert {payer: each.available for (_, payer), each in (await audit(store)).items()} == has
    assert any(each.taken_back and each.charged for each in (await all_balances(store)).values())

    store.horizon = lambda: time.time() + journal.KEEP_ENTRIES + 3600
    await retention.sum_old_charges(store)
    assert not await store.scan(journal.OF_REQUEST)
    assert len(await charges(store)) <= len(has) * len(earned) * 2
    assert {payer: each.available for (_, payer), each in (await audit(store)).items()} == has
    rows = await reports.totals(store, ("model", "runner"), reports.Selection())
    assert {(row["model"], row["runner"]): int(row["amount"]) for row in rows} == earned


async def test_a_charge_above_its_hold_writes_nothing(store):
    hold = Hold("test", "ada", 10, "request", "app", "runner")
    await store.transact(lambda tx: ledger.record_credit(tx, "test", "ada", 50, 0))
    await store.transact(lambda tx: ledger.hold(tx, "session_hold/one", hold))
    for amount in (11, -1):
        entry = hold.entry(Charge(amount), "served")
        with pytest.raises(Unbalanced):
            await store.transact(lambda tx: ledger.charge(tx, "session_hold/one", entry))
    assert (await audit(store))["test", "ada"].held == 10


async def test_one_payers_entries_and_one_requests_are_found_without_a_scan(store, monkeypatch):
    def write(tx):
        for number in range(3000):
            payer = "0xAb" if number % 1000 == 7 else f"payer{number}"
            journal.write(
                tx, journal.Entry("charge", journal.now_ms(), "test", payer, 1, 0, f"r{number}")
            )

    async def counted(*arguments, **options):
        read.extend(found := await page(*arguments, **options))
        return found

    await store.transact(write)
    page, read = store.page, []
    monkeypatch.setattr(store, "page", counted)
    theirs, _ = await reports.entries(store, reports.Selection(payer="0xaB"))
    (one,), _ = await reports.entries(store, reports.Selection(request_id="r20"))
    assert [each["request_id"] for each in theirs] == ["r2007", "r1007", "r7"]
    assert (one["payer"], len(read)) == ("payer20", 4)


async def test_paging_by_payer_reads_each_total_about_once(store, monkeypatch):
    def write(tx):
        for number in range(1200):
            when = journal.now_ms() - number % 2 * 40 * journal.DAY_MS
            journal.write(
                tx, journal.Entry("charge", when, "test", f"p{number // 2}", 1, app="app")
            )

    async def counted(*arguments):
        read.extend(found := await page(*arguments))
        return found

    await store.transact(write)
    page, read, rows, after = store.page, [], [], ""
    monkeypatch.setattr(store, "page", counted)
    monkeypatch.setattr(reports, "MAX_ROWS", 100)
    monkeypatch.setattr(reports, "PAGE", 50)
    while after is not None:
        some, after = await reports.total_page(store, ("payer",), reports.Selection(), after)
        rows += some
    assert sorted((row["payer"], row["calls"]) for row in rows) == sorted(
        (f"p{number}", 2) for number in range(600)
    )
    assert len(read) < 2 * 1200
