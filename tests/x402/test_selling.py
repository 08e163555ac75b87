"""The rail, against a facilitator that does what each test says."""

import asyncio
import base64
import json

import openai
import pytest
from aiohttp import web

from ce_gateway.payments import record_credit
from tests.support.admin import Operator
from tests.support.books import charges, settled_books
from tests.support.orchestrator import metric
from tests.support.programs import free_port
from tests.support.valkey import ValkeyServer
from tests.support.waiting import eventually
from tests.x402.parties import (
    PAY_TO,
    PRICE,
    REFUSED,
    USDC,
    Payer,
    answering,
    decoded,
    paying,
    paying_v1,
    refusal,
)


async def test_one_402_has_both_versions_and_the_other_rails(seller, http):
    gateway = await seller(sections={"customers": {}})
    response = await http.get(f"{gateway.url}/work?secret=1")
    required, body = decoded(response.headers["PAYMENT-REQUIRED"]), await response.json()
    shared = {"scheme": "exact", "asset": USDC, "payTo": PAY_TO, "maxTimeoutSeconds": 300}
    shared["extra"] = {"name": "USDC", "version": "2"}
    assert required["accepts"] == [shared | {"network": "eip155:84532", "amount": "10000"}]
    assert required["resource"]["url"] == body["accepts"][0]["resource"] == f"{gateway.url}/work"
    older = shared | {"network": "base-sepolia", "maxAmountRequired": "10000"}
    assert older.items() <= body["accepts"][0].items()
    assert (response.status, body["x402Version"], "customers" in body) == (402, 1, True)


@pytest.mark.parametrize(
    ("envelope", "header"), [(paying, "PAYMENT-RESPONSE"), (paying_v1, "X-PAYMENT-RESPONSE")]
)
async def test_a_paid_call_has_a_receipt_and_an_entry_and_the_app_sees_no_proof(
    seller, facilitator, payer, http, envelope, header
):
    gateway, proof = await seller(), payer.proof()
    proof["accepted"]["payTo"] = payer.address
    response = await http.get(gateway.url, headers=envelope(proof))
    assert [name for name in (await response.json())["headers"] if "pay" in name.lower()] == [
        "Gateway-Payer"
    ]
    receipt, (transaction,) = decoded(response.headers[header]), facilitator.transactions
    assert (receipt["success"], receipt["transaction"]) == (True, transaction)
    (asked,) = facilitator.asked["settle"]
    assert asked["paymentRequirements"]["payTo"] == PAY_TO
    assert asked["paymentPayload"]["payload"] == proof["payload"]
    balance = (await settled_books(gateway))["x402", payer.address.lower()]
    assert balance.paid_in == balance.charged == PRICE
    assert [entry["reference"] for entry in await charges(gateway.store)] == [transaction]


def spellings(proof):
    loud = json.loads(json.dumps(proof))
    fields = loud["payload"]["authorization"]
    fields |= {name: f"0x{fields[name][2:].upper()}" for name in ("from", "nonce")}
    fields["value"] = f"00{fields['value']}"
    bare = base64.urlsafe_b64encode(json.dumps(proof, indent=1).encode()).decode().rstrip("=")
    return [paying(proof), paying_v1(proof), paying(loud), {"PAYMENT-SIGNATURE": bare}]


@pytest.mark.parametrize("replicas", [1, 2])
async def test_racing_copies_run_the_app_once_however_they_are_spelt(
    seller, facilitator, app, payer, http, replicas, stack, tmp_path
):
    sections = {}
    if replicas > 1:
        stack.push_async_callback((server := ValkeyServer(tmp_path / "valkey")).kill)
        sections = (await server.start()).sections()
    gateways = [await seller(sections=sections) for _ in range(replicas)]
    copies = spellings(payer.proof()) * 4
    answers = await asyncio.gather(*(http.get(g.url, headers=h) for h in copies for g in gateways))
    assert sorted(map(refusal, answers)) == [(200, None)] + [(409, "replay")] * (len(answers) - 1)
    assert len(app.requests) == len(facilitator.asked["settle"]) == 1


