"""Discounts, credit limits, priorities and names."""

import asyncio
import csv
from collections import Counter
from fractions import Fraction

import pytest
from aiohttp import web

from ce_gateway import hookimpl
from ce_gateway.payments import Meter, Rates
from tests.customers.shop import Shop, bearer, on_sqlite, on_valkey
from tests.support.admin import Operator
from tests.support.books import Rail, charges, paying
from tests.support.waiting import eventually

USD = 10**18


class Words:
    """A cent a word, for at most 100 words. Each call has 7."""

    @hookimpl
    def meter_usage(self, flow):
        meter = Meter(Rates({"words": "0.01"}), {"words": 100})
        meter.counts["words"], meter.first_hold = 7, "0.2"
        return meter


@pytest.mark.parametrize(
    ("plugins", "price", "held", "charged"),
    [((), "0.21875", "0.21875", "0.21875"), ((Words(),), "0.875", "0.175", "0.06125")],
    ids=["fixed", "metered"],
)
async def test_a_discount_is_in_prices_holds_and_entries(shop, plugins, price, held, charged):
    seller = await shop(*plugins)
    key, broke = await seller.key("1"), await seller.key("0", "bob")
    for name in ("ada", "bob"):
        assert (await seller.admin("PATCH", f"/{name}", {"discount_percent": 12.5}))[0] == 200
    listed = await seller.json(key, "/prices")
    assert (listed["discount_percent"], listed["prices"][0]["rates"][0]["usd"]) == ("12.5", price)
    assert int((await seller.get(key)).headers["Gateway-Hold"]) == Fraction(held) * USD
    (entry,) = await seller.charges()
    assert (entry["usd"], int(entry["amount"])) == (charged, Fraction(charged) * USD)
    assert await seller.balance(key) == 1 - Fraction(charged)
    refusal = await (await seller.get(broke)).json()
    assert (refusal["price_usd"], f"needs {held} USD" in refusal["error"]) == (price, True)


@on_sqlite
async def test_a_discount_is_not_for_payments_on_another_rail(shop, http):
    seller = await shop(Rail())
    key = await seller.key()
    await seller.admin("PATCH", "/ada", {"discount_percent": 50})
    assert (await http.get(seller.url, headers=bearer(key) | paying(25))).status == 200
    assert [(each["rail"], each["usd"]) for each in await seller.charges()] == [("test", "0.25")]


@on_sqlite
async def test_a_discount_is_for_counts_but_not_for_a_plugins_own_sale(shop, http):
    rule = {"price": "0.1", "unit": "image", "count": "request.n"}
    seller = await shop(pricing={"rules": [rule]})
    key, orchestrator = await seller.key("9"), seller.gateway.orchestrator

    async def voucher(request):
        await orchestrator.sell(request, "voucher", Fraction(2), lambda tx: None)
        return web.json_response({})

    orchestrator.routes.add("POST", "/voucher", voucher)
    await seller.admin("PATCH", "/ada", {"discount_percent": 50})
    assert (await seller.json(key, "/prices"))["prices"][0]["words"] == "$0.05 per image"
    await (await http.post(seller.url, json={"n": 3}, headers=bearer(key))).read()
    await seller.json(key, "/voucher", "POST")
    assert [each["usd"] for each in await seller.charges()] == ["0.15"]
    assert await seller.balance(key) == Fraction("6.85")


async def test_a_session_is_discounted_by_the_second(orchestrator, http):
    orch = await orchestrator(sections={"customers": {}}, heartbeat_ttl="1h")
    await orch.register(price_info={"price": "36", "unit": "hour"})
    seller = Shop(http, orch.gateway.urls, orch.gateway.config.core.data_dir, orch.gateway)
    key = await seller.key()
    await seller.admin("PATCH", "/ada", {"discount_percent": "25"})
    session = await orch.reserve(headers=bearer(key))
    await orch.skip(4)
    await session.stop()
    (entry,) = await seller.charges()
    assert Fraction(entry["usd"]) == entry["usage"]["seconds"] * Fraction("0.0075") > 0


