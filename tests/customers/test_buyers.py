"""Several keys, and a buyer's own routes."""

import asyncio
import csv
import time
from collections import Counter
from fractions import Fraction

import pytest

from ce_gateway import Refusal, hookimpl
from ce_gateway.payments import Entry, Meter, Rates
from ce_gateway.payments.accounts import journal, reports, retention
from ce_gateway_customers import accounts, keyring, records
from tests.customers.shop import Shop, bearer, on_sqlite, on_valkey
from tests.support.books import charges, settled_books
from tests.support.waiting import eventually

ROUTES = ("/account", "/usage", "/charges", "/statement.csv", "/keys")


async def further_key(seller, first, **terms):
    return await seller.json(first, "/keys", "POST", terms)


async def test_racing_calls_stop_at_a_keys_budget(shop, store_sections):
    sellers = [await shop() for _ in range(2 if store_sections else 1)]
    first = await sellers[0].key("100")
    key = (await further_key(sellers[0], first, name="ci", budget_usd="2.6"))["key"]
    answers = await asyncio.gather(*(sellers[n % len(sellers)].get(key) for n in range(60)))
    reasons = Counter(each.headers.get("Gateway-Refusal") for each in answers)
    assert reasons == {None: 10, "over_budget": 50}
    assert len(await sellers[0].charges()) == 10
    assert (await sellers[-1].get(first)).status == 200
    rotated = await sellers[0].json(first, "/keys/CI/rotate", "POST")
    assert (rotated["budget_usd"], rotated["budget_left_usd"]) == ("2.6", "0.1")
    assert [(await sellers[-1].get(each)).status for each in (key, rotated["key"])] == [401, 402]


@on_sqlite
async def test_a_call_that_is_not_charged_leaves_the_budget_whole(shop, app):
    async def broken(request):
        raise RuntimeError

    app.handlers["/broken"] = broken
    seller = await shop()
    key = (await further_key(seller, await seller.key(), budget_usd="0.25"))["key"]
    paths = ("/broken", "/broken", "/work", "/work")
    assert [(await seller.get(key, path)).status for path in paths] == [500, 500, 200, 402]


@pytest.mark.parametrize("ending", ["rotated", "budget", "deleted", "stopped"])
async def test_a_session_ends_with_its_key(orchestrator, http, ending):
    orch = await orchestrator(sections={"customers": {}}, heartbeat_ttl="1h")
    await orch.register(price_info={"price": "36", "unit": "hour"})
    seller = Shop(http, orch.gateway.urls, orch.gateway.config.core.data_dir, orch.gateway)
    await seller.key("100")
    terms = {"budget_usd": "0.25"} if ending == "budget" else {}
    _, made = await seller.admin("POST", "/ada/keys", terms)
    await orch.reserve(headers=bearer(made["key"]))
    if ending == "deleted":
        await seller.admin("DELETE", f"/ada/keys/{made['id']}")
    if ending == "rotated":
        await seller.admin("POST", f"/ada/keys/{made['id']}/rotate")
    if ending == "stopped":
        await orch.gateway.store.transact(lambda tx: accounts.stop(tx, "ada", "dispute"))

    async def has_ended():
        await orch.skip(2)
        return await charges(orch.gateway.store)

    await eventually(has_ended)
    (entry,) = await seller.charges()
    assert (entry["key"], entry["usd"]) == (made["id"], "0.25" if terms else "0.1")


async def test_metered_calls_on_a_session_keep_its_keys_budget_and_discount(orchestrator, http):
    class Metered:
        @hookimpl
        def meter_session_call(self):
            meter = Meter(Rates({"frames": "1"}), {"frames": 1})
            meter.counts["frames"] = 1
            return meter

    orch = await orchestrator(Metered(), sections={"customers": {}}, heartbeat_ttl="1h")
    await orch.register(price_info={"price": "1", "unit": "fixed"})
    seller = Shop(http, orch.gateway.urls, orch.gateway.config.core.data_dir, orch.gateway)
    await seller.key("100")
    await seller.admin("PATCH", "/ada", {"discount_percent": 50})
    _, made = await seller.admin("POST", "/ada/keys", {"budget_usd": "1.5"})
    session = await orch.reserve(headers=bearer(made["key"]))
    assert [(await session.get()).status for _ in range(3)] == [200, 200, 402]
    assert [(each["key"], each["usd"]) for each in await seller.charges()] == [
        (made["id"], "0.5")
    ] * 3


