import asyncio
import logging
from collections import Counter
from fractions import Fraction

import pytest
from aiohttp import web

from ce_gateway import Refusal, hookimpl
from ce_gateway.store import Transaction
from ce_gateway_customers import limits, records
from ce_gateway_customers.operating import management
from tests.customers.shop import Shop, bearer, on_sqlite, on_valkey
from tests.support.books import Rail, charges, paying, settled_books
from tests.support.waiting import eventually


async def test_a_key_pays_until_its_balance_is_gone_and_never_reaches_the_app(shop, http, caplog):
    caplog.set_level(logging.DEBUG)
    seller = await shop()
    key = await seller.key("0.6")
    for headers in (bearer(key), {"X-Api-Key": key, "Authorization": "Basic theirs"}):
        answer = await http.get(f"{seller.url}/work", headers=headers)
        assert (answer.status, key in await answer.text()) == (200, False)
        assert "Gateway-Balance-Token" not in answer.headers
    assert (await answer.json())["headers"]["Authorization"] == "Basic theirs"
    low = await seller.get(key)
    assert (low.status, low.headers["Gateway-Refusal"]) == (402, "underpaid")
    assert "needs 0.25 USD, and the balance is 0.1 USD" in (await low.json())["error"]
    assert [each["usd"] for each in await seller.charges()] == ["0.25"] * 2
    assert await seller.balance(key) == Fraction("0.1")
    stored = await seller.gateway.store.scan(records.SPACE)
    assert key[6:] not in f"{stored}{caplog.text}{await seller.admin('GET')}"


@on_sqlite
async def test_strangers_are_told_what_is_wrong(shop, http):
    seller = await shop()
    none = await http.get(f"{seller.url}/work")
    assert (none.status, "send an API key" in (await none.json())["error"]) == (402, True)
    for key in ("sk-ce-" + "0" * 48, "sk-openai", "é"):
        assert [(await seller.get(key, p)).status for p in ("/work", "/_ce/balance")] == [401, 401]
    two = bearer(await seller.key()) | {"X-Api-Key": await seller.key(name="bob")}
    assert (await http.get(f"{seller.url}/work", headers=two)).status == 400
    assert (await http.get(f"{seller.urls['admin']}/api/customers")).status == 401
    assert (await http.post(f"{seller.url}/_ce/top-up?usd=1")).status == 404


async def test_racing_calls_cannot_overdraw(shop, store_sections):
    sellers = [await shop() for _ in range(2 if store_sections else 1)]
    key = await sellers[0].key("2.6")
    answers = await asyncio.gather(*(sellers[n % len(sellers)].get(key) for n in range(60)))
    assert Counter(each.status for each in answers) == {200: 10, 402: 50}
    assert (len(await sellers[0].charges()), await sellers[-1].balance(key)) == (
        10,
        Fraction("0.1"),
    )


async def test_a_credit_counts_once_and_is_in_the_accounts(shop):
    seller = await shop()
    key, invoice = await seller.key("0"), {"usd": "1.5", "reference": "invoice 7"}
    answers = await asyncio.gather(
        *(seller.admin("POST", "/ada/credit", invoice) for _ in range(5))
    )
    assert sorted(body["credited"] for _, body in answers) == [False] * 4 + [True]
    assert (await seller.admin("POST", "/ada/credit", invoice | {"usd": "2"}))[0] == 409
    await seller.admin("POST", "/ada/credit", {"usd": 0.1}, **{"Idempotency-Key": "8"})
    assert await seller.balance(key) == Fraction("1.6")
    entries = await charges(seller.gateway.store, "credit")
    assert {each["reference"]: each["usd"] for each in entries} == {"invoice 7": "1.5", "8": "0.1"}


async def test_a_debit_counts_once_and_may_leave_a_debt_that_buys_nothing(shop):
    seller = await shop()
    key, refund = await seller.key("1"), {"usd": "1.5", "reference": "refund 7"}
    stream = await seller.http.get(f"{seller.url}/events?data=a", headers=bearer(key))
    answers = await asyncio.gather(*(seller.admin("POST", "/ada/debit", refund) for _ in range(5)))
    assert sorted(body["debited"] for _, body in answers) == [False] * 4 + [True]
    assert (await seller.admin("POST", "/ada/debit", refund | {"usd": "2"}))[0] == 409
    await stream.read()
    await settled_books(seller)
    assert (await seller.admin("GET", "/ada"))[1]["balance_usd"] == "-0.75"
    assert (await seller.balance(key), (await seller.get(key)).status) == (Fraction(-3, 4), 402)
    assert (await seller.admin("POST", "/ada/credit", refund | {"usd": "1"}))[1]["credited"]
    assert [(await seller.get(key)).status for _ in range(2)] == [200, 402]
    (entry,) = await charges(seller.gateway.store, "debit")
    assert (entry["usd"], entry["reference"]) == ("1.5", "refund 7")


