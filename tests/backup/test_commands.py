"""`backup` and `restore` as an operator runs them, and moving between stores."""

import asyncio
import json
import shutil
import signal
import stat

import pytest

from tests.customers.shop import Shop
from tests.support.process import run_command, toml


class Seller:
    def __init__(self, process, http, settings):
        self.process, self._http, self._settings = process, http, settings
        self.data = process.folder / "data"

    @property
    def shop(self):
        return Shop(self._http, self.process.urls, self.data)

    def run(self, *words):
        return run_command(*words, "--config", self.process.file, cwd=self.process.folder)

    async def ok(self, *words):
        status, out, err = await self.run(*words)
        assert status == 0, out + err
        return out

    def configure(self, sections):
        settings = {"admin": {"listen": "127.0.0.1:0"}, **self._settings, **sections}
        self.process.file.write_text(toml(settings))

    async def stop(self):
        assert await self.process.kill(signal.SIGTERM) == 0


@pytest.fixture
def seller(spawn, http, app):
    async def seller(sections=()):
        settings = {
            "sidecar": {"app": app.url, "price": "0.25", "unit": "fixed"},
            "orchestrator": {"listen": "127.0.0.1:0"},
            "customers": {},
        }
        return Seller(await spawn(settings | dict(sections)), http, settings)

    return seller


async def test_a_restore_says_what_it_loses_asks_first_and_can_be_undone(seller, store_sections):
    it = await seller(store_sections)
    key = await it.shop.key("5")
    await it.shop.get(key)
    while json.loads(await it.ok("earnings", "--json"))["charges"] == []:
        await asyncio.sleep(0.1)
    await it.ok("backup", "one.backup")
    assert stat.S_IMODE((it.process.folder / "one.backup").stat().st_mode) == 0o600
    assert "one.backup exists" in (await it.run("backup", "one.backup"))[2]
    await it.shop.get(key)
    await it.shop.admin("POST", "/ada/credit", {"usd": "2", "reference": "invoice 7"})
    await it.shop.key("0", "bob")

    status, _, err = await it.run("restore", "one.backup", "--yes")
    assert status == 2 and "stop" in err
    await it.stop()
    status, said, err = await it.run("restore", "one.backup")
    assert (status, err) == (1, "Nothing has changed. To restore it, add --yes.\n")
    for loss in ("1 charge, of 0.25 USD", "1 credit, of 2 USD", '"invoice 7"', "1 customer"):
        assert loss in said
    assert not list(it.data.glob("re*"))

    kept = (await it.ok("restore", "one.backup", "--yes")).rpartition(" restore ")[2].strip("\n.")
    await it.process.start()
    assert await it.shop.balance(key) == 4.75
    await it.stop()
    assert "Lost" not in await it.ok("restore", kept, "--yes")
    await it.process.start()
    assert await it.shop.balance(key) == 6.5


async def test_state_moves_to_valkey_and_back_and_is_never_left_behind(seller, valkey):
    it = await seller()
    key = await it.shop.key("5")
    await it.shop.get(key)
    await it.stop()

    it.configure(valkey.sections())
    status, _, err = await it.run("run")
    assert status == 2 and f"`ce-gateway restore {it.data / 'state.sqlite'}`" in err
    said = await it.ok("restore", it.data / "state.sqlite", "--yes")
    assert "Lost" not in said and "work again" not in said
    await it.process.start()
    other = await seller(valkey.sections())
    assert (await other.shop.get(key)).status == 200
    await other.stop()
    assert await it.shop.balance(key) == 4.5
    await it.ok("backup", "shared.backup")
    await it.stop()

    it.configure({})
    status, _, err = await it.run("run")
    assert status == 2 and "are in Valkey" in err
    await it.ok("restore", "shared.backup", "--yes")
    await it.process.start()
    assert await it.shop.balance(key) == 4.5
    assert len(json.loads(await it.ok("earnings", "--json"))["charges"]) == 2


async def test_a_file_that_was_moved_from_elsewhere_is_named_and_stops_nothing(seller, valkey):
    it = await seller()
    key = await it.shop.key("5")
    await it.ok("backup", "one.backup")
    await it.stop()
    it.configure(valkey.sections())
    await it.ok("restore", "one.backup", "--yes", "--set", "data_dir=another")
    await it.process.start()
    assert "state.sqlite is not used" in it.process.log
    assert await it.shop.balance(key) == 5


@pytest.mark.parametrize("damage", [b"", b"not a database" * 999, None])
async def test_a_ruined_store_is_replaced_and_the_operator_is_warned(seller, damage):
    it = await seller()
    key = await it.shop.key("5")
    await it.ok("backup", "one.backup")
    await it.process.kill()
    if damage is None:
        shutil.rmtree(it.data)
    else:
        (it.data / "state.sqlite-wal").unlink()
        (it.data / "state.sqlite").write_bytes(damage)
    assert "revoked or replaced since then will work again" in await it.ok(
        "restore", "one.backup", "--yes"
    )
    await it.process.start()
    assert await it.shop.balance(key) == 5


async def test_with_no_store_there_is_no_backup(tmp_path):
    status, _, err = await run_command("backup", "one.backup", cwd=tmp_path)
    assert status == 2 and "has no store" in err and not list(tmp_path.iterdir())


async def test_no_command_takes_the_wrong_store_for_the_gateways(seller, valkey):
    it = await seller()
    await it.shop.key("5")
    await it.stop()
    it.configure(valkey.sections())
    for command in (("backup", "one.backup"), ("earnings",)):
        assert "has customers or balances" in (await it.run(*command))[2]
    await it.ok("restore", it.data / "state.sqlite", "--yes")
    it.configure({})
    for command in (("customer", "add", "bob"), ("run",)):
        assert "are in Valkey" in (await it.run(*command))[2]


async def test_a_file_is_restored_whatever_its_name_and_its_folder_is_left_alone(seller):
    it = await seller()
    key = await it.shop.key("5")
    (folder := it.data / "restoring").mkdir()
    await it.ok("backup", backup := folder / "caf\udce9 ?#%41.backup")
    await it.stop()
    copy = shutil.copy(it.data / "state.sqlite", folder / "caf\udce9 ?#%41.sqlite")
    for file in (backup, copy):
        await it.ok("restore", file, "--yes")
    # SQLite's own files beside it would show that a read-only folder cannot be restored from.
    assert {*folder.iterdir()} == {backup, copy}
    await it.process.start()
    assert await it.shop.balance(key) == 5


async def test_the_manuals_valkey_user_can_back_up_and_restore(seller, valkey, tmp_path):
    rights = "~ce-gateway:*", "+@all", "-@dangerous", "+info", "+config|get"
    await valkey.command("ACL", "SETUSER", "gw", "on", ">sesame", *rights)
    (password := tmp_path / "password").write_text("sesame")
    it = await seller(valkey.sections(username="gw", password_file=str(password)))
    key = await it.shop.key("5")
    await it.ok("backup", "one.backup")
    await it.stop()
    await it.ok("restore", "one.backup", "--yes")
    await it.process.start()
    assert await it.shop.balance(key) == 5
