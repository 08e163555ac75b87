"""What the release at 0748b7a stored, and the copies that its manual had sellers make."""

import shutil

from ce_gateway import migrations
from ce_gateway.backup.restore import restoration
from ce_gateway.gateway import load_config
from ce_gateway.store.local import LocalStore
from tests.formats.saved import restored
from tests.formats.test_format_2 import SAVED, rebuilt_balances
from tests.support.books import Rail, all_balances
from tests.support.process import run_command
from tests.support.waiting import eventually


async def test_a_copy_of_its_file_is_restored_into_either_store(
    orchestrator, store_sections, tmp_path
):
    old = shutil.copytree(SAVED / "data_dir", tmp_path / "old")
    sections = store_sections | {"customers": {}, "data_dir": tmp_path / "new"}
    async with restoration(load_config(None, sections | {"orchestrator": {}}), print) as work:
        await work.prepare(old / "state.sqlite")
        await work.carry_out()
    store = (await orchestrator(Rail(), sections=sections)).gateway.store

    async def nothing_is_held():
        return not any(each.holds for each in (await all_balances(store)).values())

    await eventually(nothing_is_held)
    await (in_place := LocalStore(lambda: old)).open()
    await migrations.run(in_place)
    expected = {who: each.paid_in for who, each in (await all_balances(in_place)).items()}
    await in_place.close()
    assert {who: each.paid_in for who, each in (await rebuilt_balances(store)).items()} == expected
    assert len(expected) > 3


async def test_a_command_does_not_migrate_a_valkey_that_old_replicas_may_use(stack, tmp_path):
    saved = shutil.copytree(SAVED, tmp_path / "saved")
    url = (await restored("valkey", saved, stack))["cluster"]["url"]
    for _ in range(2):
        status, _, err = await run_command(
            "backup", "one", "--set", f"cluster.url={url}", cwd=saved
        )
        assert status == 2 and "from an older release" in err
