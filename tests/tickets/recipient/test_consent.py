"""A payer's change pays no price that its signer has not seen."""

import pytest
from aiohttp import web

from ce_gateway_payer.command import paying_proxy
from ce_gateway_tickets.keystore import write_keystore
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol import wire_pb2 as pb
from ce_gateway_tickets.wallet.kind import TICKETS
from tests.support.books import settled_books
from tests.tickets.prices import FEE, FIXED


@pytest.fixture
async def shop(dev):
    """`r1` costs one fee, and `dear` three."""
    orch = await dev.open(FIXED, "single-shot")
    dear = dev.runner | {"price_info": FIXED | {"price": "0.003"}}
    await orch.register(runner_id="dear", **dear)
    return dev


async def test_change_pays_only_a_price_as_high_as_one_that_was_signed_for(shop, http):
    assert (await shop.ask((await shop.challenge()).pay(10))).status == 200
    dear = await shop.challenge(runner_id="dear")
    assert (dear.price, "full_prices" in dear.body) == (3 * FEE, False)
    assert (await dear.refreshed(http, shop.orch.url)).price == 3 * FEE
    assert (await shop.challenge()).price == 1

    assert (await shop.ask(dear.pay(), "dear")).status == 200
    assert (await shop.ask((await shop.challenge()).pay())).status == 200
    dear = await shop.challenge(runner_id="dear")
    assert (dear.price, dear.info.full_price) == (1, 3 * FEE)
    assert (await dear.refreshed(http, shop.orch.url)).price == 1
    assert (await shop.ask(dear.pay(), "dear")).status == 200


async def test_a_signer_that_sees_whole_prices_gets_its_change_at_any_price_until_it_is_replaced(
    shop, signer, tmp_path, app
):
    write_keystore(tmp_path / "payer", shop.payer.key, "", light=True)
    service = await signer(keystore_file=str(tmp_path / "payer"))
    assert (await shop.ask((await shop.challenge()).pay(10))).status == 200
    ours = await service.pay((await shop.challenge()).info)
    assert (await shop.ask(ours.payment_headers)).status == 200
    dear = await shop.challenge(runner_id="dear")
    assert dear.price == 1

    again = await shop.payer.challenged(await shop.ask(dear.pay(), "dear"))
    assert (again.price, len(app.requests)) == (3 * FEE, 2)
    assert (await shop.ask(again.pay(), "dear")).status == 200


async def test_the_paying_proxy_gets_its_change_through_any_signer(
    shop, signer, start, http, app, monkeypatch
):
    async def fails(request):
        return web.Response(status=500)

    def as_livepeers(info, *rest):
        plain = pb.OrchestratorInfo.FromString(info.SerializeToString())
        plain.ClearField("full_price")
        return payment_header(plain, *rest)

    app.handlers["/fails"] = fails
    payment_header, service = wire.payment_header, await signer()
    monkeypatch.setattr(wire, "payment_header", as_livepeers)
    flags = {"url": f"{shop.orch.url}/apps/r1/app", "signer": service.url, "budget": "1"}
    proxy = await start({}, [paying_proxy(flags | {"listen": "127.0.0.1:0"}, [TICKETS])])
    assert (await http.get(f"{proxy.urls['pay']}/fails")).status == 500
    await settled_books(shop.orch)
    asked = await shop.ask({wire.PAYER: await service.address()}, "dear")
    assert (await shop.payer.challenged(asked)).price == 2 * FEE
