"""Going back in time lets nobody in who has been shut out."""

import pytest

from tests.customers.shop import on_sqlite
from tests.support.backups import back_up, restore, same_place


async def rekey(seller):
    return (await seller.admin("POST", "/ada/rekey"))[1]["key"]


async def revoke(seller):
    assert (await seller.admin("DELETE", "/ada"))[1]["revoked"]


async def further_key(seller, key, name):
    return (await seller.json(key, "/keys", "POST", {"name": name}))["key"]


async def restored(shop, seller, saved):
    said = await restore(seller.gateway, saved)
    return await shop(**same_place(seller.gateway)), said


async def statuses(seller, *keys):
    return [(await seller.get(key)).status for key in keys]


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "one.backup"


async def test_later_revocations_and_blocks_are_kept(shop, saved):
    seller = await shop()
    leaked, revoked, blocked = [await seller.key("5", name) for name in ("ada", "bob", "cy")]
    names = "deleted", "rotated", "untouched"
    deleted, rotated, untouched = [await further_key(seller, leaked, name) for name in names]
    await back_up(seller.gateway, saved)
    await seller.json(leaked, "/keys/deleted", "DELETE")
    successor = (await seller.json(leaked, "/keys/rotated/rotate", "POST"))["key"]
    newer = await further_key(seller, leaked, "newer")
    first = await rekey(seller)
    await seller.admin("DELETE", "/bob")
    await seller.gateway.proxy.blocks.change(
        "payer", (await seller.admin("GET", "/cy"))[1]["id"], 1
    )

    seller, said = await restored(shop, seller, saved)
    assert "keys of 2 customers" in said and "1 block" in said and "Lost: 1 further key" in said
    assert await statuses(seller, leaked, revoked, deleted, rotated, newer) == [401] * 5
    assert await statuses(seller, blocked, first, successor, untouched) == [403, 200, 200, 200]
    assert len(await seller.charges()) == 3


@on_sqlite
@pytest.mark.parametrize("steps", ["rekey", "revoke", "revoke rekey", "rekey revoke"])
@pytest.mark.parametrize("before", ["", "revoke"])
async def test_the_newer_state_of_a_key_wins_whichever_store_has_it(shop, tmp_path, before, steps):
    seller = await shop()
    keys = [await seller.key("5")]
    if before:
        await revoke(seller)
    older = await back_up(seller.gateway, tmp_path / "older.backup")
    for step in steps.split():
        keys += filter(None, [await {"rekey": rekey, "revoke": revoke}[step](seller)])
    newer = await back_up(seller.gateway, tmp_path / "newer.backup")
    expected = await statuses(seller, *keys)

    seller, _ = await restored(shop, seller, older)
    assert await statuses(seller, *keys) == expected
    await restore(seller.gateway, older, after_losing_the_store=True)
    seller, _ = await restored(shop, await shop(**same_place(seller.gateway)), newer)
    assert await statuses(seller, *keys) == expected


@on_sqlite
async def test_of_two_stores_that_have_parted_neither_brings_a_dead_key_back(shop, tmp_path):
    seller = await shop()
    original = await seller.key("5")
    common = await back_up(seller.gateway, tmp_path / "common.backup")
    here = await rekey(seller)
    one = await back_up(seller.gateway, tmp_path / "one.backup")
    await restore(seller.gateway, common, after_losing_the_store=True)
    seller = await shop(**same_place(seller.gateway))
    there = await rekey(seller)
    await revoke(seller)
    seller, _ = await restored(shop, seller, one)
    assert await statuses(seller, original, here, there) == [401] * 3


@on_sqlite
async def test_restoring_too_old_a_backup_first_forgets_no_revocation(shop, tmp_path):
    seller = await shop()
    await seller.key("5")
    too_old = await back_up(seller.gateway, tmp_path / "too old.backup")
    leaked = await rekey(seller)
    deleted = await further_key(seller, leaked, "deleted")
    revoked, rekeyed, kept = [await seller.key("5", name) for name in ("bob", "cy", "di")]
    also_deleted = await further_key(seller, kept, "deleted")
    right = await back_up(seller.gateway, tmp_path / "right.backup")
    for key in (leaked, kept):
        await seller.json(key, "/keys/deleted", "DELETE")
    newest = await rekey(seller)
    await seller.admin("DELETE", "/bob")
    await seller.admin("POST", "/cy/rekey")

    for backup in (too_old, too_old, right):
        seller, _ = await restored(shop, seller, backup)
    assert await statuses(seller, leaked, deleted, revoked, rekeyed, also_deleted) == [401] * 5
    assert await statuses(seller, newest, kept) == [200] * 2


@on_sqlite
async def test_a_store_that_was_begun_afresh_is_not_taken_to_know_them(shop, saved):
    seller = await shop()
    await seller.key("5")
    await back_up(seller.gateway, saved)
    await seller.gateway.__aexit__()
    for each in seller.gateway.config.core.data_dir.glob("state.sqlite*"):
        each.unlink()
    seller = await shop(**same_place(seller.gateway))
    await seller.key("1", "bob")
    assert "will work again" in await restore(seller.gateway, saved)
