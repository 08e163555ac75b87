import json
from fractions import Fraction

import pytest
from rich.cells import cell_len

from ce_gateway.commands import looking_on
from ce_gateway.gateway import load_config
from ce_gateway_customers import records
from ce_gateway_customers.operating.management import READ_AT_ONCE
from tests.customers.shop import bearer
from tests.support.process import GatewayProcess, run_command
from tests.support.programs import free_port


async def test_the_commands_work_with_or_without_a_gateway_and_survive_a_kill(
    stack, tmp_path, app, http, store_sections
):
    settings = {
        "sidecar": {"app": app.url, "price": "0.25", "unit": "fixed"},
        "orchestrator": {"listen": "127.0.0.1:0"},
        "admin": {"listen": f"127.0.0.1:{free_port()}"},
        "customers": {},
    }
    env = {
        f"CE_GATEWAY_CLUSTER__{k.upper()}": str(v)
        for k, v in store_sections.get("cluster", {}).items()
    }
    process = GatewayProcess(tmp_path / "seller", settings, env=env)
    stack.push_async_callback(process.kill)

    async def customer(*arguments, status=0):
        code, out, err = await run_command(
            "customer", *arguments, "--config", process.file, env=env
        )
        assert code == status, err
        return err if status else out.strip()

    async def call():
        return (await http.get(f"{process.urls['orchestrator']}/a", headers=bearer(key))).status

    name = "Ada [b]/é?"
    key = await customer("add", name, "--credit", "0.1")
    await process.start()
    assert await call() == 402
    assert "1.1" in await customer("credit", name, "1", "--reference", "7")
    await process.kill()
    await process.start()
    assert "no change" in await customer("credit", name, "1", "--reference", "7")
    assert await call() == 200
    assert "0.35" in await customer("debit", name, "0.5", "--reference", "7")
    assert "12.5" in await customer("set", name, "--discount", "12.5", "--credit-limit", "3")
    first, key = key, await customer("key", "add", name, "--name", "c/i", "--budget", "0.3")
    assert [await call(), await call()] == [200, 402]
    assert "0.08125" in await customer("key", "list", name)
    old, key = key, await customer("key", "rotate", name, "c/i")
    assert (await call(), key != old) == (402, True)
    await customer("key", "delete", name, "c/i")
    assert await call() == 401
    key = first
    assert not json.loads(await customer("resume", name, "--json"))["stopped"]
    for command in ("earnings", "block"):
        flags = command, "--config", process.file, "--payer"
        assert name in (await run_command(*flags, name.upper(), env=env))[1]
        assert "no customer" in (await run_command(*flags, "bob", env=env))[2]
    assert json.loads(await customer("list", "--json"))["customers"][0]["blocked"]
    await run_command(*flags, name, "--lift", env=env)
    assert name in await customer("limit", name, "--models", "x, y")
    assert await call() == 403
    await customer("revoke", name)
    assert await call() == 401
    assert "no customer" in await customer("revoke", "bob", status=2)
    (listed,) = json.loads(await customer("list", "ADA", "--json"))["customers"]
    assert (listed["balance_usd"], listed["limits"]["models"]) == ("0.13125", ["x", "y"])
    assert key not in process.log


@pytest.mark.parametrize(
    "command",
    [
        "customer add Ada --credit",
        "customer credit Ada",
        "customer debit Ada",
        "customer set Ada --credit-limit",
        "customer key add Ada --budget",
        "card refund pi_1",
    ],
)
async def test_an_amount_that_may_be_in_thousands_is_refused(command):
    code, _, err = await run_command(*command.split(), "1.500")
    assert code == 2
    assert "may mean 1500 or 1.5" in err


async def test_three_decimals_are_taken_with_a_fourth(tmp_path):
    settings = {"sidecar": {"app": "http://127.0.0.1:9", "price": "1", "unit": "fixed"}}
    config = GatewayProcess(tmp_path, settings | {"customers": {}}).file
    await run_command("customer", "add", "Ada", "--credit", "1.2340", "--config", config)
    _, out, _ = await run_command("customer", "list", "--json", "--config", config)
    assert [each["balance_usd"] for each in json.loads(out)["customers"]] == ["1.234"]


async def test_a_long_list_has_each_customers_own_balance_in_columns_that_line_up(
    tmp_path, store_sections
):
    settings = {"sidecar": {"app": "http://127.0.0.1:9", "price": "1", "unit": "fixed"}}
    file = GatewayProcess(tmp_path, settings | {"customers": {}} | store_sections).file
    # Every seventh has never had any money, and so has no balance in the store.
    balances = {f"Buyer {n}": n % 7 and n for n in range(READ_AT_ONCE + 50)} | {"山田" * 9: 5}

    def fill(tx):
        for name, usd in balances.items():
            records.insert(tx, customer := records.new_customer(records.digest(name), name))
            if usd:
                records.credit(tx, customer.id, Fraction(usd), "opening")

    async with looking_on(load_config(file), to_write=True) as gateway:
        await gateway.store.transact(fill)

    async def listed(*arguments):
        return (await run_command("customer", "list", *arguments, "--config", file))[1]

    everyone = json.loads(await listed("--json"))["customers"]
    assert len(everyone) == len(balances)
    assert {each["name"]: int(each["balance_usd"]) for each in everyone} == balances
    lines = (await listed()).splitlines()[3:]
    assert len(lines) == len(balances)
    assert len({cell_len(line) for line in lines}) == 1
    assert json.loads(await listed("nobody", "--json")) == {"customers": []}
    assert (await listed("nobody")).strip() == "Customers: none"