async def test_a_used_proof_is_never_answered_with_a_402(seller, facilitator, payer, http):
    gateway, headers = await seller(), payer.headers()
    assert (await http.get(gateway.url, headers=headers)).status == 200
    facilitator.verify = answering(isValid=False, invalidReason="nonce_already_used")
    assert refusal(await http.get(gateway.url, headers=headers)) == (409, "replay")
    assert (await http.get(gateway.url, headers=payer.headers())).status == 402


async def test_a_stream_waits_for_its_settlement_and_is_then_not_buffered(
    seller, facilitator, payer, http
):
    mined = asyncio.Event()

    async def slow(request):
        await mined.wait()
        return await facilitator.settled(request)

    facilitator.settle, gateway = slow, await seller()
    asking = asyncio.ensure_future(http.get(f"{gateway.url}/events", headers=payer.headers()))
    await eventually(lambda: facilitator.asked["settle"])
    assert not (await asyncio.wait([asking], timeout=0.1))[0]
    mined.set()
    async with await asking as endless:
        assert await endless.content.readuntil(b"\n\n") == b"data: 1\n\n"
    async with http.ws_connect(f"{gateway.url}/ws", headers=payer.headers()) as socket:
        assert len(facilitator.transactions) == 2
        await socket.send_str("hello")
        assert await socket.receive_str() == "HELLO"


