"""A top-up with no key, whose answer does not arrive."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.support.admin import Operator
from tests.support.books import settled_books
from tests.support.valkey import store_sections, valkey  # noqa: F401
from tests.x402.parties import Payer, answering, refusal


@pytest.fixture
async def shop(seller, payer, http, store_sections):  # noqa: F811
    gateway = await seller(sections={"customers": {}, **store_sections})

    async def top_up(cents, query="", payer=payer):
        url = f"{gateway.url}/_ce/top-up?usd={cents / 100}{query}"
        answer = await http.post(url, headers=payer.headers(value=cents * 10_000))
        assert answer.headers["Cache-Control"] == "no-store"
        return await answer.json()

    async def call(bought):
        return (await http.get(gateway.url, headers={"X-Api-Key": bought["key"]})).status

    def recover(**given):
        return top_up(1, "&recover=true", **given)

    return SimpleNamespace(gateway=gateway, top_up=top_up, call=call, recover=recover)


async def test_the_same_wallet_gets_a_key_for_its_credit_and_no_other_does(shop):
    lost = await shop.top_up(500)
    stranger = await shop.recover(payer=Payer())
    assert (stranger["recovered"], stranger["balance_usd"]) == (False, "0.01")
    lost_again, found = await shop.recover(), await shop.recover()
    assert (found["recovered"], found["id"], found["balance_usd"]) == (True, lost["id"], "5.02")
    assert [await shop.call(each) for each in (lost, lost_again, found)] == [401, 401, 200]
    await settled_books(shop.gateway)


async def test_a_second_top_up_leaves_the_first_key_alone_and_each_is_recovered_in_turn(shop):
    used, older, newer = [await shop.top_up(cents) for cents in (100, 200, 300)]
    assert await shop.call(used) == 200
    found = [await shop.recover() for _ in range(3)]
    assert [each["id"] for each in found] == [newer["id"], older["id"], newer["id"]]
    assert await shop.call(used) == 200


async def test_racing_recoveries_leave_one_key_with_all_the_money(shop):
    await shop.top_up(100)
    found = await asyncio.gather(*(shop.recover() for _ in range(4)))
    (good,) = [each for each in found if await shop.call(each) == 200]
    assert good["balance_usd"] == "1.04"


@pytest.mark.parametrize(("method", "path"), [("DELETE", ""), ("POST", "/rekey")])
async def test_a_wallet_cannot_undo_what_the_operator_did_to_its_key(shop, http, method, path):
    bought = await shop.top_up(100)
    await Operator.of(shop.gateway, http).ask(method, f"customers/{bought['id']}{path}", 200)
    assert (await shop.recover())["recovered"] is False


async def test_a_recovery_takes_a_good_proof_and_no_key(shop, facilitator, payer, http):
    bought, url = await shop.top_up(100), f"{shop.gateway.url}/_ce/top-up?usd=0.01&recover=true"
    keyed = payer.headers() | {"X-Api-Key": bought["key"]}
    assert refusal(await http.post(url, headers=keyed)) == (400, "bad_key")
    facilitator.verify = answering(isValid=False, invalidReason="invalid_signature")
    forged = Payer().headers(**{"from": payer.address})
    assert refusal(await http.post(url, headers=forged)) == (402, "bad_signature")
    assert await shop.call(bought) == 200
