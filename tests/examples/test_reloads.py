"""A reload keeps an unchanged plugin's module, so an example's keys must not pile up in it."""

import pytest

from ce_gateway.gateway import Gateway, load_config
from tests.support.process import toml
from tests.support.programs import EXAMPLES


@pytest.fixture
def keys(tmp_path):
    return tmp_path / "keys"


@pytest.fixture
def edge_with(tmp_path, keys, app, stack):
    async def edge_with(example):
        sections = {
            "edge": {"listen": "127.0.0.1:0", "routes": [{"upstream": app.url}]},
            "plugins": {"paths": [str(EXAMPLES / f"{example}.py")]},
            example: {"keys_file": str(keys)},
        }
        file = tmp_path / "gateway.toml"
        file.write_text("".join(f"[{name}]\n{toml(each)}" for name, each in sections.items()))
        return await stack.enter_async_context(Gateway(load_config(file)))

    return edge_with


async def status_for(key, gateway, http):
    async with http.get(gateway.urls["edge"], headers={"X-Api-Key": key}) as response:
        return response.status


async def test_a_removed_key_stops_working_at_a_reload(edge_with, keys, http):
    keys.write_text("kept\nremoved\n")
    gateway = await edge_with("api_keys")
    keys.write_text("kept\nadded\n")
    assert not (await gateway.reload()).error
    statuses = [await status_for(key, gateway, http) for key in ("kept", "added", "removed")]
    assert statuses == [200, 200, 401]


async def test_a_refused_reload_lets_no_new_key_in(edge_with, keys, http):
    keys.write_text("kept\n")
    gateway = await edge_with("api_keys")
    keys.write_text("added\ntwo words\n")
    assert "line 2" in (await gateway.reload()).error
    assert [await status_for(key, gateway, http) for key in ("kept", "added")] == [200, 401]


async def test_a_removed_key_loses_its_auth_id_at_a_reload(edge_with, keys, app, http):
    keys.write_text("ann kept\nbob removed\n")
    gateway = await edge_with("signer_auth")
    keys.write_text("ann kept\n")
    assert not (await gateway.reload()).error
    for key in ("kept", "removed"):
        await status_for(key, gateway, http)
    assert [request.headers.get("Signer-Auth-Id") for request in app.requests] == ["ann", None]
