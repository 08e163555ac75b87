import asyncio
import sqlite3

import pytest

from ce_gateway import ConfigError
from ce_gateway.database import Database, group_commit

MIGRATIONS = [["CREATE TABLE numbers (n INT UNIQUE)"]]


@pytest.fixture
async def database(tmp_path):
    database = await Database.open(tmp_path / "a.sqlite", MIGRATIONS)
    yield database
    await database.close()


def insert(database, *numbers):
    rows = [(number,) for number in numbers]
    return database.run(lambda db: db.executemany("INSERT INTO numbers VALUES (?)", rows).rowcount)


async def stored(database):
    query = "SELECT n FROM numbers ORDER BY rowid"
    return [n for (n,) in await database.run(lambda db: db.execute(query).fetchall())]


async def test_two_processes_can_make_the_same_file_at_once(tmp_path):
    for number in range(40):
        path = tmp_path / f"{number}.sqlite"
        first, second = await asyncio.gather(*(Database.open(path, MIGRATIONS) for _ in "ab"))
        await insert(first, number)
        assert await stored(second) == [number]
        await first.close()
        await second.close()


async def test_a_job_that_fails_is_undone_and_spares_its_group(database):
    jobs = insert(database, 1), insert(database, 2, 1), insert(database, 3)
    first, failure, last = await asyncio.gather(*jobs, return_exceptions=True)
    assert (first, type(failure), last) == (1, sqlite3.IntegrityError, 1)
    assert await stored(database) == [1, 3]


async def test_jobs_keep_their_order_across_groups_and_a_full_queue_refuses(database, monkeypatch):
    limit = 2 * group_commit.MAX_GROUP + 1
    monkeypatch.setattr(group_commit, "MAX_WAITING", limit)
    jobs = (insert(database, number) for number in range(limit + 1))
    *taken, refused = await asyncio.gather(*jobs, return_exceptions=True)
    assert (taken, type(refused)) == ([1] * limit, sqlite3.OperationalError)
    assert await stored(database) == list(range(limit))


async def test_a_file_cut_to_nothing_does_not_pass_for_a_new_one(tmp_path):
    await (await Database.open(path := tmp_path / "state.sqlite", [["CREATE TABLE t (a)"]])).close()
    path.write_bytes(b"")
    with pytest.raises(ConfigError, match="restore it from a backup, or delete it to begin afresh"):
        await Database.open(path, [["CREATE TABLE t (a)"]])
