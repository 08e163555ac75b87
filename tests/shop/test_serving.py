"""Where the shop is served, who is led to it, and the price list that it shows."""

import pytest

from ce_gateway import ConfigError, Price, hookimpl
from ce_gateway.gateway import Gateway, load_config, without_secrets
from tests.customers.shop import bearer
from tests.support.books import Rail

BROWSER = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}
RATES = {"usd_per_million_input": "0.1", "usd_per_million_output": "0.4"}
OWN = {"Host": "shop.localhost"}


async def test_pages_need_no_key_and_run_only_their_own_scripts(shop, http):
    url = f"{(await shop()).url}/_ce/shop"
    page = await http.get(url)
    assert (page.url.path, page.content_type) == ("/_ce/shop/", "text/html")
    assert "default-src 'none'; script-src 'self';" in page.headers["Content-Security-Policy"]
    again = await http.get(page.url, headers={"If-None-Match": page.headers["ETag"]})
    assert (again.status, (await http.get(f"{url}/pages.py")).status) == (304, 404)


async def test_the_console_has_the_very_same_widgets(shop, http):
    seller = await shop()
    for name in ("elements.js", "dom.js", "dialogs.js", "widgets.css"):
        ours = await http.get(f"{seller.url}/_ce/shop/widgets/{name}")
        theirs = await http.get(f"{seller.urls['admin']}/console/widgets/{name}")
        assert (ours.status, await ours.read()) == (200, await theirs.read())


async def test_a_browser_is_led_to_it_and_a_402_links_to_it(shop, http):
    seller = await shop(pricing={"rules": [{"paths": ["/free"], "price": "0"}]})
    url, broke = f"{seller.url}/_ce/shop/", bearer(await seller.key("0"))

    def ask(method, path, headers):
        return http.request(method, seller.url + path, headers=headers, allow_redirects=False)

    assert (await ask("GET", "/work", BROWSER)).headers["Location"] == url
    assert (await ask("GET", "/free", BROWSER)).status == 200
    for method, headers in (("GET", {}), ("POST", BROWSER), ("GET", BROWSER | broke)):
        answer = await ask(method, "/work", headers)
        assert (answer.status, (await answer.json())["shop_url"]) == (402, url)
    assert (await ask("GET", "/work", bearer("sk-other"))).status == 401


async def test_a_closed_address_leads_to_it_too(shop, http):
    llm = await shop(sidecar={}, llm={"models": {"m": RATES}})
    narrow = await shop(sidecar={"paths": ["/only"], "price": "1", "unit": "fixed"})
    for url in (llm.url, f"{llm.url}/slots", narrow.url):
        assert (await http.get(url, headers=BROWSER)).url.path == "/_ce/shop/"
    assert [(await http.get(url)).status for url in (f"{llm.url}/slots", narrow.url)] == [403, 404]
    chat = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    refusal = await (await http.post(f"{llm.url}/v1/chat/completions", json=chat)).json()
    assert refusal["shop_url"] == f"{llm.url}/_ce/shop/"


async def test_no_runners_page_is_served_on_the_shops_own_host(orchestrator, http):
    sections = {"customers": {}, "shop": {"url": "http://shop.localhost"}}
    orch = await orchestrator(sections=sections, proxy_url_template="http://127.0.0.1/p/{proxy}")
    await orch.register(mode="single-shot", price_info={"price": 0})
    assert (await orch.call()).status == 200
    for host in ("shop.localhost", "SHOP.localhost.:8935"):
        for path in ("/apps/r1/app/", "/run/r1/", "/p/r1/", "/ai/trickle/x/0"):
            answer = await http.get(orch.url + path, headers={"Host": host})
            assert (answer.status, answer.headers["Gateway-Refusal"]) == (404, "no_route")
    for path in ("/shop/", "/shop/main.js", "/prices"):
        assert (await http.get(orch.url + path, headers=OWN)).status == 200
    for path in ("/", "/shop/"):
        elsewhere = await http.get(orch.url + path, allow_redirects=False)
        assert elsewhere.headers["Location"] == "http://shop.localhost/shop/"
    assert (await http.get(f"{orch.url}/shop/index.html")).status == 404


