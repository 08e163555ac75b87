import asyncio
import socket
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web

from tests.support.programs import free_port
from tests.support.signer import Signer
from tests.support.valkey import valkey  # noqa: F401
from tests.x402.parties import PAY_TO, Payer, answering


class Busy:
    """One gateway with every role, and a round of the traffic that it is meant for."""

    def __init__(self, orchestrator, http):
        self.orchestrator = orchestrator
        self.urls = orchestrator.gateway.urls
        self._http = http
        self._signer = Signer(orchestrator.gateway, http)

    async def round(self):
        orchestrator, http = self.orchestrator, self._http
        await (await orchestrator.call("/events?data=1", "free")).read()
        await (await http.get(f"{self.urls['edge']}/app/x")).read()
        await orchestrator.call("/", "nobody")
        with suppress(aiohttp.ClientError):
            await (await orchestrator.call("/broken", "free")).read()
        session = await orchestrator.reserve("video")
        channel = await session.channel()
        await http.post(f"{channel}/0", data=b"frame")
        await (await http.get(f"{channel}/0")).read()
        await session.stop()
        headers = {"Livepeer-Payer-Address": await self._signer.address()}
        challenge = await (await orchestrator.call("/", "paid", headers=headers)).json()
        paid = await self._signer.pay(challenge["payment_params"])
        answer = await orchestrator.call("/", "paid", headers=headers | paid.payment_headers)
        assert answer.status == 200, await answer.text()
        answer = await orchestrator.call("/", "paid", headers=Payer().headers(value=1900))
        assert answer.status == 200, await answer.text()
        # More calls than slots, a runner that turns them all away, and one that is down.
        root = (
            http.get(self.urls["orchestrator"], headers=Payer().headers(value=1900)) for _ in "abc"
        )
        assert [each.status for each in await asyncio.gather(*root)] == [200] * 3


@pytest.fixture
async def busy(orchestrator, app, http, stack, tmp_path):
    port, node_port = free_port(), free_port()
    url = f"http://127.0.0.1:{port}"

    def answers(value):
        async def handler(request):
            return web.json_response(value)

        return handler

    async def broken(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"half")
        request.transport.close()
        return response

    app.handlers["/approve"] = answers({"status": 200})
    app.handlers["/sources"] = answers([{"address": f"{url}/discovery"}])
    app.handlers["/broken"] = broken
    app.handlers["/unwell/"] = answering(503)
    runners = tmp_path / "runners.toml"
    runners.write_text(
        f'[[runners]]\nid = "static"\napp = "echo"\nrunner_url = "{app.url}"\n'
        f'health_url = "{app.url}"\nprice_info = {{ price = 0 }}\n'
    )
    # A broker that is down, so that the outbox has a depth and an age.
    broker = stack.enter_context(socket.socket())
    broker.bind(("127.0.0.1", 0))
    listen = {"listen": "127.0.0.1:0"}
    sections = {
        "data_dir": str(tmp_path / "busy"),
        "settle_interval": "200ms",
        "apps": {
            "root": {
                "runners": [
                    {"url": url, "capacity": 1}
                    for url in (f"{app.url}/unwell", app.url, f"http://127.0.0.1:{free_port()}")
                ],
                "price": "0.0019",
                "unit": "fixed",
            }
        },
        "chain": {"network": "dev"},
        "tickets": {"face_value": 10**12, "ticket_ev": 10**12, "params_lifetime_blocks": 8},
        "x402": {"network": "dev", "pay_to": PAY_TO},
        "signer": listen
        | {
            "auth_webhook": f"{app.url}/approve",
            "orchestrator_webhook": f"{app.url}/sources",
            "discovery_grants": ["127.0.0.1"],
        },
        "kafka": {"broker": f"kafka://127.0.0.1:{broker.getsockname()[1]}", "topic": "events"},
        "discovery": listen | {"nodes": [url], "grants": ["127.0.0.1"]},
        "edge": listen | {"routes": [{"prefix": "/app", "upstream": app.url}]},
        "node": {"listen": f"127.0.0.1:{node_port}", "host_jobs": False},
        "credits": {
            "node_url": f"http://127.0.0.1:{node_port}",
            "node_token_file": str(tmp_path / "busy" / "api.token"),
            "credits_per_usd": "100",
        },
    }
    started = await orchestrator(
        sections=sections, listen=f"127.0.0.1:{port}", runners_file=runners, heartbeat_ttl="10m"
    )
    started.url += "/_ce"
    await started.register(runner_id="free", mode="single-shot")
    await started.register(runner_id="video", app="video")
    price = {"price": "0.0019", "unit": "fixed"}
    await started.register(runner_id="paid", app="paid", mode="single-shot", price_info=price)
    return Busy(started, http)
