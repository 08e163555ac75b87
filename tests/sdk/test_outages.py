"""The official SDK's paid session outlives a gateway that is down."""

import pytest

from ce_gateway import hookimpl
from tests.support.orchestrator import BOOTSTRAP, Orchestrator
from tests.support.programs import free_port
from tests.support.sdk import sdk_script
from tests.support.signer import SIGNER
from tests.support.waiting import eventually


@pytest.mark.parametrize("outage", [60, 900])
async def test_a_session_outlives_an_outage_across_a_refresh(
    spawn,
    signer,
    signer_clock,
    http,
    app,
    outage,
):
    class Ticks:
        """The SDK is hurried, and the signer's clock moves as if it were not."""

        @hookimpl
        def record_payment(self, event):
            billed.append(event["data"]["billable_secs"])
            signer_clock(3)

    async def accepted_more(than):
        return await orch.metric("tickets_accepted_total") > than

    async def is_stuck_at_its_refresh():
        return await service.metric("signer_payments_total", outcome="refresh") > refreshes + 2

    listener = {"listen": f"127.0.0.1:{free_port()}", "runner_grants": ["127.0.0.1"]}
    # Parameters this short are refreshed for every payment.
    sections = {"chain": SIGNER["chain"], "tickets": {"params_lifetime_blocks": 10}}
    process = await spawn(
        sections | {"orchestrator": listener | {"heartbeat_ttl": "10m"}},
        env={"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": BOOTSTRAP},
    )
    orch, service, billed = Orchestrator(process.urls, http, app), await signer(Ticks()), []
    await orch.register(app="live", price_info={"price": "3.6"})

    where = {"signer": service.url, "orchestrator": orch.url}
    async with sdk_script("payer", scene="hurried", **where) as script:
        await eventually(lambda: len(billed) > 2, within=60)
        await process.kill()
        refreshes = await service.metric("signer_payments_total", outcome="refresh")
        await eventually(is_stuck_at_its_refresh)
        signer_clock(outage)
        await process.start()
        orch = Orchestrator(process.urls, http, app)
        # One batch is 39 tickets of a second each, so the SDK has gone on paying after it.
        await eventually(lambda: accepted_more(39))
        script.proceed()
        assert (await script.next())["path"] == "/late"
    assert [seconds for seconds in billed[1:] if seconds != 3] == [39]
    assert await service.metric("signer_payments_total", outcome="rejected") is None
