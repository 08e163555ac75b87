import pytest

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import load_config
from ce_gateway.store.local import LocalStore
from ce_gateway_tickets.protocol.keys import checksummed
from ce_gateway_tickets.settings import ChainSettings

DEV = {"network": "dev"}
ARBITRUM = {"network": "arbitrum", "rpc_url": "http://127.0.0.1:1/key"}
CONTROLLER = "0xD8E8328501E9645d16Cf49539efC04f734606ee4"
PUBLIC_EDGE = {"listen": "0.0.0.0:80", "routes": [{"upstream": "http://127.0.0.1:8935"}]}


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"tickets": {}}, r"add a \[chain\]"),
        ({"chain": {}}, "chain.network: is required"),
        ({"chain": {"network": "arbitrum"}}, "needs rpc_url_file"),
        ({"chain": ARBITRUM | {"rpc_url": "wss://node"}}, "http"),
        ({"chain": ARBITRUM | {"network": "custom"}}, "needs chain_id and controller"),
        ({"chain": ARBITRUM | {"controller": CONTROLLER[:-1] + "5"}}, "checksum"),
        ({"chain": ARBITRUM | {"controller": 0x12}}, "in quotes"),
        ({"chain": ARBITRUM | DEV}, "remove rpc_url"),
        ({"chain": ARBITRUM, "tickets": {}}, "tickets.keystore_file: is required"),
        ({"chain": ARBITRUM, "tickets": {"keystore_file": "absent"}}, "is not a file"),
        ({"chain": DEV | {"wei_per_usd": 0}}, "more than zero"),
        ({"chain": DEV | {"wei_per_usd": "1e999999"}}, "finite"),
        ({"chain": DEV, "tickets": {"face_value": "NaN"}}, "finite"),
        ({"chain": DEV, "tickets": {"face_value": -1}}, "negative"),
        ({"chain": DEV, "tickets": {"ticket_ev": "0.5"}}, "whole number of wei"),
        ({"chain": DEV, "tickets": {"face_value": 1}}, "not be more than face_value"),
        ({"chain": DEV, "tickets": {}, "orchestrator": {"listen": ":1"}}, "allow_public_dev"),
        ({"chain": DEV, "tickets": {}, "orchestrator": {}, "edge": PUBLIC_EDGE}, "play money"),
    ],
)
def test_a_bad_setting_says_what_to_change(settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load_config(None, settings)


def test_play_money_in_public_takes_a_setting(tmp_path):
    settings = {"data_dir": str(tmp_path / "data"), "tickets": {}, "orchestrator": {"listen": ":1"}}
    config = load_config(None, settings | {"chain": DEV | {"allow_public_dev": True}})
    assert config.section(ChainSettings).is_dev
    assert not (tmp_path / "data").exists()


async def test_dev_refuses_any_shared_store(orchestrator):
    class Shared:
        @hookimpl
        def open_store(self, gateway):
            store = LocalStore(lambda: gateway.data_dir)
            store.shared = True
            return store

    with pytest.raises(ConfigError, match="is for one process"):
        await orchestrator(Shared(), sections={"chain": DEV})


def test_arbitrum_needs_only_a_node(tmp_path):
    (tmp_path / "rpc.url").write_bytes(b"\xef\xbb\xbfhttp://127.0.0.1:1/key\r\n")
    (tmp_path / "gateway.toml").write_text('[chain]\nnetwork="Arbitrum"\nrpc_url_file="rpc.url"')
    chain = load_config(tmp_path / "gateway.toml").section(ChainSettings)
    assert (chain.chain_id, checksummed(chain.controller)) == (42161, CONTROLLER)
    assert checksummed(chain.eth_usd_feed) == "0x639Fe6ab55C921f74e7fac1ee960C0B6293ba612"
    assert chain.rpc_url.get_secret_value() == "http://127.0.0.1:1/key"
    assert "/key" not in chain.model_dump_json()
