from base64 import b64encode

import pytest
from aiohttp import web
from yarl import URL

from tests.customers.shop import bearer

pytestmark = pytest.mark.parametrize("store_sections", [{}], ids=["local"])


def basic(login):
    return f"Basic {b64encode(login.encode()).decode()}"


async def test_a_key_in_any_other_header_does_not_reach_the_app(shop, http, app):
    seller = await shop()
    key = await seller.key()
    headers = {
        "X-Api-Key": key,
        "api-key": key,
        "x-goog-api-key": key,
        "Helicone-Auth": f"Bearer {key}",
        "Authorization": basic(f"ada:{key}"),
        "Referer": f"https://page.example/?key={key.replace('-', '%2D')}",
        "Cookie": f"key={key}; theme=dark; lang=en",
        "X-Job": "task-ce-1",
    }
    assert (await http.get(f"{seller.url}/work", headers=headers)).status == 200
    seen = app.requests[-1].headers
    assert {name: seen[name] for name in headers if name in seen} == {
        "Cookie": "theme=dark; lang=en",
        "X-Job": "task-ce-1",
    }


@pytest.mark.parametrize("login", [basic("ada:secret"), "Basic a", "Basic é", "Basic abcde"])
async def test_the_apps_own_login_passes(shop, http, app, login):
    seller = await shop()
    await http.get(seller.url, headers={"X-Api-Key": await seller.key(), "Authorization": login})
    assert app.requests[-1].headers["Authorization"] == login


@pytest.mark.parametrize(
    ("sent", "seen"),
    [
        ("/work?key={key}", "/work"),
        ("/work?a=%20+b&api_key={key}&c", "/work?a=%20+b&c"),
        ("/work?auth=Bearer%20{encoded}&{key}&n=1", "/work?n=1"),
        ("/bot{key}/send?n=1", "/hidden/send?n=1"),
        ("/task-ce-1?risk-ce-=%zz", "/task-ce-1?risk-ce-=%zz"),
    ],
)
async def test_a_key_in_the_url_does_not_reach_the_app(shop, http, app, sent, seen):
    seller = await shop()
    key = await seller.key()
    target = sent.format(key=key, encoded=key.replace("-", "%2d"))
    await http.get(URL(seller.url + target, encoded=True), headers=bearer(key))
    assert app.requests[-1].raw_path == seen


async def test_a_websocket_keeps_its_other_protocols(shop, http, app):
    async def realtime(request):
        socket = web.WebSocketResponse(protocols=["realtime"])
        await socket.prepare(request)
        await socket.send_str(request.headers["Sec-WebSocket-Protocol"])
        await socket.receive()
        return socket

    app.handlers["/realtime"] = realtime
    seller = await shop()
    key = await seller.key()
    protocols = ["realtime", f"openai-insecure-api-key.{key}", "v1"]
    url = f"{seller.url}/realtime"
    async with http.ws_connect(url, protocols=protocols, headers=bearer(key)) as socket:
        assert (socket.protocol, await socket.receive_str()) == ("realtime", "realtime,v1")


async def test_a_key_that_pays_for_nothing_is_hidden_too(shop, http, app):
    seller = await shop(sidecar={"price": "0"})
    key = await seller.key()
    answer = await http.get(f"{seller.url}/work?key={key}", headers={"api-key": key})
    assert answer.status == 200
    assert key not in f"{app.requests[-1].raw_path}{app.requests[-1].headers}"