@on_sqlite
@pytest.mark.parametrize("usd", ["0", "-1", "1e-19", "1e10", "NaN", None, [1]])
async def test_a_debit_of_no_proper_amount_takes_nothing(shop, usd):
    seller = await shop()
    key = await seller.key("1")
    assert (await seller.admin("POST", "/ada/debit", {"usd": usd, "reference": "r"}))[0] == 400
    assert await seller.balance(key) == 1


@on_sqlite
async def test_metadata_is_the_operators_alone_and_an_entry_names_its_key_and_model(shop):
    class Policy:
        @hookimpl
        def requestheaders(self, flow):
            flow.metadata |= {"customer": "alice", "model": 7, "metered": None}
            flow.model = "our\tmodel"

        @hookimpl
        def response(self, flow):
            seen.append(dict(flow.metadata))

    seller, seen = await shop(Policy()), []
    assert (await seller.http.get(seller.url)).status == 402
    assert (await seller.get(await seller.key())).status == 200
    (entry,) = await seller.charges()
    assert (entry["model"], entry["key"][:4]) == ("our?model", "key_")
    assert seen == [{"customer": "alice", "model": 7, "metered": None}]


@on_valkey
async def test_changes_hold_at_once_on_every_replica(shop):
    one, other = await shop(), await shop()
    key = await one.key("5")
    assert (await other.get(key)).status == 200
    await one.admin("POST", "/ada/limit", {"requests_per_minute": 2})
    answers = [await seller.get(key) for seller in (other, one, other)]
    assert [each.status for each in answers] == [200, 200, 429]
    assert 1 <= int(answers[-1].headers["Retry-After"]) <= 60
    await one.admin("POST", "/ada/limit", {"requests_per_minute": 0})
    await one.admin("DELETE", "/ada")
    assert (await other.get(key)).status == 401
    fresh = (await one.admin("POST", "/ada/rekey"))[1]["key"]
    assert [(await other.get(each)).status for each in (key, fresh)] == [401, 200]
    assert await other.balance(fresh) == 4


def test_a_minute_later_the_count_starts_again():
    tx = Transaction(lambda key: None)
    limits.count(tx, "key", 1, "a minute", 60_000, 100_000)
    with pytest.raises(Refusal) as refused:
        limits.count(tx, "key", 1, "a minute", 60_000, 158_500)
    assert refused.value.headers == {"Retry-After": "2"}
    limits.count(tx, "key", 1, "a minute", 60_000, 160_000)


async def test_calls_at_once_and_apps_are_limited(shop, app):
    arrived, go = asyncio.Event(), asyncio.Event()

    async def slow(request):
        arrived.set()
        await go.wait()
        return web.Response()

    app.handlers["/slow"] = slow
    other = {"another": {"paths": ["/another"], "price": "0", "runners": [{"url": app.url}]}}
    seller = await shop(apps=other)
    key = await seller.key("100", calls_at_once=1)
    first = asyncio.ensure_future(seller.get(key, "/slow"))
    await arrived.wait()
    second = await seller.get(key)
    assert (second.status, second.headers["Retry-After"]) == (429, "1")
    go.set()
    assert (await first).status == 200
    assert {(await seller.get(key)).status for _ in range(30)} == {200}
    _, limited = await seller.admin("POST", "/ada/limit", {"apps": ["another"]})
    assert (limited["limits"]["calls_at_once"], (await seller.get(key)).status) == (1, 403)


@pytest.mark.parametrize("ending", ["empty", "revoked"])
async def test_a_session_draws_on_the_balance_by_itself(orchestrator, http, ending):
    orch = await orchestrator(sections={"customers": {}}, heartbeat_ttl="1h")
    await orch.register(price_info={"price": "36", "unit": "hour"})
    seller = Shop(http, orch.gateway.urls, orch.gateway.config.core.data_dir, orch.gateway)
    session = await orch.reserve(headers=bearer(await seller.key("0.5")))
    for _ in range(8):
        await orch.skip(3)
        await asyncio.sleep(0.02)
    assert (await session.get()).status == 200
    if ending == "revoked":
        await seller.admin("DELETE", "/ada")

    async def has_ended():
        await orch.skip(2)
        return await charges(orch.gateway.store)

    await eventually(has_ended)
    (entry,) = await seller.charges()
    assert Fraction(entry["usd"]) == Fraction(entry["usage"]["seconds"], 100)
    assert entry["usd"] == "0.5" if ending == "empty" else Fraction(entry["usd"]) < Fraction("0.45")