@on_sqlite
async def test_a_key_expires_and_is_only_for_its_models(shop, http):
    class Models:
        @hookimpl
        def requestheaders(self, flow):
            flow.model = flow.request.query.get("model")

    seller = await shop(Models())
    first, soon = await seller.key("9"), int(time.time()) + 2
    key = (await further_key(seller, first, expires=soon, models=["small"]))["key"]
    paths = ("/?model=small", "/?model=large", "/")
    assert [(await seller.get(key, path)).status for path in paths] == [200, 403, 403]
    await asyncio.sleep(soon - time.time() + 0.01)
    for path in (paths[0], "/_ce/usage", "/_ce/balance"):
        assert (await seller.get(key, path)).headers["Gateway-Refusal"] == "key_expired"
    for given, shown in (
        ("2990-03-31", "2990-04-01T00"),
        ("2990-03-31T12:00+02:00", "2990-03-31T10"),
    ):
        assert (await further_key(seller, first, expires=given))["expires"] == f"{shown}:00:00Z"


@on_valkey
async def test_keys_come_and_go_at_once_on_every_replica(shop):
    one, other = await shop(), await shop()
    first = await one.key("9")
    kept, deleted = [await further_key(one, first) for _ in range(2)]
    assert (await other.get(deleted["key"])).status == 200
    await one.json(first, f"/keys/{deleted['id']}", "DELETE")
    assert [(await other.get(each["key"])).status for each in (deleted, kept)] == [401, 200]
    await one.admin("POST", "/ada/rekey")
    assert [(await other.get(each)).status for each in (first, kept["key"])] == [401, 200]
    await one.admin("DELETE", "/ada")
    await one.admin("POST", "/ada/rekey")
    assert (await other.get(kept["key"])).status == 401


@on_sqlite
async def test_bad_keys_are_refused_and_their_number_is_limited(shop, monkeypatch):
    monkeypatch.setattr(keyring, "MAX_KEYS", 3)
    monkeypatch.setattr(keyring, "KEYS_A_DAY", 3)
    seller = await shop()
    first = await seller.key()
    for field, values in {
        "expires": ["2020-01-01", "soon", 10**30, "9999-12-31", ""],
        "budget_usd": [-1, "x"],
        "name": ["a\nb", " "],
        "models": ["one", list(map(str, range(21)))],
        "budget": [1],
    }.items():
        for value in values:
            answer = await seller.json(first, "/keys", "POST", {field: value}, status=400)
            assert field in answer["error"]
    await further_key(seller, first, name="ci")
    await seller.json(first, "/keys", "POST", {"name": "CI"}, status=409)
    await further_key(seller, first)
    await seller.json(first, "/keys", "POST", {}, status=409)
    own = (await seller.json(first, "/account"))["key"]["id"]
    await seller.json(first, f"/keys/{own}", "DELETE", status=409)
    fresh = (await seller.json(first, f"/keys/{own}/rotate", "POST"))["key"]
    await seller.json(first, "/keys", status=401)
    await seller.json(fresh, "/keys/ci/rotate", "POST", status=429)


async def test_a_buyer_sees_only_its_own_and_a_further_key_only_its_own_use(shop, http):
    seller = await shop()
    ada, bob = await seller.key("9"), await seller.key("9", "bob")
    ci, bobs = await further_key(seller, ada, name="ci"), await further_key(seller, bob, name="b")
    ids = [(await seller.get(key)).headers["X-Request-Id"] for key in (ada, ci["key"], bobs["key"])]
    bobs_id = (await seller.charges())[-1]["payer"]

    async def seen(key, query=""):
        return [
            each["request_id"] for each in (await seller.json(key, f"/charges?{query}"))["charges"]
        ]

    assert (await seen(ada), await seen(ci["key"], "kind=all")) == (ids[1::-1], ids[1:2])
    for query in (
        f"request_id={ids[2]}",
        f"key={bobs['id']}",
        f"request_id={ids[2]}%090",
        "next=0",
    ):
        assert await seen(ada, query) == []
    assert await seen(ci["key"], f"request_id={ids[0]}") == []
    rows = (await seller.json(ada, "/usage?by=key"))["rows"]
    assert {row["key_name"]: (row["calls"], row["usd"]) for row in rows} == {
        "": (1, "0.25"),
        "ci": (1, "0.25"),
    }
    assert [row["calls"] for row in (await seller.json(ci["key"], "/usage"))["rows"]] == [1]
    for path in ("/usage?by=payer", "/usage?by=runner", "/usage?since=x", "/charges?kind=x"):
        await seller.json(ada, path, status=400)
    for path in ("/usage", "/charges", "/statement.csv"):
        await seller.json(ada, f"{path}?payer={bobs_id}", status=400)
    for method, path in (("DELETE", ""), ("POST", "/rotate")):
        await seller.json(ada, f"/keys/{bobs['id']}{path}", method, status=404)
        await seller.json(ci["key"], f"/keys/{ci['id']}{path}", method, status=403)
    for method, path in (("GET", "/keys"), ("POST", "/keys"), ("GET", "/statement.csv")):
        await seller.json(ci["key"], path, method, status=403)
    for path in ROUTES:
        assert (await http.get(f"{seller.url}/_ce{path}")).status == 401
        answer = await seller.get(ada, f"/_ce{path}")
        assert answer.headers["Cache-Control"] == "no-store"
        text = await answer.text()
        assert not any(each in text for each in (bobs_id, ids[2], "runner", "sk-ce"))


