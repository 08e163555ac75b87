"""A disk that is full or damaged lets no revoked key in unannounced."""

import resource
import shutil
import sqlite3
from contextlib import closing, contextmanager

from ce_gateway import ConfigError
from ce_gateway.store.files import FILE, pages_of
from ce_gateway_customers import records
from tests.customers.shop import on_sqlite
from tests.support.backups import back_up, restore

pytestmark = on_sqlite
PAGE = 4096


async def revoked_since_backup(shop, saved, padding="sorted_pad"):
    """A stopped gateway, whose store has many pages in that space."""
    seller = await shop()
    await seller.key("5")
    store = seller.gateway.store
    await store.transact(lambda tx: [tx.put(f"{padding}/{n}", bytes(500)) for n in range(400)])
    await back_up(seller.gateway, saved)
    await seller.admin("DELETE", "/ada")
    await store.transact(lambda tx: [tx.put(f"guard/{n:0200}", b"spent") for n in range(100)])
    await seller.gateway.__aexit__()
    return seller.gateway


def is_revoked(path):
    prefix = f"{records.SPACE}/".encode()
    (stored,) = (row[1] for rows in pages_of(path) for row in rows if row[0].startswith(prefix))
    return records.decode(stored).revoked


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


async def test_a_restore_that_runs_out_of_room_at_any_step_is_whole_or_absent(shop, tmp_path):
    gateway = await revoked_since_backup(shop, saved := tmp_path / "one.backup")
    path = gateway.config.core.data_dir / FILE
    with closing(sqlite3.connect(path)) as db, db:
        # So the backup is the larger, and the last file to grow.
        db.execute("DELETE FROM entries WHERE key GLOB 'sorted_pad/*'")
    for size in range(40 * PAGE, 400 * PAGE, 3 * PAGE):
        try:
            with files_of_at_most(size):
                await restore(gateway, saved)
            break
        except ConfigError as error:
            assert "move it away" not in str(error)
            assert is_revoked(path)
    assert 40 * PAGE < size < 390 * PAGE
    assert is_revoked(path)


async def test_one_ruined_page_costs_only_what_was_on_it(shop, tmp_path):
    gateway = await revoked_since_backup(shop, saved := tmp_path / "one.backup", "pad")
    path = gateway.config.core.data_dir / FILE
    whole, kept = path.read_bytes(), []
    for start in range(2 * PAGE, len(whole), PAGE):
        path.write_bytes(whole[:start] + b"\xff" * PAGE + whole[start + PAGE :])
        said = await restore(gateway, saved)
        kept.append(is_revoked(path))
        assert kept[-1] or "will work again" in said
        for each in path.parent.glob("replaced-*"):
            shutil.rmtree(each)
    assert kept.count(False) <= 3 < 50 < len(kept)
