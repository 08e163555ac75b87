"""What a seller with `[notify]` is told of x402."""

from ce_gateway_x402.selling.outage import FAILURES_TO_TELL
from tests.support.admin import Operator
from tests.x402.parties import Payer, answering

KEY = "key-of-the-facilitator"


async def test_a_payment_whose_outcome_is_unknown_is_told_until_it_is_resolved(
    seller, facilitator, payer, http, inbox
):
    facilitator.settle = answering(success=True)
    gateway = await seller(sections=inbox.sections)
    assert (await http.get(gateway.url, headers=payer.headers())).status == 503
    operator = Operator.of(gateway, http)
    (unknown,) = (await operator.get("x402/unknown"))["unknown"]
    told = await inbox.gets(1)
    assert told.startswith(f"Broken: x402 {unknown['id']}: It is unknown whether a payment of 0.01")
    paid = {"transaction": "0x" + "ab" * 32}
    await operator.ask("POST", f"x402/unknown/{unknown['id']}", 200, json=paid)
    assert await inbox.gets(2) == f"Mended: x402 {unknown['id']}"


async def test_a_facilitator_that_does_not_settle_is_told(
    seller, facilitator, http, inbox, no_pause
):
    facilitator.settle = answering(401)
    gateway = await seller(sections=inbox.sections)
    assert (await http.get(gateway.url, headers=Payer().headers())).status == 503
    assert (await inbox.gets(1)).startswith("Broken: rail x402: Sales are paused")
    facilitator.settle = facilitator.settled
    assert (await http.get(gateway.url, headers=Payer().headers())).status == 200
    assert await inbox.gets(2) == "Mended: rail x402"


async def test_a_facilitator_that_does_not_verify_is_told_without_the_key_that_it_quotes(
    seller, facilitator, payer, http, inbox
):
    working, facilitator.verify = facilitator.verify, answering(401, errorType=f"bad {KEY}")
    gateway = await seller(sections=inbox.sections, facilitator_headers=f"X-Api-Key: {KEY}")
    for _ in range(FAILURES_TO_TELL):
        await inbox.gets(0)
        assert (await http.get(gateway.url, headers=payer.headers())).status == 503
    told = await inbox.gets(1)
    assert told.startswith("Broken: rail x402: Nothing is sold") and "401, bad ..." in told
    facilitator.verify = working
    assert (await http.get(gateway.url, headers=payer.headers())).status == 200
    assert await inbox.gets(2) == "Mended: rail x402"
