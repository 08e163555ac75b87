"""The demo's scene for tickets."""

import asyncio

from ce_gateway.demo import Stage
from ce_gateway_payer.scenes import LOCAL, priced, use_through_pay
from ce_gateway_tickets.chain.network import network_of
from ce_gateway_tickets.wallet.kind import TICKETS


async def paid_in_tickets(stage: Stage) -> None:
    """A plain client pays in Livepeer tickets, through `ce-gateway pay` (dev chain)"""
    chain = {"chain": {"network": "dev"}}
    # Nearly every ticket wins, and can be redeemed within seconds.
    fee = 5 * 10**11
    recipient = bytes(range(1, 21))
    tickets = {
        "face_value": str(fee + 1),
        "ticket_ev": str(fee + 1),
        "params_lifetime_blocks": 8,
        "recipient": f"0x{recipient.hex()}",
    }
    signer = await stage.gateway({**chain, "signer": LOCAL})
    seller = await stage.gateway({**chain, **priced(stage), "tickets": tickets})
    url = seller.urls["orchestrator"]
    budget = await use_through_pay(
        stage, url, TICKETS, signer=signer.urls["signer"], budget="0.0001"
    )

    dev_chain = (await network_of(seller)).chain
    while (earned := await dev_chain.earned_fees(recipient)) < 3 * fee:
        await asyncio.sleep(0.1)
    seen = f"{budget.text(earned)} on the chain; the proxy {budget}"
    stage.show("Winning tickets redeemed", seen, earned == 3 * (fee + 1))
