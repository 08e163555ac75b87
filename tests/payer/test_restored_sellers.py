"""A `pay` that keeps running while its seller restores a backup."""

import pytest

from tests.support.backups import back_up, restore, same_place


@pytest.mark.parametrize("store_sections", [{}], ids=["local"])
async def test_its_next_call_is_paid_for_and_served(rail, orchestrator, http, tmp_path):
    seller = await rail.seller()
    proxy = await rail.proxy(seller.runner_url)
    assert (await http.get(proxy.url)).status == 200
    saved = await back_up(seller.gateway, tmp_path / "one.backup")
    assert (await http.get(proxy.url)).status == 200
    await restore(seller.gateway, saved)
    sections, listen = (
        rail.sections | same_place(seller.gateway),
        seller.url.removeprefix("http://"),
    )
    await orchestrator(sections=sections, listen=listen, heartbeat_ttl="1h")
    for _ in range(2):
        answer = await http.get(proxy.url)
        assert answer.status == 200, await answer.text()
