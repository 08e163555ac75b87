"""Past `cluster.max_entries`, old charges are added up, and no money goes missing."""

import csv

import pytest

from ce_gateway import Refusal
from ce_gateway.payments import ledger, record_credit, record_debit
from ce_gateway.payments.accounts import journal, reports, retention
from ce_gateway.payments.accounts.spreadsheets import statement
from ce_gateway.payments.ledger import Charge, Hold
from tests.support.books import audit, charges

CENT = 10**16


async def sell(store, count, payer="ada", model="small"):
    def one(tx, number):
        hold = Hold("test", payer, 1, f"{payer}-{model}-{number}", "app", "r1", model)
        ledger.hold(tx, "hold/it", hold)
        ledger.charge(tx, "hold/it", hold.entry(Charge(1, CENT, {"tokens": 7}), "served"))

    await store.transact(lambda tx: [one(tx, number) for number in range(count)])


@pytest.fixture
async def store(valkey, connect):
    store = await connect(url=valkey.url, max_entries=10)
    await store.transact(lambda tx: record_credit(tx, "test", "ada", 100, 1, "first"))
    await sell(store, 20)
    await sell(store, 5, model="large")
    await store.transact(lambda tx: record_debit(tx, "test", "ada", 3, "0.03", "back"))
    await sell(store, 15)
    return store


async def test_money_in_and_out_stays_and_the_charges_still_add_up(store):
    await retention.sum_old_charges(store)
    await audit(store)
    assert [each["reference"] for each in await charges(store, "credit,debit")] == ["first", "back"]
    large, small, *recent = await charges(store)
    assert (large["model"], large["amount"], small["amount"]) == ("large", "5", "25")
    assert (small["outcome"], small["usage"]) == ("summed", {"tokens": 175})
    assert small["reference"] == "25 calls of this day, added up"
    assert [each["outcome"] for each in recent] == ["served"] * 10
    assert len(await store.scan(journal.OF_PAYER)) == 14
    assert len(await store.scan(journal.OF_REQUEST)) == 10

    await sell(store, 4)
    await retention.sum_old_charges(store)
    assert (await charges(store))[1]["reference"] == "29 calls of this day, added up"
    await audit(store)


async def test_a_statement_has_every_movement_and_says_what_was_added_up(store):
    await retention.sum_old_charges(store)
    pieces = [each async for each in statement(store, "test", "ada", 100, reports.Selection())]
    rows = list(csv.DictReader("".join(pieces).splitlines()))
    assert [(row["kind"], row["outcome"], row["balance_usd"]) for row in rows[:5]] == [
        ("opening_balance", "", "0"),
        ("credit", "", "1"),
        ("charge", "summed", "0.95"),
        ("debit", "", "0.92"),
        ("charge", "summed", "0.67"),
    ]
    assert rows[-1]["balance_usd"] == "0.57"


@pytest.mark.parametrize(
    "report",
    [
        lambda store: statement(store, "test", "ada", 100, reports.Selection()),
        lambda store: reports.earnings(store, reports.Selection()),
    ],
)
async def test_a_report_that_would_count_a_charge_twice_or_never_breaks_off(
    store, report, monkeypatch
):
    monkeypatch.setattr(reports, "PAGE", 15)
    await anext(pages := report(store))
    await retention.sum_old_charges(store)
    with pytest.raises(Refusal, match="ask for it again"):
        await anext(pages)


async def test_summing_goes_on_after_a_wrong_clock_has_been_set(store):
    next_year = journal.name_at(journal.now_ms() + 365 * journal.DAY_MS)
    await retention.sum_old_charges(store)
    await store.transact(lambda tx: tx.put(retention.SUMMED_UP_TO, next_year.encode()))
    await sell(store, 4)
    await retention.sum_old_charges(store)
    assert (await charges(store))[1]["reference"] == "29 calls of this day, added up"
    await audit(store)