@pytest.mark.parametrize("path", ["/work", "/events", "/ws"])
async def test_a_refused_settlement_lets_no_content_out(seller, facilitator, payer, http, path):
    facilitator.settle, gateway, headers = REFUSED, await seller(), payer.headers()
    if path == "/ws":
        headers |= {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
        headers["Sec-WebSocket-Key"] = "AAAAAAAAAAAAAAAAAAAAAA=="
    response = await http.get(gateway.url + path, headers=headers)
    assert refusal(response) == (402, "settlement_refused")
    assert (await response.json()).keys() == {"error", "x402Version", "accepts"}
    assert decoded(response.headers["PAYMENT-RESPONSE"])["success"] is False
    assert (await settled_books(gateway))["x402", payer.address.lower()].paid_in == 0


async def test_an_apps_error_settles_nothing_and_its_proof_buys_one_more_call(
    seller, facilitator, payer, http
):
    gateway, headers = await seller(), payer.headers()
    assert (await http.get(f"{gateway.url}/fail", headers=headers)).status == 500
    await settled_books(gateway)
    assert facilitator.asked["settle"] == []
    answers = await asyncio.gather(*(http.get(gateway.url, headers=headers) for _ in range(4)))
    assert sorted(each.status for each in answers) == [200, 409, 409, 409]


async def test_a_page_may_send_a_proof_and_read_the_challenge_and_the_receipt(
    seller, app, payer, http
):
    async def allows_pages(request):
        return web.Response(headers={"Access-Control-Allow-Origin": "*"})

    app.handlers["/"], gateway, page = allows_pages, await seller(), {"Origin": "https://a.test"}
    names = "payment-signature, x-payment, access-control-expose-headers"
    asked = {"Access-Control-Request-Method": "GET", "Access-Control-Request-Headers": names}
    allowed = await http.options(gateway.url, headers=page | asked)
    assert allowed.headers["Access-Control-Allow-Headers"] == names
    for proof, name in ({}, "payment-required"), (payer.headers(), "payment-response"):
        response = await http.get(gateway.url, headers=page | proof)
        assert name in response.headers["Access-Control-Expose-Headers"]


async def test_an_app_cannot_send_payment_headers(seller, app, payer, http):
    async def forges(request):
        return web.Response(status=402, headers={"Payment-Required": "x", "Payment-Response": "x"})

    app.handlers["/"] = forges
    response = await http.get((await seller()).url, headers=payer.headers())
    assert (response.status, [name for name in response.headers if "Payment" in name]) == (402, [])


async def test_a_payer_whose_settlements_fail_is_limited_and_then_barred_for_a_while(
    seller, facilitator, app, payer, http
):
    facilitator.settle, gateway = REFUSED, await seller(failures_to_bar=2, bar_time="2s")
    done = asyncio.Event()

    async def slow(request):
        await done.wait()
        return web.Response()

    async def ask(path="/", payer=payer):
        return refusal(await http.get(gateway.url + path, headers=payer.headers()))

    app.handlers["/slow"] = slow
    assert await ask() == (402, "settlement_refused")
    second = asyncio.ensure_future(ask("/slow"))
    await eventually(lambda: app.open_requests)
    assert await ask() == (429, "payer_limited")
    done.set()
    assert await second == (402, "settlement_refused")
    facilitator.settle = facilitator.settled
    assert (await ask(), len(app.requests)) == ((403, "payer_barred"), 2)
    assert await ask(payer=Payer()) == (200, None)
    assert await metric(http, gateway.urls["admin"], "x402_bars_total") == 1

    async def is_let_in():
        await asyncio.sleep(0.3)
        return await ask() == (200, None)

    await eventually(is_let_in)


async def test_a_payer_who_makes_the_transaction_fail_is_barred(seller, facilitator, payer, http):
    async def finds_the_wallet_empty(request):
        facilitator.verify = answering(isValid=False, invalidReason="insufficient_funds")
        return web.json_response({"success": False, "errorReason": "transaction_failed"})

    approves, facilitator.settle = facilitator.verify, finds_the_wallet_empty
    gateway = await seller(failures_to_bar=1)
    for expected in (503, "collection_unknown"), (403, "payer_barred"):
        facilitator.verify = approves
        assert refusal(await http.get(gateway.url, headers=payer.headers())) == expected


async def test_a_proof_that_only_names_its_payer_is_good_until_it_reaches_the_app(
    seller, payer, http
):
    nowhere = {"app": f"http://127.0.0.1:{free_port()}", "price": "0.01", "unit": "fixed"}
    gateway, headers = await seller(sections={"sidecar": nowhere}), payer.headers()
    gateway.url += "/_ce/apps/app/app"  # At the root, a runner that is down takes no proof.
    who = "x402", payer.address.lower()
    await gateway.store.transact(lambda tx: record_credit(tx, *who, PRICE, 1))
    for _ in range(2):
        assert (await http.get(gateway.url, headers=headers)).status == 502


async def seller_who_owes_a_call(seller, facilitator, payer, http):
    """Also returns a nonce that has not been signed."""
    facilitator.settle, gateway = answering(502), await seller()
    operator, nonce = Operator.of(gateway, http), "0x" + "11" * 32
    await http.get(gateway.url, headers=payer.headers())
    (unknown,) = (await operator.get("x402/unknown"))["unknown"]
    await operator.ask("POST", f"x402/unknown/{unknown['id']}", 200, json={"transaction": nonce})
    facilitator.settle = facilitator.settled
    return gateway, nonce


async def test_an_empty_wallet_can_still_spend_its_balance(seller, facilitator, app, payer, http):
    gateway, _ = await seller_who_owes_a_call(seller, facilitator, payer, http)
    facilitator.verify = answering(isValid=False, invalidReason="insufficient_funds")
    forged = Payer().headers(**{"from": payer.address})
    assert refusal(await http.get(gateway.url, headers=forged)) == (402, "insufficient_funds")
    answers = await asyncio.gather(*(http.get(gateway.url, headers=payer.headers()) for _ in "123"))
    assert sorted(map(refusal, answers)) == [(200, None)] + [(402, "insufficient_funds")] * 2
    assert (len(app.requests), len(facilitator.asked["settle"])) == (2, 1)


async def test_a_proof_that_only_names_its_payer_cannot_be_copied_but_its_nonce_stays_good(
    seller, facilitator, payer, http
):
    gateway, nonce = await seller_who_owes_a_call(seller, facilitator, payer, http)
    first, second, third = (payer.headers(nonce=nonce, validAfter=n) for n in range(3))
    for headers, status, settled in (first, 200, 0), (first, 409, 0), (second, 200, 1):
        assert (await http.get(gateway.url, headers=headers)).status == status
        assert len(facilitator.transactions) == settled
    assert (await http.get(gateway.url, headers=third)).status == 409


async def test_an_apps_error_lets_in_no_earlier_signing_of_the_same_nonce(
    seller, facilitator, payer, http
):
    gateway, nonce = await seller_who_owes_a_call(seller, facilitator, payer, http)
    first, second = (payer.headers(nonce=nonce, validAfter=n) for n in range(2))
    calls = (first, "", 200), (second, "/fail", 500), (first, "", 409), (second, "", 200)
    for headers, path, status in calls:
        assert (await http.get(gateway.url + path, headers=headers)).status == status
        await settled_books(gateway)


async def test_a_reservation_is_settled_before_it_is_given(orchestrator, facilitator, payer):
    orch = await orchestrator(sections={"x402": facilitator.section()})
    await orch.register(price_info={"price": 0.01, "unit": "fixed"}, capacity=1)
    facilitator.settle = REFUSED
    assert (await orch.try_reserve(headers=payer.headers())).status == 402
    await settled_books(orch)
    facilitator.settle = facilitator.settled
    session = await orch.reserve(headers=payer.headers())
    assert ((await session.get()).status, len(facilitator.transactions)) == (200, 1)


@pytest.mark.parametrize(("price", "unit"), [("36", "hour"), ("0.0009", "fixed")])
async def test_a_price_that_one_transfer_cannot_pay_points_to_a_top_up(
    seller, facilitator, payer, http, price, unit
):
    gateway = await seller(price, unit, {"customers": {}})
    response = await http.get(gateway.url, headers=payer.headers())
    body = await response.json()
    assert (response.status, "PAYMENT-REQUIRED" in response.headers) == (402, False)
    assert f"{gateway.url}/_ce/top-up" in body["error"] and "accepts" not in body
    assert facilitator.asked["verify"] == []
    keyless = await http.get((await seller(price, unit)).url)
    assert refusal(keyless) == (503, "unpayable_price")


async def test_a_stranger_buys_a_key_and_uses_an_openai_client(seller, llm, payer, http):
    gateway = await seller(sections=llm)
    ask = {"model": "parrot", "messages": [{"role": "user", "content": "hi"}]}
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
        with pytest.raises(openai.APIStatusError, match="/_ce/top-up") as refused:
            await client.chat.completions.create(**ask)
        url = refused.value.response.json()["top_up_url"]
        bought = await http.post(f"{url}?usd=0.5", headers=payer.headers(value=500_000))
        assert decoded(bought.headers["PAYMENT-RESPONSE"])["success"]
        client.api_key = (await bought.json())["key"]
        assert (await client.chat.completions.create(**ask)).choices[0].message.content == "hello"
    await settled_books(gateway)
    left = await http.get(f"{gateway.url}/_ce/balance", headers={"X-Api-Key": client.api_key})
    assert (await left.json())["balance_usd"] == "0.497"


async def test_a_stranger_who_leaves_before_its_key_gets_one_for_the_same_money(
    seller, facilitator, payer, http
):
    async def slow(request):
        await mined.wait()
        return await facilitator.settled(request)

    mined, facilitator.settle = asyncio.Event(), slow
    gateway = await seller(sections={"customers": {}})
    url = f"{gateway.url}/_ce/top-up?usd=0.01"
    asking = asyncio.ensure_future(http.post(url, headers=payer.headers()))
    await eventually(lambda: facilitator.asked["settle"])
    asking.cancel()
    await asyncio.sleep(0.2)
    mined.set()
    assert (await settled_books(gateway))["x402", payer.address.lower()].available == PRICE
    bought = await (await http.post(url, headers=payer.headers())).json()
    assert (bought["balance_usd"], "key" in bought) == ("0.01", True)
    assert len(facilitator.transactions) == 1


async def test_the_dev_network_checks_signatures(seller, payer, http):
    gateway = await seller(sections={"x402": {"network": "dev", "pay_to": PAY_TO}})
    assert (await http.get(gateway.url, headers=payer.headers())).status == 200
    forged = payer.headers(**{"from": Payer().address})
    assert refusal(await http.get(gateway.url, headers=forged)) == (402, "bad_signature")
