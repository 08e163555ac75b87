"""A backup is of one moment, however busy the gateway is."""

import asyncio

from tests.support.backups import restore, same_place
from tests.support.books import settled_books
from tests.support.process import run_command, toml


async def test_the_books_of_a_busy_gateways_backup_add_up(shop, store_sections, tmp_path):
    seller = await shop()
    keys = [await seller.key("10000", f"buyer {number}") for number in range(8)]
    settings = store_sections | {"data_dir": str(seller.gateway.config.core.data_dir)}
    (tmp_path / "gateway.toml").write_text(toml(settings | {"orchestrator": {}}))
    backup = asyncio.create_task(
        run_command("backup", "one.backup", "--config", "gateway.toml", cwd=tmp_path)
    )

    async def buy(key):
        for _ in range(5000):
            assert (await seller.get(key)).status == 200
            if backup.done():
                return

    await asyncio.gather(*map(buy, keys))
    assert (await backup)[0] == 0
    await restore(seller.gateway, tmp_path / "one.backup")
    balances = await settled_books(await shop(**same_place(seller.gateway)))
    assert len(balances) == 8 and all(each.charged for each in balances.values())