@pytest.mark.parametrize(
    ("orchestrator", "shop", "words"),
    [
        ({"bootstrap_secret": "s"}, {}, "a host of its own"),
        ({"service_url": "https://gw.example"}, {"url": "http://GW.example:81"}, "service_url"),
        ({}, {"url": "http://127.0.0.1:1"}, "service_url"),
        (
            {"proxy_url_template": "https://{proxy}.a.example"},
            {"url": "https://s.a.example"},
            "proxy",
        ),
        ({}, {"url": "https://shop.example/shop"}, "no path"),
        ({}, {"terms_url": "javascript:alert(1)"}, "terms_url"),
    ],
)
def test_an_unsafe_shop_is_refused(orchestrator, shop, words):
    with pytest.raises(ConfigError, match=words):
        load_config(None, {"orchestrator": orchestrator, "customers": {}, "shop": shop})


async def test_a_reload_cannot_let_runners_register_beside_the_shop(stack, tmp_path):
    file, base = tmp_path / "gateway.toml", '[customers]\n[orchestrator]\nlisten = "127.0.0.1:0"\n'
    (tmp_path / "secret").write_text("s")
    file.write_text(f"{base}[shop]")
    gateway = await stack.enter_async_context(Gateway(load_config(file)))
    for shop in ("[shop]", '[shop]\nurl = "https://shop.example"', ""):
        file.write_text(f'{base}bootstrap_secret_file = "secret"\n{shop}')
        assert "a host of its own" in (await gateway.reload()).error


async def prices(seller, key=None):
    listed = await seller.json(key, "/prices")
    return [(each["name"], each["words"]) for each in listed["prices"]]


async def test_the_list_has_apps_and_models_at_the_buyers_own_prices(shop, app):
    seller = await shop(
        sidecar={"name": "art", "price": "1.5", "unit": "hour"},
        apps={"chat": {"hosts": ["chat.example"], "runners": [{"url": app.url}]}},
        llm={"apps": ["chat"], "models": {"m": RATES}},
    )
    assert sorted(await prices(seller)) == [
        ("art", "$1.50 per hour"),
        ("m", "$0.10 per million input tokens, $0.40 per million output tokens"),
    ]
    urls = {each["url"] for each in (await seller.json(None, "/prices"))["prices"]}
    chat = seller.url.replace("127.0.0.1", "chat.example")
    assert urls == {f"{seller.url}/", f"{chat}/v1/chat/completions"}
    key = await seller.key()
    await seller.admin("PATCH", "/ada", {"discount_percent": 50})
    assert ("art", "$0.75 per hour") in await prices(seller, key)
    (model,) = (await (await seller.get(key, "/v1/models")).json())["data"]
    assert model["pricing"]["usd_per_million_input"] == "0.05"
    await seller.json("sk-ce-wrong", "/prices", status=401)


async def test_the_list_has_a_plugins_price_and_every_way_to_pay(shop):
    class Dear:
        @hookimpl
        def quote_price(self):
            return Price.of("3", "fixed")

    seller = await shop(Dear(), Rail(), stripe={"mode": "dev"})
    assert [words for _, words in await prices(seller)] == ["$3 per call"]
    assert {"customers", "top_up", "stripe"} <= (await seller.json(None, "/prices"))[
        "ways_to_pay"
    ].keys()


async def test_the_list_has_registered_runners_once_for_each_price(orchestrator, http):
    orch = await orchestrator(sections={"customers": {}})
    for name, price in (("a", "36"), ("b", "36"), ("c", "72")):
        await orch.register(runner_id=name, price_info={"price": price, "unit": "hour"})
    listed = (await (await http.get(f"{orch.url}/prices")).json())["prices"]
    assert [(each["words"], each["up"], each["url"]) for each in listed] == [
        ("$36 per hour", True, f"{orch.url}/apps/a/session"),
        ("$72 per hour", True, f"{orch.url}/apps/c/session"),
    ]


async def test_the_log_keeps_the_whole_address_of_the_shop(shop, caplog):
    caplog.set_level("INFO")
    url = (await shop()).url
    assert f"the shop is on {url}, at /_ce/shop/" in map(without_secrets, caplog.messages)