async def test_a_top_up_on_another_rail_buys_a_key_and_then_adds_to_it(shop, http):
    seller = await shop(Rail())
    url = (await (await http.get(f"{seller.url}/work")).json())["top_up_url"]
    assert (await (await http.post(f"{url}?usd=2")).json())["asked"] == 200
    proof = paying(200)
    bought = await (await http.post(f"{url}?usd=2", headers=proof)).json()
    assert (await http.post(f"{url}?usd=2", headers=proof)).status == 403
    keyed = bearer(key := bought["key"])
    assert (await seller.get(key)).status == 200
    assert (await http.post(f"{url}?usd=1", headers=keyed)).status == 402
    await settled_books(seller)
    added = await (await http.post(f"{url}?usd=1", headers=keyed | paying(100))).json()
    assert added == {"id": bought["id"], "balance_usd": "2.75"}
    assert (await http.get(f"{seller.url}/work", headers=keyed | paying(25))).status == 200
    assert [each["rail"] for each in await seller.charges()] == ["customers", "test"]


async def test_a_buyer_who_chooses_its_key_needs_no_answer_to_its_top_up(shop, http):
    seller, key = await shop(Rail()), "sk-ce-" + "5a" * 24
    url = f"{seller.url}/_ce/top-up?usd=1"

    async def top_up(query, key=key):
        return (await http.post(url + query, headers=bearer(key) | paying(100))).status

    assert await top_up("") == 401
    assert [await top_up("&new=true", weak) for weak in ("sk-ce-1", "other")] == [400, 400]
    assert await asyncio.gather(top_up("&new=true"), top_up("&new=true")) == [200, 200]
    (customer,) = (await seller.admin("GET"))[1]["customers"]
    assert await seller.balance(key) == 2
    for method, action in ("DELETE", ""), ("POST", "/rekey"):
        await seller.admin(method, f"/{customer['id']}{action}")
        assert await top_up("&new=true") == 401
    assert (await settled_books(seller))["test", "alice"].paid_in == 200


async def test_no_key_that_was_revoked_or_replaced_can_make_a_new_customer(shop, http):
    seller = await shop(Rail())
    url = f"{seller.url}/_ce/top-up?usd=1"
    path = "/" + (await (await http.post(url, headers=paying(100))).json())["id"]
    keys = [(await seller.admin("POST", f"{path}/rekey"))[1]["key"] for _ in range(2)]
    await seller.admin("DELETE", path)
    for key in keys:
        assert (await http.post(f"{url}&new=true", headers=bearer(key) | paying(100))).status == 401


@on_sqlite
async def test_a_top_up_that_cannot_be_delivered_takes_nothing(shop, http):
    seller = await shop(Rail(), customers={"max_customers": 1})
    url = f"{seller.url}/_ce/top-up"
    for query in ("", "?usd=0", "?usd=-1", "?usd=1e9", "?usd=NaN", "?usd=1&usd=2", "?usd=x"):
        assert (await http.post(url + query, headers=paying(100))).status == 400
    key = await seller.key("0")
    await seller.admin("DELETE", "/ada")
    assert (await http.post(f"{url}?usd=1", headers=bearer(key) | paying(100))).status == 401
    assert (await http.post(f"{url}?usd=1", headers=paying(100))).status == 403
    assert ("test", "alice") not in await settled_books(seller)


@on_sqlite
async def test_bad_input_names_its_field(shop):
    seller = await shop()
    await seller.key()
    for path, body, status, word in [
        ("", {}, 400, "name"),
        ("", [], 400, "object"),
        ("", {"name": "ada"}, 409, "name"),
        ("", {"name": "a\nb"}, 400, "name"),
        ("", {"name": "cus_1"}, 400, "name"),
        ("", {"name": "b", "credit": 1}, 400, "credit"),
        ("", {"name": "b", "credit_usd": "-1"}, 400, "credit_usd"),
        ("/ada/credit", {"usd": "1"}, 400, "reference"),
        ("/ada/credit", {"usd": "0", "reference": "r"}, 400, "usd"),
        ("/ada/credit", {"usd": "1e-19", "reference": "r"}, 400, "18 decimals"),
        ("/ada/limit", {"calls_at_once": -1}, 400, "calls_at_once"),
        ("/ada/limit", {"rpm": 1}, 400, "rpm"),
        ("/bob/limit", {}, 404, "no customer"),
    ]:
        seen, answer = await seller.admin("POST", path, body)
        assert (seen, word in answer["error"]) == (status, True), answer


async def test_the_list_is_paged(shop, monkeypatch):
    monkeypatch.setattr(management, "PAGE", 2)
    seller = await shop()
    for name in ("a", "b/é ?", "c"):
        await seller.key(name=name)
    _, first = await seller.admin("GET")
    _, last = await seller.admin("GET", f"?next={first['next']}")
    names = [each["name"] for each in first["customers"] + last["customers"]]
    assert (sorted(names), last["next"]) == (["a", "b/é ?", "c"], None)
