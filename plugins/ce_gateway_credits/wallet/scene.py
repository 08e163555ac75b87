"""The demo's scene for credits."""

import asyncio

from ce_gateway.demo import Stage
from ce_gateway_credits.client import NodeClient
from ce_gateway_credits.settings import TOKEN_FILE
from ce_gateway_credits.wallet.kind import CREDITS
from ce_gateway_payer.scenes import LOCAL, priced, use_through_pay


async def paid_in_credits(stage: Stage) -> None:
    """A plain client pays in CE credits, through `ce-gateway pay` (private network)"""
    section = {**LOCAL, "log": str(stage.folder / "network.sqlite"), "block_interval": "250ms"}
    buyer, host = [await stage.gateway({"node": section}) for _ in range(2)]
    token = (buyer.data_dir / TOKEN_FILE).read_text()
    credits = {
        "node_url": host.urls["node"],
        "node_token_file": str(host.data_dir / TOKEN_FILE),
        "credits_per_usd": "100",
        "idle_timeout": "3s",
        "poll_interval": "250ms",
    }
    url = (await stage.gateway({**priced(stage), "credits": credits})).urls["orchestrator"]
    node = NodeClient(stage.http, buyer.urls["node"], token)
    # Block rewards are the buyer's first credits.
    while not int((await node.status()).free):
        await asyncio.sleep(0.1)
    budget = await use_through_pay(
        stage, url, CREDITS, node=node.url, node_token=token, budget="10"
    )

    host_id = (await NodeClient(stage.http, host.urls["node"], "").status()).node_id
    earned = 0
    while earned < budget.spent:
        await asyncio.sleep(0.2)
        rows = await node.transactions(host_id, 0)
        earned = sum(int(row.amount) for row in rows if row.kind == "ChannelClose")
    seen = f"{budget.text(earned)} on the ledger, before the burn; the proxy {budget}"
    stage.show("Channel closed", seen, earned == budget.spent == 3 * 10**17)
