"""The manual's own wallet, loaded as a plugin, pays a seller that is no gateway."""

import json
import signal
from types import SimpleNamespace

from aiohttp import web

from ce_gateway.testing import serving
from tests.support.manual import blocks


async def test_a_plugin_adds_a_wallet_with_its_own_flag_money_and_headers(
    pay, http, stack, tmp_path, monkeypatch
):
    async def foreign(request):
        if (voucher := request.headers.get("Voucher")) is None:
            return web.Response(status=402, headers={"Voucher-Price": request.query["cents"]})
        vouchers.append(voucher)
        return web.Response(status=int(request.query["is"]))

    vouchers, application = [], web.Application()
    application.router.add_get("/", foreign)
    seller = await stack.enter_async_context(serving(application))
    (plugin := tmp_path / "vouchers.py").write_text(blocks("docs/plugins/money.md", "python")[-1])
    monkeypatch.setenv("CE_GATEWAY_PLUGINS__PATHS", json.dumps([str(plugin)]))
    # A seller's shell may have such a variable, which alone would be half a section.
    monkeypatch.setenv("CE_GATEWAY_CREDITS__IDLE_TIMEOUT", "1m")
    wallet = SimpleNamespace(flags={"voucher-book": "alice"})
    process, url = await pay(wallet, "--url", seller, "--budget", "0.12")
    calls = [(5, 500), (5, 200), (6, 200), (5, 200), (5, 200)]
    statuses = [(await http.get(f"{url}?cents={c}&is={s}")).status for c, s in calls]
    assert statuses == [500, 200, 402, 200, 402]
    assert vouchers[0] == vouchers[1] != vouchers[2]
    process.send_signal(signal.SIGINT)
    assert (await process.communicate())[0] == b"In all, spent 0.1 USD of 0.12 USD\n"
