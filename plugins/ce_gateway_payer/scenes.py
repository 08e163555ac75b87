"""What each rail's demo scene shares: a client that knows nothing of payment uses a priced app."""

from typing import Any

from ce_gateway.demo import Stage
from ce_gateway_payer.command import paying_proxy
from ce_gateway_payer.wallet import Budget, WalletKind

LOCAL = {"listen": "127.0.0.1:0"}


def priced(stage: Stage) -> dict[str, Any]:
    sidecar = {"app": stage.app_url, "price": "0.001", "unit": "fixed"}
    return {"sidecar": sidecar, "orchestrator": LOCAL, "settle_interval": "250ms"}


async def use_through_pay(stage: Stage, runner_url: str, kind: WalletKind, **flags: str) -> Budget:
    """Make a call that fails, and three that are charged."""
    http = stage.http
    async with http.get(f"{runner_url}/generate") as response:
        stage.show("Without paying", response.status, response.status == 402)
    proxy = paying_proxy({**LOCAL, "url": runner_url, **flags}, [kind])
    url = (await stage.gateway({}, [proxy])).urls["pay"]
    stage.things_to_try.append(
        f"curl {url}/hello  # paid, up to {proxy.budget.text(proxy.budget.left)}"
    )

    # The app answers 400 when its WebSocket is called as a page.
    async with http.get(f"{url}/ws") as response:
        failed, signed = response.status, proxy.budget.spent
    async with http.post(f"{url}/generate", json={"prompt": "hi"}) as response:
        answer = await response.json()
    body = answer.get("body") or answer
    stage.show("JSON call", f"{response.status}, the app got {body}", body == '{"prompt": "hi"}')
    seen = f"the app said {failed}, and that fee paid for the JSON call; the proxy {proxy.budget}"
    stage.show("A failed call costs nothing", seen, failed == 400 and proxy.budget.spent == signed)

    async with http.get(f"{url}/events?data=paid&data=tokens") as response:
        events = (await response.text()).split()[1::2]
    stage.show("SSE", events, events == ["paid", "tokens"])

    async with http.ws_connect(f"{url}/ws") as socket:
        await socket.send_str("hello")
        echoed = await socket.receive_str()
    stage.show("WebSocket", f"hello -> {echoed}", echoed == "HELLO")
    return proxy.budget
