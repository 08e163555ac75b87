"""Spending what is in a balance."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from ce_gateway.payments import bar
from tests.payments.test_billing import FIXED, LIVE
from tests.support.books import paying, settled_books, token_of
from tests.support.waiting import eventually


async def test_a_challenge_asks_a_named_payer_only_for_what_is_missing(paid):
    async def asked(payer):
        return (await (await orch.call(headers={"Payer": payer})).json())["asked"]

    orch = await paid(FIXED, "single-shot")
    short = await orch.call(headers=paying(30))
    assert (short.status, (await short.json())["asked"], await asked("bob")) == (402, 70, 100)
    assert "needs 1 USD, and the balance is 0.3 USD" in (await short.json())["error"]
    await orch.call("/status?is=500", headers=paying(70))
    await settled_books(orch)
    assert await asked("alice") == 1
    assert (await orch.call(headers={"Payer": "alice"})).status == 402
    assert (await orch.call(headers=paying(1))).status == 200


async def test_a_token_spends_the_balance_and_never_reaches_the_app(paid, app, http):
    orch = await paid(FIXED, "single-shot")
    first = await orch.call("/status?is=200&Cache-Control=public,%20max-age=5", headers=paying(250))
    assert first.headers["Cache-Control"] == "private, max-age=5"
    token = token_of(first)
    assert (await orch.call(headers=token)).headers["Gateway-Balance"] == "50"
    assert "Gateway-Balance-Token" not in app.requests[-1].headers
    await settled_books(orch)
    balance = await http.get(f"{orch.url}/balance", headers=token)
    assert await balance.json() == {"balance_usd": "0.5", "balance": "50", "rail": "test"}
    assert (await http.get(f"{orch.url}/balance")).status == 401
    assert (await orch.call(headers=token)).headers["Gateway-Refusal"] == "underpaid"


async def test_an_app_cannot_speak_for_the_gateway(paid):
    orch = await paid(FIXED, "single-shot")
    path = "/status?is=503&Gateway-Refusal=capacity_exhausted&Gateway-Balance=9"
    answer = await orch.call(path, headers=paying(100))
    assert ("Gateway-Refusal" in answer.headers, answer.headers["Gateway-Balance"]) == (False, "0")


async def test_a_forged_foreign_or_expired_token_spends_nothing(
    paid, start, rail, app, monkeypatch
):
    async def refusal(token):
        answer = await orch.call(headers={"Gateway-Balance-Token": token})
        return answer.status, answer.headers.get("Gateway-Refusal")

    orch = await paid(FIXED, "single-shot")
    (good,) = token_of(await orch.call(headers=paying(1000))).values()
    (bobs,) = token_of(await orch.call(headers=paying(100, "bob"))).values()
    sidecar = {"sidecar": {"app": app.url, **FIXED}, "orchestrator": {"listen": "127.0.0.1:0"}}
    elsewhere = (await start(sidecar, [rail])).urls["orchestrator"]
    (foreign,) = token_of(await orch.http.get(elsewhere, headers=paying(1000))).values()
    who, expiry, mac = good.split(".")
    forged = [f"{who}.{expiry}.{bobs[-32:]}", f"{who}.{int(expiry) + 1}.{mac}", good[:-1], "", "é"]
    for token in (*forged, foreign):
        assert await refusal(token) == (403, "bad_balance_token")
    later = SimpleNamespace(time=lambda: time.time() + 3601)
    monkeypatch.setattr("ce_gateway.payments.tokens.time", later)
    assert await refusal(good) == (403, "balance_token_expired")
    assert (await settled_books(orch))["test", "alice"].available == 900


async def test_racing_calls_cannot_overdraw(paid, app):
    orch = await paid(FIXED, "single-shot", capacity=100)
    token = token_of(await orch.call(headers=paying(600)))
    answers = await asyncio.gather(*(orch.call(headers=token) for _ in range(40)))
    assert sorted(answer.status for answer in answers) == [200] * 5 + [402] * 35
    assert (len(app.requests), (await settled_books(orch))["test", "alice"].available) == (6, 0)


async def test_a_session_opened_with_a_token_draws_on_the_balance(paid, rail):
    orch, now = await paid(LIVE, "persistent"), 1
    orch.gateway.clock.now = lambda: now
    first = await orch.try_reserve(headers=paying(3100))
    await orch.http.post((await first.json())["control_url"] + "/stop")
    session = await orch.reserve(headers=token_of(first))
    for _ in range(15):
        now += 2000
        await orch.skip(0)
        assert await session.end_reason() is None
    for _ in range(2):
        now += 1000
        await orch.skip(0)
    await eventually(lambda: len(rail.ended) == 2)
    assert rail.ended == [("client_stop", 100), ("insufficient_funds", 3000)]


async def test_a_session_that_names_its_manifest_is_funded_only_when_asked(paid, http):
    orch, now = await paid(LIVE, "persistent"), 1
    orch.gateway.clock.now = lambda: now
    first = await orch.try_reserve(headers=paying(1600))
    await http.post((await first.json())["control_url"] + "/stop")
    token, manifest = token_of(first), (await (await orch.try_reserve()).json())["manifest"]
    session = await orch.reserve(headers=token | {"Gateway-Manifest": manifest})
    assert (await orch.try_reserve(headers=token | {"Gateway-Manifest": manifest})).status == 403
    now += 8000
    await orch.skip(0)

    async def top_up(headers):
        answer = await http.post(f"{session.control_url}/payment", headers=headers)
        return answer.status, answer.headers["Gateway-Seconds-Left"]

    assert (await settled_books(orch))["test", "alice"].available == 500
    assert [await top_up(token), await top_up(token)] == [(200, "7"), (402, "7")]
    assert await top_up(paying(200, manifest=manifest)) == (200, "9")


@pytest.mark.parametrize("with_token", [False, True])
async def test_a_barred_payer_starts_nothing_and_loses_nothing(paid, with_token):
    orch = await paid(FIXED, "single-shot")
    token = token_of(await orch.call(headers=paying(300)))
    await orch.gateway.store.transact(lambda tx: bar(tx, "test", "alice"))
    answer = await orch.call(headers=token if with_token else paying(100))
    assert (answer.status, answer.headers["Gateway-Refusal"]) == (403, "payer_blocked")
    balance = (await settled_books(orch))["test", "alice"]
    assert (balance.paid_in, balance.available) == (300, 200)
