"""What sellers, and whoever is on the way to them, do not get."""

import aiohttp
import pytest
from aiohttp import web
from click.testing import CliRunner

from ce_gateway import ConfigError, hookimpl
from ce_gateway.cli.main import main
from ce_gateway_payer.plain_http import PlainHttp

SECRETS = {
    "Authorization": "Bearer sk-1",
    "X-Api-Key": "sk-2",
    "api-key": "sk-3",
    "X-Goog-Api-Key": "sk-4",
    "Ocp-Apim-Subscription-Key": "sk-5",
    "X-Auth-Token": "sk-6",
    "Cookie": "other_app=sk-7",
    "Sec-WebSocket-Protocol": "openai-insecure-api-key.sk-8",
}
HARMLESS = {"Idempotency-Key": "1", "X-XSRFToken": "2", "X-Max-Tokens": "3", "X-Author": "4"}


@pytest.mark.parametrize("mode", ["single-shot", "persistent"])
async def test_the_clients_secrets_go_to_a_seller_only_if_named(tickets, http, mode):
    class Watch:
        @hookimpl
        def requestheaders(self, flow):
            seen.extend(flow.request.headers.values())

    seen, seller = [], await tickets.seller(Watch(), mode=mode)
    for passed in ((), ("X-API-key", "cookie")):
        proxy = await tickets.proxy(seller.runner_url, pass_header=passed)
        got = (await (await http.get(proxy.url, headers=SECRETS | HARMLESS)).json())["headers"]
        assert HARMLESS.items() <= got.items()
        leaked = set(seen) & set(SECRETS.values())
        assert leaked == ({"sk-2", "other_app=sk-7"} if passed else set())


async def test_an_api_key_in_the_query_goes_to_a_seller_only_if_named(tickets, app, http):
    url, harmless = (await tickets.seller()).runner_url, "token=abc&key=left&q=sk-short+x&flag"
    keys = f"api_key=1&key=AIza{'a' * 35}&auth=Bearer%20sk-{'b' * 40}"
    for passed, query, seen in [
        ((), f"?{keys}&{harmless}", f"/a?{harmless}"),
        ((), f"?{keys}", "/a"),
        (("API_key",), f"?{keys}", "/a?api_key=1"),
    ]:
        await http.get(f"{(await tickets.proxy(url, pass_header=passed)).url}/a{query}")
        assert app.requests[-1].raw_path == seen


async def test_a_seller_gets_back_the_cookies_that_it_set(tickets, app):
    async def log_in(request):
        return web.Response(headers={"Set-Cookie": "session=abc; HttpOnly"})

    app.handlers["/login"] = log_in
    proxy = await tickets.proxy((await tickets.seller()).runner_url)
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as browser:
        await browser.get(f"{proxy.url}/login")
        answer = await browser.get(proxy.url, headers={"Cookie": "a=1; session=abc; session=x"})
        assert (await answer.json())["headers"]["Cookie"] == "session=abc"


async def test_plain_http_is_for_private_addresses_unless_allowed():
    """Only the decision is tried. Nothing is dialled."""
    for url in ("http://8.8.8.8/a", "http://[2606:4700::1]:1", "http://[::ffff:8.8.8.8]"):
        with pytest.raises(ConfigError, match="--allow-http"):
            await PlainHttp(False).require_safe(url)
        assert await PlainHttp(True).require_safe(url) is None
    for url in ("https://8.8.8.8", "http://localhost:1", "http://10.0.0.1", "http://100.64.0.1"):
        assert await PlainHttp(False).require_safe(url) is None


async def test_a_listed_runner_on_plain_http_is_not_called(tickets, http, app, monkeypatch):
    seller = await tickets.seller()
    discovery = seller.url.replace("127.0.0.1", "localhost")
    proxy = await tickets.proxy(
        app="echo",
        discovery=discovery,
        signer=tickets.flags["signer"].replace("127.0.0.1", "localhost"),
    )
    # From here on our own loopback server stands in for a public one.
    monkeypatch.setattr("ce_gateway_payer.plain_http._is_public", lambda address: True)
    answer = await http.get(proxy.url)
    assert (answer.status, answer.headers["Gateway-Refusal"]) == (502, "plain_http")
    assert app.requests == []


def test_it_does_not_start_with_plain_http_to_a_public_address(monkeypatch):
    monkeypatch.setattr("ce_gateway_payer.plain_http._is_public", lambda address: True)
    monkeypatch.setattr("ce_gateway.runtime.logs.configure", lambda *settings: None)
    flags = "pay --url http://127.0.0.1:1 --signer http://127.0.0.1:1 --budget 1"
    result = CliRunner().invoke(main, flags.split())
    assert (result.exit_code, "--allow-http" in result.output) == (2, True), result.output
