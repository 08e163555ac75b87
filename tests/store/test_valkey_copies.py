"""Snapshots of a Valkey that is being written to, and replacing all that it holds."""

import random

import pytest

from ce_gateway import ConfigError
from ce_gateway.store import StoreUnavailable

FAR = 2**33


async def whole(store):
    return {row async for rows in store.snapshot() for row in rows}


async def test_a_snapshot_is_of_one_moment_whatever_is_written_meanwhile(valkey, connect):
    reader, writer = await connect(url=valkey.url), await connect(url=valkey.url)
    chance, spaces = random.Random(1), ("a", "sorted_b", "c", "new")
    rows = {
        (f"{space}/{number} \udc80", chance.randbytes(number % 3), FAR if number % 2 else None)
        for space, count in zip(spaces, (2500, 2500, 2), strict=False)
        for number in range(count)
    }
    await writer.transact(lambda tx: [tx.put(*row) for row in rows])

    def churn(tx):
        tx.delete("c/0 \udc80"), tx.delete("c/1 \udc80")
        for _ in range(500):
            key = f"{chance.choice(spaces[:2] + spaces[3:])}/{chance.randrange(4000)} \udc80"
            tx.delete(key) if chance.random() < 0.4 else tx.put(key, b"later", FAR + 1)

    seen = set()
    async for page in reader.snapshot():
        seen.update(page)
        await writer.transact(churn)
    assert seen == {(key.encode(errors="surrogatepass"), *rest) for key, *rest in rows}
    assert not await valkey.command("EXISTS", "ce-gateway:before")


async def test_a_snapshot_that_valkey_dropped_fails_and_two_do_not_mix(valkey, connect):
    store = await connect(url=valkey.url)
    await store.transact(lambda tx: tx.put("a/1", b"1"))
    await anext(pages := store.snapshot())
    with pytest.raises(ConfigError, match="another backup"):
        await whole(store)
    await valkey.command("DEL", "ce-gateway:before")
    with pytest.raises(ConfigError, match="dropped the snapshot"):
        await anext(pages)


async def test_a_replacement_is_whole_stops_old_replicas_and_spares_neighbours(valkey, connect):
    store, neighbour = await connect(url=valkey.url), await connect(url=valkey.url, key_prefix="x")
    for each in (store, neighbour):
        await each.transact(lambda tx: (tx.put("gone/1", b"1", FAR), tx.put("sorted_a/z", b"1")))
    rows = [(b"sorted_a/2", b"", None), (b"sorted_a/1", b"\0\xff", FAR)]
    await store.replace([rows], await store.revision())
    with pytest.raises(StoreUnavailable):
        await store.transact(lambda tx: tx.put("late/1", b"1"))
    fresh = await connect(url=valkey.url)
    assert await whole(fresh) == set(rows)
    assert await fresh.page("sorted_a", "", "~", 9) == [("1", b"\0\xff"), ("2", b"")]
    assert await valkey.command("ZRANGE", "ce-gateway:due", 0, -1) == [b"sorted_a/1"]
    assert len(await whole(neighbour)) == 2


async def test_a_replacement_that_breaks_or_is_overtaken_changes_nothing(valkey, connect):
    def breaking():
        yield [(b"a/1", b"new", None)]
        raise ConfigError("the disk went away")

    store = await connect(url=valkey.url)
    stale = await store.revision()
    await store.transact(lambda tx: tx.put("a/1", b"old"))
    with pytest.raises(ConfigError, match="written to meanwhile"):
        await store.replace([[(b"a/1", b"new", None)]], stale)
    with pytest.raises(ConfigError, match="went away"):
        await store.replace(breaking(), await store.revision())
    assert await whole(store) == {(b"a/1", b"old", None)}
    assert not await valkey.command("KEYS", "*incoming*")