async def test_a_call_that_was_quoted_before_a_discount_gets_it(shop, store_sections):
    class Slow:
        @hookimpl
        async def quote_price(self):
            await other.admin("PATCH", "/ada", {"discount_percent": 20})

    seller = await shop(Slow())
    other = await shop() if store_sections else seller
    assert (await seller.get(await seller.key())).status == 200
    assert [each["usd"] for each in await seller.charges()] == ["0.2"]


async def test_a_session_that_was_quoted_before_a_discount_gets_it(orchestrator, http):
    class Slow:
        @hookimpl
        async def quote_price(self, flow):
            if flow.kind == "reservation":
                await seller.admin("PATCH", "/ada", {"discount_percent": 25})

    orch = await orchestrator(Slow(), sections={"customers": {}}, heartbeat_ttl="1h")
    await orch.register(price_info={"price": "36", "unit": "hour"})
    seller = Shop(http, orch.gateway.urls, orch.gateway.config.core.data_dir, orch.gateway)
    session = await orch.reserve(headers=bearer(await seller.key()))
    await orch.skip(4)
    await session.stop()
    (entry,) = await seller.charges()
    assert Fraction(entry["usd"]) == entry["usage"]["seconds"] * Fraction("0.0075") > 0


async def test_racing_calls_stop_at_the_credit_limit(shop, store_sections):
    sellers = [await shop() for _ in range(2 if store_sections else 1)]
    key = await sellers[0].key("0.6")
    await sellers[0].admin("PATCH", "/ada", {"credit_limit_usd": "2"})
    answers = await asyncio.gather(*(sellers[n % len(sellers)].get(key) for n in range(60)))
    assert Counter(each.status for each in answers) == {200: 10, 402: 50}
    assert min(int(each.headers["Gateway-Balance"]) for each in answers) == -19 * USD // 10
    assert len(await sellers[0].charges()) == 10
    assert await sellers[-1].balance(key) == Fraction("-1.9")


@on_valkey
async def test_terms_hold_at_once_on_every_replica(shop):
    one, other = await shop(), await shop()
    key = await one.key("0")
    for percent in range(0, 100, 10):
        await one.admin("PATCH", "/ada", {"discount_percent": percent, "credit_limit_usd": 9})
        hold = (await other.get(key)).headers["Gateway-Hold"]
        assert int(hold) == USD // 400 * (100 - percent)
    await one.charges()
    await one.admin("PATCH", "/ada", {"credit_limit_usd": 0})
    assert (await other.get(key)).status == 402


@on_sqlite
async def test_a_customer_with_a_priority_passes_the_queue(shop, app):
    served, go = [], asyncio.Event()

    async def slow(request):
        served.append(request.query["who"])
        await go.wait()
        return web.Response()

    app.handlers["/slow"] = slow
    seller = await shop(sidecar={"price": "0.25", "unit": "fixed", "capacity": 1})
    keys = {name: await seller.key(name=name) for name in ("ada", "bob", "cy")}
    await seller.admin("PATCH", "/cy", {"priority": 5})
    calls, flows = [], seller.gateway.proxy.recent.open
    for name, key in keys.items():
        calls.append(asyncio.ensure_future(seller.get(key, f"/slow?who={name}")))
        await eventually(lambda: served and len(flows) == len(calls))
    await eventually(lambda: sum(bool(each.waiting_since) for each in flows.values()) == 2)
    go.set()
    await asyncio.gather(*calls)
    assert served == ["ada", "cy", "bob"]


