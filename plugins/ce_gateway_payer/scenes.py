"""Demo scenes: a client that knows nothing of payment uses a priced app, on each rail."""

import asyncio
from typing import Any

from ce_gateway.demo import Stage
from ce_gateway_credits.client import NodeClient
from ce_gateway_payer.budget import Budget
from ce_gateway_payer.proxy import PayingProxy
from ce_gateway_payer.settings import PaySettings
from ce_gateway_tickets.chain.network import network_of

LOCAL = {"listen": "127.0.0.1:0"}


async def paid_in_tickets(stage: Stage) -> None:
    """A plain client pays in Livepeer tickets, through `ce-gateway pay` (dev chain)"""
    chain = {"chain": {"network": "dev"}}
    # Nearly every ticket wins, and can be redeemed within seconds.
    fee, recipient = 5 * 10**11, bytes(range(1, 21))
    tickets = {
        "face_value": str(fee + 1),
        "ticket_ev": str(fee + 1),
        "params_lifetime_blocks": 8,
        "recipient": f"0x{recipient.hex()}",
    }
    signer = await stage.gateway({**chain, "signer": LOCAL})
    seller = await stage.gateway({**chain, **_priced(stage), "tickets": tickets})
    url = seller.urls["orchestrator"]
    budget = await _use(stage, url, signer=signer.urls["signer"], budget="0.0001")

    ledger = (await network_of(seller)).chain
    while (earned := await ledger.earned_fees(recipient)) < 3 * fee:
        await asyncio.sleep(0.1)
    seen = f"{budget.text(earned)} on the chain; the proxy {budget}"
    stage.show("Winning tickets redeemed", seen, earned == 3 * (fee + 1))


async def paid_in_credits(stage: Stage) -> None:
    """A plain client pays in CE credits, through `ce-gateway pay` (private network)"""
    section = {**LOCAL, "log": str(stage.folder / "network.sqlite"), "block_interval": "250ms"}
    buyer, host = [await stage.gateway({"node": section}) for _ in range(2)]
    token = (buyer.data_dir / "api.token").read_text()
    credits = {
        "node_url": host.urls["node"],
        "node_token_file": str(host.data_dir / "api.token"),
        "credits_per_usd": "100",
        "idle_timeout": "3s",
        "poll_interval": "250ms",
    }
    url = (await stage.gateway({**_priced(stage), "credits": credits})).urls["orchestrator"]
    node = NodeClient(stage.http, buyer.urls["node"], token)
    # Block rewards are the buyer's first credits.
    while not int((await node.status()).free):
        await asyncio.sleep(0.1)
    budget = await _use(stage, url, node=node.url, node_token=token, budget="10")

    host_id = (await NodeClient(stage.http, host.urls["node"], "").status()).node_id
    earned = 0
    while earned < budget.spent:
        await asyncio.sleep(0.2)
        rows = await node.transactions(host_id, 0)
        earned = sum(int(row.amount) for row in rows if row.kind == "ChannelClose")
    seen = f"{budget.text(earned)} on the ledger, before the burn; the proxy {budget}"
    stage.show("Channel closed", seen, earned == budget.spent == 3 * 10**17)


def _priced(stage: Stage) -> dict[str, Any]:
    sidecar = {"app": stage.app_url, "price": "0.001", "unit": "fixed"}
    return {"sidecar": sidecar, "orchestrator": LOCAL, "settle_interval": "250ms"}


async def _use(stage: Stage, runner_url: str, **flags: str) -> Budget:
    """Make three paid calls."""
    http = stage.http
    async with http.get(f"{runner_url}/generate") as response:
        stage.show("Without paying", response.status, response.status == 402)
    proxy = PayingProxy(PaySettings.model_validate({**LOCAL, "url": runner_url, **flags}))
    url = (await stage.gateway({}, [proxy])).urls["pay"]
    stage.things_to_try.append(
        f"curl {url}/hello  # paid, up to {proxy.budget.text(proxy.budget.left)}"
    )

    async with http.post(f"{url}/generate", json={"prompt": "hi"}) as response:
        answer = await response.json()
    body = answer.get("body") or answer
    stage.show("JSON call", f"{response.status}, the app got {body}", body == '{"prompt": "hi"}')

    async with http.get(f"{url}/events?data=paid&data=tokens") as response:
        events = (await response.text()).split()[1::2]
    stage.show("SSE", events, events == ["paid", "tokens"])

    async with http.ws_connect(f"{url}/ws") as socket:
        await socket.send_str("hello")
        echoed = await socket.receive_str()
    stage.show("WebSocket", f"hello -> {echoed}", echoed == "HELLO")
    return proxy.budget
