"""The demo's scene for x402."""

import asyncio
import json

from ce_gateway.demo import Stage
from ce_gateway_payer.scenes import LOCAL, priced, use_through_pay
from ce_gateway_tickets.keystore import write_keystore
from ce_gateway_tickets.protocol.keys import Key
from ce_gateway_x402.protocol import wire
from ce_gateway_x402.wallet.kind import X402


async def paid_in_dollars(stage: Stage) -> None:
    """A plain client pays in USDC by x402, through `ce-gateway pay` (dev network)"""
    gateway = await stage.gateway({**priced(stage), "admin": LOCAL, "x402": {"network": "dev"}})
    http = stage.http
    url = gateway.urls["orchestrator"]
    keystore = stage.folder / "wallet.json"
    await asyncio.to_thread(write_keystore, keystore, Key.generate(), "", light=True)
    stage.things_to_try.append(f"curl -i {url}/hello  # a 402 that any x402 client can pay")
    async with http.get(url) as response:
        (offer,) = json.loads(wire.decode_header(response.headers[wire.CHALLENGE]))["accepts"]
    seen = f"{offer['amount']} millionths of a USDC on {offer['network']}"
    stage.show("The offer", seen, offer["amount"] == "1000")
    budget = await use_through_pay(
        stage, url, X402, wallet=str(keystore), network="dev", budget="1"
    )

    token = (gateway.data_dir / "admin.token").read_text().strip()
    async with http.get(
        f"{gateway.urls['admin']}/api/charges?kind=receipt",
        headers={"Authorization": f"Bearer {token}"},
    ) as response:
        receipts = (await response.json())["charges"]
    received = sum(int(each["amount"]) for each in receipts)
    seen = f"{budget.text(received)} in {len(receipts)} transactions; the proxy {budget}"
    stage.show("Settled", seen, received == budget.spent == 3000)