async def test_a_customer_is_renamed_and_found_by_any_part_or_spelling(shop):
    seller = await shop()
    for name in ("Ada", "山田\u3000太郎", "می\u200cشود", " Bob\xa0Ltd "):
        await seller.key(name=name)

    async def found(text):
        return [each["name"] for each in (await seller.admin("GET", f"?q={text}"))[1]["customers"]]

    assert (await found("B LT"), await found("山田 太"), await found("zed")) == (
        ["Bob\xa0Ltd"],
        ["山田\u3000太郎"],
        [],
    )
    _, ada = await seller.admin("PATCH", "/ADA", {"name": "Lovelace"})
    assert await found(ada["id"][4:12]) == ["Lovelace"]
    assert (await seller.admin("GET", "/ada"))[0] == 404
    assert (await seller.admin("PATCH", "/lovelace", {"name": "bob ltd"}))[0] == 409
    assert (await seller.admin("PATCH", "/lovelace", {"name": "LOVELACE"}))[0] == 200
    assert (await seller.admin("POST", "", {"name": "ada"}))[0] == 200


@on_sqlite
async def test_bad_terms_name_their_field_and_change_nothing(shop):
    seller = await shop()
    await seller.key()
    before = await seller.admin("GET", "/ada")
    for field, values in {
        "name": ["   ", "a\u202eb", "x" * 201, "CUS_1", None],
        "discount_percent": [100, -1, "10%", "0.001", None, True],
        "credit_limit_usd": [-1, "1e10", None],
        "priority": [1.5, 10**6, "high"],
        "discount": [5],
    }.items():
        for value in values:
            status, answer = await seller.admin("PATCH", "/ada", {"priority": 1, field: value})
            assert (status, field in answer["error"]) == (400, True), answer
    assert await seller.admin("GET", "/ada") == before


@on_sqlite
async def test_a_keys_apps_and_models_are_understood_or_refused(shop):
    rates = {"usd_per_million_input": 1}
    models = {"smollm2": rates, "q:latest": rates}
    seller = await shop(sidecar={"name": "app"}, llm={"models": models})
    await seller.key(apps=["App"], models=["SmolLM2", "q"])
    limits = (await seller.admin("GET", "/ada"))[1]["limits"]
    assert (limits["apps"], limits["models"]) == (["app"], ["smollm2", "q:latest"])
    for path, body, nearest in [
        ("/ada/limit", {"apps": ["apps"]}, "app"),
        ("/ada/limit", {"models": ["smolm2"]}, "smollm2"),
        ("/ada/keys", {"models": ["smolm2"]}, "smollm2"),
    ]:
        status, answer = await seller.admin("POST", path, body)
        assert (status, answer["error"].endswith(f'did you mean "{nearest}"?')) == (400, True)


async def test_a_name_works_wherever_an_id_does_and_lists_show_it(shop, http):
    seller = await shop()
    key, name = await seller.key(name="=Ada"), "=ada"
    await seller.get(await seller.key(name="bob"))
    await seller.get(key)
    await seller.charges()
    operator = Operator(http, seller.urls["admin"], seller.gateway.data_dir)
    for route, rows in (
        ("earnings?by=payer&", "rows"),
        ("charges?", "charges"),
        ("flows?", "flows"),
    ):
        found = (await operator.get(f"{route}payer={name}"))[rows]
        assert [each["payer_name"] for each in found] == ["=Ada"]
    for route in ("earnings", "earnings.csv", "charges", "flows", "flows/stream", "sessions"):
        assert (await seller.api("GET", f"{route}?payer=adda")).status == 404
    text = await (await seller.api("GET", f"earnings.csv?payer={name}")).text()
    assert [row["payer_name"] for row in csv.DictReader(text.splitlines())] == ["'=Ada"]

    assert (await seller.api("POST", "blocks", {"payer": "adda"})).status == 404
    assert (await seller.api("POST", "blocks", {"payer": "0x" + "a" * 40})).status == 200
    assert (await seller.api("POST", "blocks", {"payer": name})).status == 200
    assert (await seller.get(key)).status == 403
    assert [each["payer_name"] for each in (await operator.get("blocks"))["blocks"]] == [
        None,
        "=Ada",
    ]
    assert (await seller.api("DELETE", f"blocks?payer={name}")).status == 200
    assert (await seller.get(key)).status == 200
    assert len(await charges(seller.gateway.store, "credit")) == 2