async def test_a_statement_runs_from_its_opening_to_its_closing_balance(shop, monkeypatch):
    monkeypatch.setattr(reports, "PAGE", 2)
    seller = await shop()
    key, store = await seller.key("0"), seller.gateway.store
    for days, usd in ((500, "1"), (70, "2"), (70, "4"), (70, "8")):
        with monkeypatch.context() as past:
            then = journal.now_ms() - days * journal.DAY_MS
            past.setattr("ce_gateway.payments.ledger.now_ms", lambda then=then: then)
            await seller.admin("POST", "/ada/credit", {"usd": usd, "reference": usd})
    await seller.get(key)
    await seller.charges()
    await seller.admin("POST", "/ada/debit", {"usd": "0.5", "reference": "=refund"})
    await retention.sum_old_charges(store)

    async def lines(query):
        text = await (await seller.get(key, f"/_ce/statement.csv?{query}")).text()
        rows = csv.DictReader(text.splitlines())
        return [(row["kind"], row["reference"], row["usd"], row["balance_usd"]) for row in rows]

    yesterday = journal.date_of(journal.now_ms() // journal.DAY_MS - 1)
    assert await lines(f"since={yesterday}") == [
        ("opening_balance", "", "", "15"),
        ("charge", "", "-0.25", "14.75"),
        ("debit", "'=refund", "-0.5", "14.25"),
        ("closing_balance", "", "", "14.25"),
    ]
    balances = [row[3] for row in await lines(f"until={yesterday}")]
    assert balances == ["0", "1", "3", "7", "15", "15"]
    assert [row[3] for row in await lines("until=2020-01")] == ["0", "0"]
    moved = (await seller.json(key, "/charges?kind=credit,debit"))["charges"]
    assert sorted(each["usd"] for each in moved) == ["0.5", "1", "2", "4", "8"]
    assert [row[3] for row in await lines("since=2990-01")] == ["14.25", "14.25"]


@on_sqlite
async def test_a_buyers_routes_read_no_more_when_others_have_bought_more(shop):
    seller = await shop()
    key, store, read = await seller.key(), seller.gateway.store, []
    await seller.get(key)
    await seller.charges()

    async def counting(*arguments, page=store.page, **options):
        read.extend(found := await page(*arguments, **options))
        return found

    async def rows_read():
        read.clear()
        for path in (*ROUTES, "/usage?by=model", "/usage?by=key"):
            assert (await seller.get(key, f"/_ce{path}")).status == 200
        return len(read)

    def others(tx):
        for n in range(3000):
            fields = {"request_id": str(n), "app": "app", "model": f"m{n % 50}"}
            journal.write(
                tx, Entry("charge", journal.now_ms(), "customers", f"cus_{n}", 1, **fields)
            )

    store.page = counting
    alone = await rows_read()
    await store.transact(others)
    assert await rows_read() == alone


async def test_a_card_plugin_credits_debits_and_stops_inside_its_transaction(shop):
    seller = await shop(customers={"max_customers": 1})
    key, transact = records.new_key(), seller.gateway.store.transact
    with pytest.raises(Refusal, match="unknown"):
        await transact(lambda tx: accounts.find_buyer(tx, key, False, 1))
    buyer = await transact(lambda tx: accounts.find_buyer(tx, key, True, 1))
    await seller.key()  # The last place goes while the buyer types its card.
    credit = [await transact(lambda tx: accounts.credit(tx, buyer, Fraction(5), "r")) for _ in "12"]
    who = buyer.customer_id
    debit = [await transact(lambda tx: accounts.debit(tx, who, Fraction(1), "r")) for _ in "12"]
    assert (credit, debit, await seller.balance(key)) == ([True, False], [True, False], 4)
    further = (await further_key(seller, key))["key"]
    for change, cause, status in [
        (accounts.stop, "a", 403),
        (accounts.stop, "b", 403),
        (accounts.restore, "a", 403),
        (accounts.restore, "b", 200),
        (accounts.stop, "c", 403),
    ]:
        await transact(lambda tx, change=change, cause=cause: change(tx, who, cause))
        assert [(await seller.get(each)).status for each in (key, further)] == [status] * 2
    assert not (await seller.admin("POST", f"/{who}/resume"))[1]["stopped"]
    assert (await seller.get(key)).status == 200
    await settled_books(seller)
