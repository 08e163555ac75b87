"""What every store promises."""

import asyncio
import random
import time

import pytest

from ce_gateway.store.local import LocalStore
from tests.support.valkey import DURABLE, ValkeyServer


@pytest.fixture(params=["local", "valkey"])
async def reopen(request, stack, tmp_path, connect):
    """Each call closes the last store and opens another on the same data."""
    opened = []
    if request.param == "valkey":
        server = ValkeyServer(tmp_path / "valkey", *DURABLE)
        stack.push_async_callback(server.kill)

    async def reopen():
        if opened:
            await opened.pop().close()
        if request.param == "valkey":
            await server.kill()
            await server.start()
            opened.append(await connect(url=server.url))
        else:
            opened.append(LocalStore(lambda: tmp_path))
            await opened[0].open()
        return opened[0]

    yield reopen
    for store in opened:
        await store.close()


@pytest.fixture
async def store(reopen):
    return await reopen()


def put(store, key, value, keep_until=None):
    return store.transact(lambda tx: tx.put(key, value, keep_until))


def increment(tx):
    count = int(tx.get("count/n") or 0) + 1
    tx.put("count/n", b"%d" % count)
    return count


@pytest.mark.parametrize("name", ["a", "", "a/b", "é *[?", "\udcff", "a\0b"])
async def test_any_name_and_any_bytes_come_back_after_a_restart(reopen, name):
    store = await reopen()
    await put(store, f"full/{name}", bytes(range(256)))
    await put(store, f"empty/{name}", b"")
    store = await reopen()
    assert await store.get(f"full/{name}") == bytes(range(256))
    assert await store.get(f"empty/{name}") == b""
    assert await store.get(f"absent/{name}") is None
    assert await store.scan("full") == {name: bytes(range(256))}


async def test_a_secret_is_made_once(reopen):
    store = await reopen()
    first, second, other = await asyncio.gather(*map(store.secret, "aab"))
    assert first == second != other and len(first) == 32
    assert await (await reopen()).secret("a") == first


async def test_a_transaction_that_raises_writes_nothing_and_spares_its_neighbours(store):
    def fail(tx):
        tx.put("other/x", b"1")
        raise LookupError(increment(tx))

    changes = map(store.transact, (increment, fail, increment))
    first, failure, second = await asyncio.gather(*changes, return_exceptions=True)
    assert (first, failure.args, second) == (1, (2,), 2)
    assert await store.get("other/x") is None


async def test_a_change_that_raises_stop_iteration_strands_nobody(store):
    changes = map(store.transact, (lambda tx: next(iter(())), increment))
    outcomes = asyncio.gather(*changes, return_exceptions=True)
    failure, count = await asyncio.wait_for(outcomes, 30)
    assert (type(failure), count) == (RuntimeError, 1)
    assert await store.transact(increment) == 2


async def test_concurrent_transactions_run_in_order_and_watchers_see_each(store):
    seen = []
    await store.watch("count", lambda name, value: seen.append(int(value)))
    counts = await asyncio.gather(*(store.transact(increment) for _ in range(1000)))
    assert counts == seen == list(range(1, 1001))


async def test_cancelling_the_caller_does_not_undo_its_transaction(store):
    caller = asyncio.ensure_future(store.transact(increment))
    await asyncio.sleep(0)
    caller.cancel()
    assert await store.get("count/n") == b"1"


async def test_a_watcher_gets_what_is_there_and_then_only_real_changes_of_its_space(store):
    await put(store, "s/old", b"1")
    await store.watch("s", lambda name, value: 1 / 0 if name == "new" else None)
    seen = []
    await store.watch("s", lambda *change: seen.append(change))
    await put(store, "s0/x", b"2")
    await put(store, "s/new", b"3", int(time.time()) + 60)
    await store.transact(lambda tx: (tx.delete("s/old"), tx.delete("s/never")))
    assert seen == [("old", b"1"), ("new", b"3"), ("old", None)]


async def test_only_entries_past_their_time_are_forgotten_and_silently(store):
    seen, now = [], int(time.time())

    def write(tx):
        for name, keep_until in ("past", now - 5), ("renewed", now - 5), ("later", now + 600):
            tx.put(f"guard/{name}", b"", keep_until)

    await asyncio.gather(store.transact(write), put(store, "guard/renewed", b""))
    await store.watch("guard", lambda name, value: seen.append(value))
    await store.transact(increment)
    if not store.shared:
        await store.forget()
    assert (await store.scan("guard")).keys() == {"renewed", "later"}
    assert await store.get("guard/past") is None
    assert None not in seen


async def test_random_transactions_match_a_dictionary(reopen):
    store, chance, model, watched = await reopen(), random.Random(7), {}, {}
    await store.watch("k", watched.__setitem__)

    def move(source, target, value):
        def change(tx):
            found = tx.get(f"k/{source}")
            tx.delete(f"k/{source}")
            tx.put(f"k/{target}", value)
            return found

        expected = model.pop(source, None)
        model[target] = value
        return store.transact(change), expected

    for _ in range(20):
        names = [str(chance.randrange(3000)) for _ in range(2 * chance.randrange(1, 300))]
        pairs = zip(names[::2], names[1::2], strict=True)
        moves, expected = zip(*(move(*pair, chance.randbytes(4)) for pair in pairs), strict=True)
        assert tuple(await asyncio.gather(*moves)) == expected
    assert {name: value for name, value in watched.items() if value} == model
    assert await (await reopen()).scan("k") == model
