"""Pages on other origins."""

import pytest
from aiohttp import web

PAGE = "https://page.example"
ALLOW = "Access-Control-Allow-Origin"
PREFLIGHT = {
    "Origin": PAGE,
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "content-type, livepeer-payment",
}


@pytest.fixture
def priced(orchestrator):
    async def priced(**sections):
        orch = await orchestrator(sections={"chain": {"network": "dev"}, "tickets": {}, **sections})
        price = {"price": "0.01", "unit": "fixed"}
        await orch.register(mode="single-shot", price_info=price)
        await orch.register(runner_id="r2", price_info=price)
        return orch

    return priced


async def test_a_preflight_is_free_and_carries_no_body(priced, app):
    async def work(request):
        assert not await request.read()
        assert request.headers["Access-Control-Request-Headers"] == "content-type"
        return web.Response(text="unpaid work", headers={ALLOW: PAGE, "X-Result": "unpaid"})

    orch, app.handlers["/"] = await priced(), work
    response = await orch.call("/", method="OPTIONS", headers=PREFLIGHT, data=b"a prompt")
    assert (response.status, await response.read(), response.headers[ALLOW]) == (200, b"", PAGE)
    assert "X-Result" not in response.headers
    assert "livepeer-payment" in response.headers["Access-Control-Allow-Headers"]
    assert (await orch.call(method="OPTIONS")).status == 402


async def test_any_page_can_read_a_challenge(priced):
    headers = {"Origin": PAGE, "Livepeer-Payer-Address": "0x" + "11" * 20}
    response = await (await priced()).call(headers=headers)
    assert (response.status, response.headers[ALLOW]) == (402, "*")


@pytest.mark.parametrize("path", ["/apps/r1/app/x", "/apps/r2/session", "/discovery"])
async def test_the_gateway_answers_for_listed_origins(priced, app, http, path):
    orch = await priced(cors={"origins": [PAGE]})
    response = await http.options(orch.url + path, headers=PREFLIGHT)
    assert (response.status, response.headers[ALLOW], app.requests) == (204, PAGE, [])
    other = await http.options(orch.url + path, headers=PREFLIGHT | {"Origin": "https://b.example"})
    assert ALLOW not in other.headers


async def test_a_listed_page_reads_an_app_that_knows_no_cors(orchestrator):
    orch = await orchestrator(sections={"cors": {"origins": [PAGE]}})
    await orch.register(mode="single-shot")
    response = await orch.call(headers={"Origin": PAGE})
    assert (response.headers[ALLOW], response.headers["Vary"]) == (PAGE, "Origin")
    assert "x-request-id" in response.headers["Access-Control-Expose-Headers"]
