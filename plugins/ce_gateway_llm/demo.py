"""A demo scene: an LLM, a price and a key."""

from fractions import Fraction
from typing import Any

from aiohttp import web

from ce_gateway.demo import Stage
from ce_gateway.routing import encode_json

LOCAL = {"listen": "127.0.0.1:0"}
PRICES = {"usd_per_million_input": "100", "usd_per_million_output": "400", "max_output_tokens": 64}


async def _parrot(request: web.Request) -> web.StreamResponse:
    """Speaks OpenAI's chat API. Its tokens are words, and it says the last message back."""
    asked = await request.json()
    words = asked["messages"][-1]["content"].split()
    said = words[: asked["max_tokens"]]
    usage = {"prompt_tokens": len(words), "completion_tokens": len(said)}
    if not asked.get("stream"):
        message = {"role": "assistant", "content": " ".join(said)}
        return web.json_response({"choices": [{"index": 0, "message": message}], "usage": usage})
    events: list[Any] = [{"choices": [{"index": 0, "delta": {"content": each}}]} for each in said]
    if asked.get("stream_options", {}).get("include_usage"):
        events.append({"choices": [], "usage": usage})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for data in (*map(encode_json, events), b"[DONE]"):
        await response.write(b"data: %s\n\n" % data)
    return response


async def sold_by_the_token(stage: Stage) -> None:
    """An LLM is sold by the token, to a customer with an API key (a stand-in model, no chain)"""
    app = web.Application()
    app.router.add_post("/v1/chat/completions", _parrot)
    await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    gateway = await stage.gateway(
        {
            "sidecar": {"app": f"http://127.0.0.1:{runner.addresses[0][1]}"},
            "orchestrator": LOCAL,
            "admin": LOCAL,
            "customers": {},
            "llm": {"models": {"parrot": PRICES}},
        }
    )
    gateway.on_close(runner.cleanup)
    http = stage.http
    url = gateway.urls["orchestrator"]
    token = (gateway.data_dir / "admin.token").read_text().strip()
    async with http.post(
        f"{gateway.urls['admin']}/api/customers",
        json={"name": "Ada", "credit_usd": "1"},
        headers={"Authorization": f"Bearer {token}"},
    ) as response:
        key = (await response.json())["key"]
    keyed = {"Authorization": f"Bearer {key}"}
    chat = f"{url}/v1/chat/completions"
    ask = {"model": "parrot", "messages": [{"role": "user", "content": "pay for five words only"}]}
    stage.things_to_try.append(
        f"curl {chat} -H 'Authorization: Bearer {key}' -d '{encode_json(ask).decode()}'"
    )

    async with http.post(chat, json=ask) as response:
        stage.show("Without a key", response.status, response.status == 402)
    async with http.post(chat, json=ask | {"max_tokens": 2}, headers=keyed) as response:
        usage = (await response.json())["usage"]
    stage.show("Chat", usage, usage == {"prompt_tokens": 5, "completion_tokens": 2})
    async with http.post(chat, json=ask | {"stream": True}, headers=keyed) as response:
        count = (await response.text()).count("data: {")
    stage.show("Streamed", f"{count} events, and none that it did not ask for", count == 5)
    async with http.post(f"{url}/api/pull", json={}, headers=keyed) as response:
        stage.show("A route that is not for sale", response.status, response.status == 403)
    async with http.get(f"{url}/_ce/balance", headers=keyed) as response:
        left = (await response.json())["balance_usd"]
    spent = Fraction(10 * 100 + 7 * 400, 10**6)
    stage.show("Left of 1 USD, after 10 tokens in and 7 out", left, Fraction(left) == 1 - spent)
