"""The customers that the release at 0748b7a stored in `2/`, each with its one key."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import pytest

from ce_gateway.store.local import LocalStore
from ce_gateway_customers import migration, records
from tests.customers.shop import Shop
from tests.formats.saved import restored
from tests.support.process import run_command

SAVED = Path(__file__).with_name("2")
FACTS = json.loads((SAVED / "facts.json").read_text())


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "saved")


@pytest.mark.parametrize("kind", ["sqlite", "valkey"])
async def test_a_released_key_becomes_its_customers_first_key(kind, saved, stack, start, http, app):
    sections, key = await restored(kind, saved, stack), FACTS[kind]["key"]
    sidecar = {"price": "0.25", "unit": "fixed"}
    seller = await Shop.open(start, http, app.url, sidecar=sidecar, **sections)
    account = await seller.json(key, "/account")
    assert account["key"]["first"]
    assert (await seller.admin("GET", f"/{account['name'].upper()}"))[1]["id"] == account["id"]
    assert (await seller.admin("POST", "", {"name": account["name"]}))[0] == 409
    further = await seller.json(key, "/keys", "POST", {"name": "ci"})
    keys = key, further["key"], FACTS[kind]["revoked_key"]
    assert [(await seller.get(each)).status for each in keys] == [200, 200, 401]
    closing = (await (await seller.get(key, "/_ce/statement.csv")).text()).split(",")[-1]
    account = await seller.json(key, "/account")
    assert Fraction(closing) == Fraction(account["balance_usd"]) + Fraction(account["held_usd"])
    assert await seller.gateway.store.scan("customer_name") == {}


async def test_commands_know_the_names_in_a_store_that_is_not_migrated_yet(saved):
    (saved / "gateway.toml").write_text('data_dir = "data_dir"\n[orchestrator]\n[customers]')
    flags = "--json", "--config", saved / "gateway.toml"
    _, out, _ = await run_command("customer", "list", *flags)
    (buyer,) = (each for each in json.loads(out)["customers"] if each["spent_usd"] != "0")
    _, out, _ = await run_command("earnings", "--by", "payer", "--payer", buyer["name"], *flags)
    (row,) = json.loads(out)["rows"]
    assert (row["payer_name"], row["usd"]) == (buyer["name"], buyer["spent_usd"])


async def test_it_goes_on_where_it_stopped_and_keeps_names_that_differ_only_in_case(tmp_path):
    def write(tx):
        for number, name in enumerate(("Ada", "ada", "")):
            old = {"id": f"cus_{number}", "name": name, "digest": str(number) * 64, "created": "x"}
            tx.put(f"{records.SPACE}/cus_{number}", json.dumps(old | {"format": 1}).encode())

    await (store := LocalStore(lambda: tmp_path)).open()
    await store.transact(write)
    await store.transact(lambda tx: migration._convert(["cus_0"], tx))
    await migration.run(store)
    found = await store.transact(lambda tx: [records.find(tx, w) for w in ("Ada", "ada", "cus_2")])
    assert [each.keys[0].digest[0] for each in found] == ["0", "1", "2"]
    assert await store.scan(records.NAMES) == {"ada": b"cus_0 cus_1"}
    await store.close()
