"""The console in Chromium, on one gateway and on two replicas. truths.py has the cases."""

import json
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from ce_gateway.gateway import Gateway, load_config
from ce_gateway_console.command import link
from tests.support.admin import Operator
from tests.support.browser import in_browser
from tests.support.programs import free_port
from tests.support.signer import SIGNER, Signer
from tests.support.valkey import store_sections  # noqa: F401
from tests.x402.parties import PAY_TO, Payer, answering

FREE = {"listen": "127.0.0.1:0"}
PLUGIN = "from ce_gateway import hookimpl\n\n\n@hookimpl\ndef requestheaders():\n    pass\n"


def settings(folder, app, flaky_port):
    price = {"price": "0.01", "unit": "fixed"}
    runner = {"runner_url": app.url, "app": "lab", "price_info": price, "capacity": 200}
    pooled = [
        runner | {"id": each, "mode": "single-shot", "pool": "gpu"} for each in ("left", "right")
    ]
    runners = [*pooled, runner | {"id": "hall", "app": "hall"}]
    (folder / "runners.json").write_text(json.dumps({"runners": runners}))
    (folder / "mine.py").write_text(PLUGIN)
    flaky = {"id": "flaky-1", "url": f"http://127.0.0.1:{flaky_port}"}
    rules = {"/dear": "0.3", "/run/predict": "0.0002"}
    return {
        "admin": FREE,
        "orchestrator": FREE
        | {
            "runners_file": str(folder / "runners.json"),
            "runner_grants": ["127.0.0.1"],
            "pools": {"gpu": {"capacity": 1}},
        },
        "apps": {
            "chat": {"runners": [{"id": "chat-1", "url": app.url}], **price, "price": "0.125"},
            "flaky": {"runners": [flaky], "paths": ["/flaky"], **price},
        },
        "pricing": {
            "rules": [price | {"paths": [path], "price": usd} for path, usd in rules.items()]
        },
        "customers": {},
        "x402": {"network": "dev", "pay_to": PAY_TO},
        "plugins": {"paths": [str(folder / "mine.py")]},
    }


async def reserve_with_tickets(gateway, http):
    signer, url = Signer(gateway, http), f"{gateway.urls['orchestrator']}/_ce/apps/hall/session"
    payer = {"Livepeer-Payer-Address": await signer.address()}
    paid = await signer.pay((await (await http.post(url, headers=payer)).json())["payment_params"])
    assert (await http.post(url, headers=payer | paid.payment_headers)).status == 200
    return "tickets", payer["Livepeer-Payer-Address"].lower()


async def reserve_with_key(gateway, http):
    _, key = await Operator.of(gateway, http).customer("Tenant")
    await http.post(f"{gateway.urls['orchestrator']}/_ce/apps/hall/session", headers=key)
    return "customers", "Tenant"


@pytest.mark.timeout(600)
@pytest.mark.xdist_group("browser")
async def test_the_console_tells_the_truth(store_sections, app, http, stack, tmp_path):  # noqa: F811
    app.handlers["/boom"] = answering(500)
    # The built-in chain is for one process, so replicas sell their session to a key.
    shared = settings(tmp_path, app, flaky_port := free_port())
    shared |= store_sections or SIGNER | {"tickets": {}}

    def started(stack, data):
        config = load_config(None, shared | {"data_dir": str(tmp_path / data)})
        return stack.enter_async_context(Gateway(config))

    def admin(gateway):
        return gateway.urls["admin"], Operator.of(gateway, http).headers["Authorization"][7:]

    async with AsyncExitStack() as earlier:
        gateway = await started(earlier, "one")
        _, key = await Operator.of(gateway, http).customer("Earlier")
        await (old := await http.get(gateway.urls["orchestrator"], headers=key)).read()
    gateway = await started(stack, "one")
    other = await started(stack, "two") if store_sections else gateway
    url = gateway.urls["orchestrator"]
    assert (await http.get(url, headers=Payer().headers(value=125_000))).status == 200
    topped = await http.post(f"{url}/_ce/top-up?usd=1", headers=Payer().headers(value=10**6))
    world = {
        "url": url,
        "link": link(gateway.config, gateway.urls["admin"]),
        "here": admin(gateway),
        "elsewhere": admin(other),
        "folder": str(tmp_path),
        "flaky_port": flaky_port,
        "old_request_id": old.headers["X-Request-Id"],
        "hall": await (reserve_with_key if store_sections else reserve_with_tickets)(other, http),
        "nameless": (await topped.json())["id"],
    }
    faults = await in_browser(Path(__file__).with_name("truths.py"), json.dumps(world))
    assert not faults, "\n".join(f"{name}: {text}" for name, text in faults.items())
