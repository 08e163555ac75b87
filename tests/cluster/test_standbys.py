"""What a failover must not lose is acknowledged only once one of Valkey's replicas has it."""

import asyncio
import itertools
import signal

import pytest

from ce_gateway import ConfigError
from tests.customers.shop import Shop
from tests.support.backups import back_up, restore
from tests.support.valkey import DURABLE, ValkeyServer
from tests.support.waiting import eventually


@pytest.fixture
async def standby(valkey, stack, tmp_path):
    standby = ValkeyServer(tmp_path / "standby", *DURABLE, "--replicaof", "127.0.0.1", valkey.port)
    stack.push_async_callback(standby.kill)
    await valkey.command("CONFIG", "SET", "repl-diskless-sync-delay", 0)
    await standby.start()
    await eventually(lambda: valkey.command("WAIT", 1, 50), within=30)
    return standby


@pytest.fixture
def shop(start, http, app, valkey):
    sidecar = {"price": "0.25", "unit": "fixed"}
    return lambda **own: Shop.open(start, http, app.url, sidecar=sidecar, **valkey.sections(**own))


async def test_credits_and_revocations_wait_for_it_and_calls_do_not(shop, standby):
    seller = await shop(timeout="60s")
    key, _ = await seller.key("5"), await seller.key("0", "bob")
    standby.process.send_signal(signal.SIGSTOP)
    credit = "POST", "/bob/credit", {"usd": "1", "reference": "once"}
    changes = [seller.admin(*credit), seller.admin(*credit), seller.admin("DELETE", "/bob")]
    waiting = [asyncio.create_task(each) for each in changes]

    async def is_stored():
        shown = (await seller.admin("GET", "/bob"))[1]
        return shown["revoked"] and shown["balance_usd"] == "1"

    await eventually(is_stored)
    assert (await seller.get(key)).status == 200
    assert not any(each.done() for each in waiting)
    standby.process.send_signal(signal.SIGCONT)
    assert [status for status, _ in await asyncio.gather(*waiting)] == [200] * 3


async def test_one_that_lags_is_an_outage_until_it_is_gone(shop, standby):
    seller = await shop(timeout="2s")
    await seller.key("0")
    standby.process.send_signal(signal.SIGSTOP)
    credit = "POST", "/ada/credit", {"usd": "1", "reference": "once"}
    assert (await seller.admin(*credit))[0] == 503
    assert "cluster.min_standbys" in seller.gateway.store.fault
    await standby.kill()
    await eventually(lambda: seller.gateway.store.fault is None, within=30)
    status, shown = await seller.admin(*credit)
    assert (status, shown["balance_usd"]) == (200, "1")


async def test_a_seller_can_insist_on_one(shop):
    seller = await shop(timeout="1s", min_standbys=1)
    assert (await seller.admin("POST", "", {"name": "ada", "credit_usd": "1"}))[0] == 503


async def test_a_valkey_that_skips_syncs_while_it_rewrites_its_log_is_refused(shop, valkey):
    await valkey.command("CONFIG", "SET", "no-appendfsync-on-rewrite", "yes")
    with pytest.raises(ConfigError, match="no-appendfsync-on-rewrite no"):
        await shop()


async def test_a_restore_that_it_lags_behind_is_not_called_a_failure(
    shop, standby, tmp_path, caplog
):
    seller = await shop(timeout="2s")
    await seller.key("5")
    saved = await back_up(seller.gateway, tmp_path / "one.backup")
    await seller.gateway.__aexit__()
    standby.process.send_signal(signal.SIGSTOP)
    await restore(seller.gateway, saved)
    assert "a failover now could undo it" in caplog.text


async def test_a_failover_in_mid_stream_loses_nothing_that_was_acknowledged(shop, valkey, standby):
    seller = await shop(timeout="2s")
    await seller.key("0")
    credited = []

    async def credit_until_refused():
        for number in itertools.count():
            body = {"usd": "1", "reference": str(number)}
            if (await seller.admin("POST", "/ada/credit", body))[0] != 200:
                return
            credited.append(number)

    crediting = asyncio.create_task(credit_until_refused())
    await eventually(lambda: len(credited) > 5)
    await standby.command("REPLICAOF", "NO", "ONE")
    await crediting
    await valkey.kill()
    await seller.gateway.__aexit__()
    promoted = await shop(url=standby.url)
    assert int((await promoted.admin("GET", "/ada"))[1]["balance_usd"]) >= len(credited)
