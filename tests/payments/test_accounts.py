"""The operator's view: `ce-gateway earnings` and the admin API."""

import csv
import json
import random
import stat
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from ce_gateway.payments import record_receipt
from ce_gateway.payments.accounts import journal, reports
from ce_gateway.payments.accounts.journal import Entry
from tests.payments.test_billing import FIXED
from tests.support.books import paying, settled_books
from tests.support.process import run_command, toml

FORMULA = '=HYPERLINK("x")'


@pytest.fixture
async def shop(paid, store_sections, tmp_path):
    orch = await paid(FIXED, "single-shot", app=FORMULA)
    for payer, amount, path in (
        ("alice", 250, "/"),
        ("alice", 1, "/status?is=500"),
        ("bob", 100, "/"),
    ):
        await orch.call(path, headers=paying(amount, payer))
        await settled_books(orch)
    await orch.gateway.store.transact(lambda tx: record_receipt(tx, "test", "alice", 200, 20))
    data_dir = orch.gateway.config.core.data_dir
    (file := tmp_path / "shop.toml").write_text(toml({"data_dir": data_dir, **store_sections}))
    token = {"Authorization": f"Bearer {(data_dir / 'admin.token').read_text().strip()}"}

    async def command(*flags):
        status, out, err = await run_command("earnings", "--config", file, *flags)
        assert status == 0, err
        return out

    orch.command = command
    orch.api = lambda path: orch.http.get(f"{orch.admin_url}/api/{path}", headers=token)
    return orch


async def test_the_api_wants_its_token(shop, http):
    file = shop.gateway.config.core.data_dir / "admin.token"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": file.read_text().strip()}):
        for path in ("earnings", "charges", "nothing"):
            assert (await http.get(f"{shop.admin_url}/api/{path}", headers=headers)).status == 401
    assert (await http.get(f"{shop.admin_url}/status")).status == 200


async def test_what_a_payer_paid_this_month_for_what_and_how_much_has_arrived(shop):
    month = datetime.now(UTC).strftime("%Y-%m")
    answer = await (
        await shop.api(f"earnings?by=app&payer=ALICE&since={month}&until={month}")
    ).json()
    row = {"app": FORMULA, "rail": "test", "calls": 1, "uncharged": 1, "amount": "100", "usd": "1"}
    standing = {"earned": "100", "earned_usd": "1", "owed": "151", "received": "180", "costs": "20"}
    assert answer["rows"] == [row]
    assert answer["rails"] == [{"rail": "test", "awaiting_settlement": "0", **standing}]
    flags = ("--by", "app", "--payer", "alice", "--since", month, "--json")
    assert json.loads(await shop.command(*flags)) == {"rows": [row], "rails": answer["rails"]}
    assert (await (await shop.api("earnings?until=2020-01-01")).json())["rows"] == []


async def test_charges_are_paged_newest_first(shop):
    first = await (await shop.api("charges?limit=2")).json()
    rest = await (await shop.api(f"charges?limit=2&next={first['next']}")).json()
    seen = [
        (each["payer"], each["outcome"], each["usd"]) for each in first["charges"] + rest["charges"]
    ]
    assert seen == [("bob", "served", "1"), ("alice", "app_error", "0"), ("alice", "served", "1")]
    assert rest["next"] is None and all(each["request_id"] for each in first["charges"])
    assert json.loads(await shop.command("--json"))["charges"] == first["charges"] + rest["charges"]


async def test_tables_and_spreadsheets_keep_text_as_text(shop):
    for flags in ((), ("--by", "app")):
        rows = list(csv.DictReader((await shop.command("--csv", *flags)).splitlines()))
        assert {row["app"] for row in rows} == {f"'{FORMULA}"}
        assert sum(int(row["amount"]) for row in rows) == 200
        assert FORMULA in await shop.command(*flags)


async def test_a_mistyped_question_is_named(shop):
    for query, text in (
        ("earnings?by=week", "by must be"),
        ("earnings?since=March", "since must be a day or a month"),
        ("earnings?since=2027-02&until=2027-01", "must not be after"),
        ("earnings?payr=bob", 'did you mean "payer"'),
        ("charges?limit=1000000", "up to 1000"),
    ):
        answer = await shop.api(query)
        assert (answer.status, text in (await answer.json())["error"]) == (400, True), query


async def test_totals_for_any_period_are_the_sums_of_their_entries(orchestrator):
    chance, store, first = (
        random.Random(3),
        (await orchestrator()).gateway.store,
        datetime.now(UTC).date(),
    )
    written = [
        (first + timedelta(chance.randrange(130)), chance.choice("ab"), n) for n in range(1, 300)
    ]

    def write(tx):
        for day, payer, amount in written:
            noon = int(datetime(day.year, day.month, day.day, 12, tzinfo=UTC).timestamp() * 1000)
            journal.write(tx, Entry("charge", noon, "test", payer, amount, app="app"))

    await store.transact(write)
    for _ in range(40):
        since, until = sorted(first + timedelta(chance.randrange(-5, 135)) for _ in range(2))
        expected = Counter()
        for day, payer, amount in written:
            expected[payer] += amount * (since <= day <= until)
        rows = await reports.totals(store, ("payer",), reports.Selection(since, until))
        assert {row["payer"]: int(row["amount"]) for row in rows} == +expected
