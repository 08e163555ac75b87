"""The section, and the rules for play money."""

import shutil
import subprocess
import sys

import pytest

from ce_gateway import ConfigError
from ce_gateway.gateway import Gateway, load_config
from tests.formats.saved import restored
from tests.formats.test_format_2 import SAVED
from tests.stripe.fake import LIVE_KEY

PUBLIC = {"orchestrator": {"listen": "0.0.0.0:0"}, "proxy": {"trusted_proxies": ["10.0.0.1"]}}
PLAY_X402 = {"x402": {"network": "dev"}}
PLAY_TICKETS = {"chain": {"network": "dev"}, "tickets": {}}
LOCAL = {"listen": "127.0.0.1:0"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"secret_key": None}, "give secret_key_file"),
        ({"secret_key": "pk_live_publishable"}, "must start with sk_live_"),
        ({"webhook_secret": " \n"}, "the secret is empty"),
        ({"webhook_secret": "sk_test_1"}, "signing secret"),
        ({"api_url": "http://stripe.test"}, "must be https"),
        ({"mode": "dev", "api_url": "http://127.0.0.1:9"}, "remove api_url"),
        ({"min_usd": "0.49"}, "0.50 to"),
        ({"max_usd": "10.001"}, "whole cents"),
        ({"min_usd": "200"}, "at most max_first_usd"),
    ],
)
async def test_a_wrong_setting_says_what_to_change(sections, settings, words):
    with pytest.raises(ConfigError, match=words) as error:
        load_config(None, sections(**settings))
    assert "publishable" not in str(error.value)


async def test_cards_need_customers(sections):
    settings = sections(mode="dev")
    del settings["customers"], settings["sidecar"]["price"], settings["sidecar"]["unit"]
    with pytest.raises(ConfigError, match=r"add \[customers\]"):
        load_config(None, settings)


@pytest.mark.parametrize("play", [{"mode": "dev"}, {}, {"secret_key": "rk_test_1"}], ids=str)
async def test_play_money_serves_other_machines_only_on_request(sections, play):
    with pytest.raises(ConfigError, match="play money, and other machines"):
        load_config(None, sections(**play) | PUBLIC)
    assert load_config(None, sections(**play, allow_public_dev=True) | PUBLIC).core.stripe.is_play
    assert not load_config(None, sections(secret_key=LIVE_KEY) | PUBLIC).core.stripe.is_play


@pytest.mark.parametrize("play", [PLAY_X402, PLAY_TICKETS], ids=["x402", "tickets"])
async def test_real_cards_and_play_top_ups_do_not_share_a_gateway(sections, play):
    with pytest.raises(ConfigError, match="make both real, or both play"):
        load_config(None, sections(secret_key=LIVE_KEY) | play)


async def test_a_store_keeps_to_one_kind_of_money(sections, tmp_path, caplog):
    async def run(folder, settings):
        async with Gateway(load_config(None, settings | {"data_dir": str(tmp_path / folder)})):
            pass

    await run("real", sections(secret_key=LIVE_KEY))
    assert "play money" not in caplog.text
    with pytest.raises(ConfigError, match="balances are in real money"):
        await run("real", sections(mode="dev"))

    await run("play", sections(mode="dev") | PLAY_X402)
    assert "card payments are play money" in caplog.text
    await run("play", sections())
    await run("usdc", {"sidecar": sections()["sidecar"], **PLAY_X402, "orchestrator": LOCAL})
    await run("tickets", {k: v for k, v in sections().items() if k != "stripe"} | PLAY_TICKETS)
    for folder in ("play", "usdc", "tickets"):
        with pytest.raises(ConfigError, match="balances are in play money"):
            await run(folder, sections(secret_key=LIVE_KEY))


@pytest.mark.parametrize("kind", ["sqlite", "valkey"])
async def test_play_usdc_in_a_store_of_format_2_keeps_real_cards_out(
    sections, stack, tmp_path, kind
):
    store = await restored(kind, shutil.copytree(SAVED, tmp_path / "saved"), stack)
    with pytest.raises(ConfigError, match="balances are in play money"):
        async with Gateway(load_config(None, sections(secret_key=LIVE_KEY) | store)):
            pass


@pytest.mark.parametrize("section", [{}, {"stripe": {"mode": "dev"}}], ids=["absent", "dev"])
def test_the_package_is_imported_only_for_stripe_itself(section, tmp_path):
    sidecar = {"app": "http://127.0.0.1:9", "price": "1", "unit": "fixed"}
    settings = {"data_dir": str(tmp_path), "sidecar": sidecar, "orchestrator": LOCAL}
    script = f"""
import asyncio, sys
from ce_gateway.gateway import Gateway, load_config
async def main():
    async with Gateway(load_config(None, {settings | {"customers": {}} | section})):
        print(*sys.modules)
asyncio.run(main())
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"stripe", "requests"}.isdisjoint(loaded)
    assert ("ce_gateway_stripe.service" in loaded) == bool(section)
