"""`/discover-orchestrators` on the signer's own listener."""

import pytest
from aiohttp import web

from ce_gateway import ConfigError
from ce_gateway_tickets.chain.rate import Rate


async def test_it_lists_a_webhooks_orchestrators_even_without_a_rate(
    signer, orchestrator, app, http, monkeypatch
):
    orch, tokens = await orchestrator(), []
    await orch.register()

    async def sources(request):
        tokens.append(request.headers.getall("X-Token"))
        return web.json_response([{"address": f"{orch.url}/discovery"}])

    app.handlers["/sources"] = sources
    monkeypatch.setattr(Rate, "fault", "stale")
    webhook = {"orchestrator_webhook": f"{app.url}/sources", "discovery_grants": ["127.0.0.1"]}
    service = await signer(**webhook, orchestrator_webhook_headers='"X-Token: a,b",x-token: c')
    (entry,) = await (await http.get(f"{service.url}/discover-orchestrators?app=echo")).json()
    assert (entry["address"], len(entry["runners"]), tokens) == (orch.url, 1, [["a,b", "c"]])
    with pytest.raises(ConfigError, match="orchestrator_webhook_headers_file: entry 1"):
        await signer(**webhook, orchestrator_webhook_headers="no colon")
