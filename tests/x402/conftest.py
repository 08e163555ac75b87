from types import SimpleNamespace

import pytest
from aiohttp import web

from ce_gateway.testing import serving
from ce_gateway_payer.command import paying_proxy
from ce_gateway_tickets.keystore import write_keystore
from ce_gateway_tickets.protocol.keys import Key
from ce_gateway_x402.selling import pause
from ce_gateway_x402.wallet.kind import X402
from tests.x402.parties import Facilitator, Payer, answering


@pytest.fixture
def payer():
    return Payer()


@pytest.fixture
async def facilitator(stack):
    facilitator = Facilitator()
    facilitator.url = await stack.enter_async_context(serving(facilitator.application))
    return facilitator


@pytest.fixture
def no_pause(monkeypatch):
    """Each pause in sales is over at once."""
    monkeypatch.setattr(pause, "FIRST_SECONDS", 0)
    monkeypatch.setattr(pause, "TRIAL_SECONDS", 0)


@pytest.fixture
def selling(app, facilitator):
    """The settings of a sidecar that asks a cent a call. Keywords go into [x402]."""
    app.handlers["/fail"] = answering(500)

    def selling(price="0.01", unit="fixed", sections=None, **settings):
        return {
            "sidecar": {"app": app.url, "price": price, "unit": unit},
            "orchestrator": {"listen": "127.0.0.1:0"},
            "settle_interval": "50ms",
            "x402": facilitator.section(**settings),
            **(sections or {}),
        }

    return selling


@pytest.fixture
def seller(start, selling):
    async def seller(*arguments, **settings):
        gateway = await start(selling(*arguments, **settings))
        gateway.url = gateway.urls["orchestrator"]
        return gateway

    return seller


@pytest.fixture
def keystore(tmp_path, payer):
    write_keystore(path := tmp_path / "wallet.json", Key(payer.account.key), "", light=True)
    return path


@pytest.fixture
def buyer(start, keystore):
    """`ce-gateway pay --wallet`, in this process."""

    async def buyer(url, settings=None, **flags):
        given = {"listen": "127.0.0.1:0", "wallet": str(keystore), "network": "base-sepolia"}
        proxy = paying_proxy({**given, "budget": "1", "url": url, **flags}, [X402])
        gateway = await start(settings or {}, [proxy])
        return SimpleNamespace(url=gateway.urls["pay"], budget=proxy.budget, gateway=gateway)

    return buyer


@pytest.fixture
def llm(app):
    """The sections of an LLM whose every answer costs 0.003 USD, of a hold of over 0.01."""

    async def chat(request):
        message = {"role": "assistant", "content": "hello"}
        usage = {"prompt_tokens": 10, "completion_tokens": 2}
        return web.json_response({"choices": [{"index": 0, "message": message}], "usage": usage})

    app.handlers["/v1/chat/completions"] = chat
    prices = {"usd_per_million_input": "100", "usd_per_million_output": "1000"}
    model = prices | {"max_output_tokens": 10, "max_input_tokens": 1000}
    return {"sidecar": {"app": app.url}, "customers": {}, "llm": {"models": {"parrot": model}}}
