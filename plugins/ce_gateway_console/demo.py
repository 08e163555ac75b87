"""The demo's scene of an operator at work, and its sample traffic."""

import asyncio
import random

from ce_gateway.commands import admin_pass
from ce_gateway.demo import Stage
from ce_gateway_console.command import link

ANY_PORT = {"listen": "127.0.0.1:0"}
#: Each app's price for a call, in USD.
APPS = {"chat": "0.002", "images": "0.02", "speech": "0.006"}
PATHS = {"chat": "/v1/chat", "images": "/v1/images", "speech": "/v1/transcriptions"}


async def watched_live(stage: Stage) -> None:
    """An operator watches calls, and cuts one"""
    http = stage.http
    grant = stage.app_url.removeprefix("http://")
    orchestrator = ANY_PORT | {"bootstrap_secret": "demo", "runner_grants": [grant]}
    settings = {"admin": ANY_PORT, "orchestrator": orchestrator, "customers": {}}
    gateway = await stage.gateway(settings)
    url, admin = gateway.urls["orchestrator"], gateway.urls["admin"]
    signed = {"Authorization": f"Bearer {admin_pass(gateway.config)}"}
    secrets = dict[str, str]()

    async def send_heartbeats() -> None:
        for app, price in APPS.items():
            runner = {"runner_id": f"{app}-1", "app": app, "runner_url": stage.app_url}
            more = {"mode": "single-shot", "capacity": 8}
            body = runner | more | {"price_info": {"price": price, "unit": "fixed"}}
            secret = {"Authorization": secrets.get(app, "demo")}
            answer = await http.post(f"{url}/runners/heartbeat", json=body, headers=secret)
            secrets.setdefault(app, (await answer.json()).get("heartbeat_secret", ""))

    await send_heartbeats()
    keys = []
    for name in ("sample-studio", "sample-lab", "sample-shop"):
        customer = {"name": name, "credit_usd": "500"}
        made = await http.post(f"{admin}/api/customers", json=customer, headers=signed)
        keys.append({"Authorization": f"Bearer {(await made.json())['key']}"})

    async with http.get(f"{url}/apps/chat-1/app/events", headers=keys[0]) as stream:
        flow = f"{admin}/api/flows/{stream.headers['X-Request-Id']}"
        seen = await (await http.get(flow, headers=signed)).json()
        stage.show("A stream", f"{seen['state']}, for {seen['payer']}", seen["state"] == "open")
        await (await http.delete(flow, headers=signed)).read()
        seen = await (await http.get(flow, headers=signed)).json()
    stage.show("After the cut", seen["message"], seen["reason"] == "operator_cut")

    async def call() -> None:
        await asyncio.sleep(random.expovariate(4))
        app = random.choices(list(APPS), (6, 1, 2))[0]
        key = random.choices([*keys, {"Authorization": "Bearer sk-ce-wrong"}], (12, 6, 3, 1))[0]
        await (await http.post(f"{url}/apps/{app}-1/app{PATHS[app]}", json={}, headers=key)).read()

    stage.while_serving += [(0, call), (5, send_heartbeats)]
    stage.things_to_try.append(f"open the console: {link(gateway.config, admin)}")
