"""A demo scene: a stranger finds the shop, pays by card, and sees what a call cost."""

import random
import secrets
from typing import Any

from ce_gateway.demo import Stage

ANY_PORT = {"listen": "127.0.0.1:0"}
#: Each app's path, and its price for a call in USD.
APPS = {
    "images": ("/v1/images", "0.02"),
    "speech": ("/v1/audio", "0.006"),
    "upscale": ("/upscale", "0.0015"),
}


async def open_for_business(stage: Stage) -> None:
    """A stranger reads the prices, pays by card and gets a key (play money)"""
    apps = {
        name: {"paths": [path], "price": usd, "unit": "fixed", "runners": [{"url": stage.app_url}]}
        for name, (path, usd) in APPS.items()
    }
    sections = {"customers": {}, "stripe": {"mode": "dev"}, "shop": {"name": "Sample GPUs"}}
    gateway = await stage.gateway({"orchestrator": ANY_PORT, "apps": apps, **sections})
    http = stage.http
    url = gateway.urls["orchestrator"]
    key = f"sk-ce-{secrets.token_hex(24)}"
    keyed = {"Authorization": f"Bearer {key}"}

    async def read(path: str) -> Any:
        return await (await http.get(f"{url}/_ce/{path}", headers=keyed)).json()

    async def call(path: str) -> str:
        async with http.post(url + path, json={}, headers=keyed) as answer:
            await answer.read()
        return answer.headers["X-Request-Id"]

    async with http.get(url, headers={"Accept": "text/html"}) as page:
        stage.show("A browser is led to", page.url, page.url.path == "/_ce/shop/")
    first = (await (await http.get(f"{url}/_ce/prices")).json())["prices"][0]
    stage.show("For sale", f"{first['name']} at {first['words']}", first["up"])
    checkout = await http.post(f"{url}/_ce/checkout?new=true", json={"usd": "20"}, headers=keyed)
    await (await http.post((await checkout.json())["url"])).read()
    balance = (await read("account")).get("balance_usd")
    stage.show("The balance after the card page", balance, balance == "20")
    (charge,) = (await read(f"charges?request_id={await call('/v1/images')}"))["charges"]
    stage.show("A call, found by its request id, cost", charge["usd"], charge["usd"] == "0.02")

    stage.while_serving.append((5, lambda: call(random.choice([*APPS.values()])[0])))
    stage.things_to_try.append(f"open the shop: {url} and buy a key, or sign in with {key}")
