"""Prices, challenges and their refresh, as a payer meets them."""

from ce_gateway import hookimpl
from ce_gateway_payer.command import paying_proxy
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.wallet.kind import TICKETS
from tests.support.anvil import BY_HAND
from tests.support.tickets import Payer
from tests.tickets.prices import FEE, FIXED, LIVE, PER_SECOND


async def test_discovery_gives_prices_in_wei_rounded_up(world):
    orch = await world.open(LIVE)
    await orch.register(runner_id="r2", price_info={"price": "1", "unit": "hour"})
    await orch.register(runner_id="r3", price_info=FIXED)
    assert [runner["price_info"] for runner in await orch.runners()] == [
        {"price": PER_SECOND, "currency": "wei", "unit": "seconds", "price_usd": 0.0002},
        {"price": 138888888889, "currency": "wei", "unit": "seconds", "price_usd": 1 / 3600},
        {"price": FEE, "currency": "wei", "unit": "fixed", "price_usd": 0.001},
    ]


async def test_a_prices_unit_and_currency_are_trimmed_and_lowercased(dev):
    orch = await dev.open(LIVE | {"unit": " Hour ", "currency": "\tUSD "})
    await orch.register(runner_id="r2", price_info=FIXED | {"unit": " FIXED\n", "currency": "Usd"})
    prices = [runner["price_info"] for runner in await orch.runners()]
    assert [(each["price"], each["unit"]) for each in prices] == [
        (PER_SECOND, "seconds"),
        (FEE, "fixed"),
    ]


async def test_a_request_with_no_usable_address_gets_an_error_and_no_challenge(dev):
    await dev.open()
    half = {wire.PAYMENT: (await dev.challenge()).pay()[wire.PAYMENT]}
    for headers in ({}, half, {wire.PAYER: "0x12"}, {wire.PAYER: "0x" + "g" * 40}):
        response = await dev.ask(headers)
        assert response.status == 402
        assert list(await response.json()) == ["error", "unit", "price_usd"]
    lower = await dev.payer.challenged(await dev.ask({wire.PAYER: dev.payer.address.lower()}))
    assert (await dev.ask(lower.pay())).status == 200


async def test_a_challenge_that_can_be_paid_has_no_error_whatever_other_rails_say(dev):
    class Grumbles:
        @hookimpl(specname="payment_challenge", tryfirst=True)
        def payment_challenge_before(self):
            return {"error": "send a voucher"}

        @hookimpl(specname="payment_challenge", trylast=True)
        def payment_challenge_after(self):
            return {"error": "send a coupon"}

    await dev.open(FIXED, "single-shot", Grumbles(), tickets={"ticket_ev": FEE // 2}, customers={})
    first = await dev.challenge()
    assert ("error" in first.body, first.body["message"]) == (False, "payment required")
    short = await dev.payer.challenged(await dev.ask(first.pay(1)))
    assert ("error" in short.body, short.body["reason"]) == (False, "underpaid")
    assert "needs 0.001 USD" in short.body["message"]
    assert (await dev.ask(short.pay())).status == 200
    assert "error" in await (await dev.ask({})).json()


async def test_the_paying_proxy_goes_on_after_an_app_changes_under_its_tickets(
    dev, signer, start, http
):
    class Swaps:
        @hookimpl
        async def record_payment(self):
            await orch.register(secret=dev.secret, app="another", **dev.runner)

    orch, service = await dev.open(FIXED, "single-shot"), await signer(Swaps())
    flags = {"url": f"{orch.url}/apps/r1/app", "signer": service.url, "budget": "1"}
    proxy = await start({}, [paying_proxy(flags | {"listen": "127.0.0.1:0"}, [TICKETS])])
    status = (await http.get(proxy.urls["pay"])).status
    assert (status, await orch.metric("refusals_total", reason="stale_manifest")) == (200, 1)


async def test_challenges_store_nothing_and_ask_the_node_nothing(ethereum):
    orch = await ethereum.open(chain=BY_HAND)
    store, transact, writes = orch.gateway.store, orch.gateway.store.transact, []

    def noted(change):
        def run(tx):
            result = change(tx)
            writes.extend(key for key in tx.values if not key.startswith("clock/"))
            return result

        return transact(run)

    store.transact, calls = noted, len(ethereum.relay.calls)
    challenges = [await ethereum.challenge(Payer()) for _ in range(50)]
    await challenges[0].refreshed(orch.http, orch.url)
    assert len({challenge.params.rand_hash for challenge in challenges}) == 50
    assert (writes, len(ethereum.relay.calls)) == ([], calls)
    await ethereum.session()
    assert writes and len(ethereum.relay.calls) > calls


async def test_a_refresh_renews_the_parameters_and_keeps_the_price(world, http):
    orch = await world.open(tickets={"params_lifetime_blocks": 1000})
    old = await world.session(20)
    await orch.register(secret=world.secret, **world.runner | {"price_info": {"price": 1}})
    new = await old.refreshed(http, orch.url)
    assert (new.manifest_id, new.price) == (old.manifest_id, old.price)
    assert new.params.rand_hash != old.params.rand_hash
    assert (await world.top_up(new, new.pay())).status == 200
    assert (await world.top_up(old, old.pay())).status == 200


async def test_refresh_is_at_the_origin_too_and_refuses_strangers(orchestrator, http):
    sections = {"chain": {"network": "dev", "allow_public_dev": True}, "tickets": {}}
    orch = await orchestrator(sections=sections, service_url="http://gpu.example/lp")
    origin, orch.url, payer = orch.url, f"{orch.url}/lp", Payer()
    await orch.register(price_info=LIVE)
    challenge = await payer.challenged(await orch.try_reserve(headers=payer.headers))
    for base in (origin, orch.url):
        assert (await challenge.refreshed(http, base)).payment_url == challenge.payment_url
    for body, status in (
        ({"sender": Payer().address, "manifest_id": challenge.manifest_id}, 404),
        ({"sender": payer.address, "manifest_id": "session_\u00e9"}, 404),
        ({"sender": payer.address, "manifest_id": ""}, 400),
        ({"sender": "0x12", "manifest_id": challenge.manifest_id}, 400),
        ({"sender": 1e300}, 400),
        ([], 400),
    ):
        assert (await http.post(f"{origin}/refresh-payment", json=body)).status == status, body


async def test_a_price_that_payers_cannot_meet_is_pointed_out(dev, caplog):
    orch = await dev.open()
    assert "cannot make its first payment" not in caplog.text
    await orch.register(runner_id="dear", price_info={"price": 100})
    assert 'runner "dear": a signer with default limits cannot make' in caplog.text
    assert (await orch.heartbeat(runner_id="r3", price_info={"price": 10**9})).status == 400
