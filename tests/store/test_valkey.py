"""What a shared store must get right besides: rivals, lost replies and lost data."""

import asyncio
import shutil
import signal

import pytest
import trustme

from ce_gateway import ConfigError
from ce_gateway.gateway import load_config
from ce_gateway.store import StoreUnavailable
from tests.support.apps import raw_app
from tests.support.programs import free_port
from tests.support.valkey import ValkeyServer
from tests.support.waiting import eventually


def increment(tx):
    count = int(tx.get("count/n") or 0) + 1
    tx.put("count/n", b"%d" % count)
    return count


async def test_three_busy_stores_lose_no_update_and_see_one_order(valkey, connect):
    stores, seen = [await connect(url=valkey.url) for _ in range(3)], [[], [], []]
    for store, counts in zip(stores, seen, strict=True):
        await store.watch("count", lambda name, value, counts=counts: counts.append(int(value)))

    async def work(store):
        return [await store.transact(increment) for _ in range(30)]

    results = await asyncio.gather(*map(work, stores * 10))
    assert sorted(count for counts in results for count in counts) == list(range(1, 901))
    await eventually(lambda: all(counts == list(range(1, 901)) for counts in seen))
    assert sum(store.conflicts for store in stores) > 0


async def test_a_refusal_on_a_stale_value_is_not_final(valkey, connect):
    one, other = await connect(url=valkey.url), await connect(url=valkey.url)
    await one.transact(lambda tx: tx.put("slots/r", b"full"))
    await other.transact(lambda tx: tx.delete("slots/r"))

    def take(tx):
        assert tx.get("slots/r") is None
        return "taken"

    assert await one.transact(take) == "taken"


async def test_a_space_that_changes_while_it_is_loaded_never_goes_back(valkey, connect):
    writer, reader = await connect(url=valkey.url), await connect(url=valkey.url)
    await writer.transact(lambda tx: [tx.put(f"count/{n}", b"0") for n in range(5000)])
    seen = []

    async def write():
        for _ in range(200):
            await writer.transact(increment)

    await asyncio.gather(
        write(), reader.watch("count", lambda name, value: name == "n" and seen.append(int(value)))
    )
    await reader.sync()
    assert seen == list(range(seen[0], 201))


@pytest.mark.parametrize("lost", ["request", "reply"])
async def test_a_batch_whose_connection_breaks_is_applied_once(valkey, connect, stack, lost):
    armed, delayed = [], []

    async def relay(client, to_client):
        server, to_server = await asyncio.open_connection("127.0.0.1", valkey.port)
        try:
            while request := await client.read(1 << 16):
                if breaks := armed and b"count/n" in request and armed.pop():
                    delayed.append(request)
                    if lost == "request":
                        return
                to_server.write(request)
                reply = await server.read(1 << 16)
                if breaks:
                    return
                to_client.write(reply)
        finally:
            to_server.close()

    url = await stack.enter_async_context(raw_app(relay))
    store = await connect(url=url.replace("http", "valkey"))
    armed.append(True)
    assert await store.transact(increment) == 1

    # The same bytes arrive late, when what they read holds again.
    await store.transact(lambda tx: tx.delete("count/n"))
    server, to_server = await asyncio.open_connection("127.0.0.1", valkey.port)
    to_server.write(*delayed)
    assert b"stale" in await server.read(1 << 16)
    to_server.close()
    assert await store.get("count/n") is None


async def test_a_store_that_missed_part_of_the_log_reloads(valkey, connect):
    writer, reader, seen = await connect(url=valkey.url), await connect(url=valkey.url), {}
    await writer.transact(lambda tx: [tx.put(f"s/{name}", b"1") for name in "abc"])
    await reader.watch("s", seen.__setitem__)
    await valkey.command(
        "EVAL",
        "redis.call('HDEL', KEYS[1], 'a') redis.call('HSET', KEYS[1], 'b', '=2')"
        "redis.call('HSET', KEYS[2], 'head', redis.call('XADD', KEYS[3], '*', 'x', 'y'))"
        "redis.call('XTRIM', KEYS[3], 'MAXLEN', 0)",
        *(3, "ce-gateway:space:s", "ce-gateway:meta", "ce-gateway:log"),
    )
    await writer.transact(lambda tx: tx.put("s/d", b"4"))
    await eventually(lambda: seen == {"a": None, "b": b"2", "c": b"1", "d": b"4"})
    assert reader.reloads == 1


async def test_a_store_follows_valkey_back_to_a_backup(valkey, connect, tmp_path):
    store, seen = await connect(url=valkey.url), {}
    await store.watch("s", seen.__setitem__)
    await store.transact(lambda tx: tx.put("s/a", b"1"))
    shutil.copytree(valkey.folder, tmp_path / "backup")
    await store.transact(lambda tx: (tx.put("s/a", b"2"), tx.put("s/b", b"2")))
    await valkey.kill()
    await eventually(lambda: store.fault)
    valkey.folder = tmp_path / "backup"
    await valkey.start()
    await eventually(lambda: store.fault is None)
    assert seen == {"a": b"1", "b": None}
    assert await store.get("s/a") == b"1"


async def test_a_store_whose_data_has_gone_refuses_rather_than_forget(valkey, connect):
    store = await connect(url=valkey.url)
    await store.transact(lambda tx: tx.put("spent/ticket", b""))
    await valkey.command("FLUSHALL")
    assert await (await connect(url=valkey.url)).transact(increment) == 1
    with pytest.raises(StoreUnavailable):
        await store.get("spent/ticket")
    assert "restart every replica" in store.fault


async def test_a_frozen_valkey_is_a_fault_until_it_thaws(valkey, connect):
    store = await connect(url=valkey.url, timeout="1s")
    valkey.process.send_signal(signal.SIGSTOP)
    with pytest.raises(StoreUnavailable):
        await store.transact(increment)
    assert "no answer in 1s" in store.fault
    valkey.process.send_signal(signal.SIGCONT)
    await eventually(lambda: store.fault is None)
    assert await store.transact(increment) in (1, 2)


async def test_a_full_valkey_applies_no_part_of_a_batch(valkey, connect):
    store = await connect(url=valkey.url)
    await store.transact(increment)
    await valkey.command("CONFIG", "SET", "maxmemory", "1")
    with pytest.raises(StoreUnavailable):
        await store.transact(lambda tx: (tx.delete("count/n"), tx.put("other/x", b"1")))
    assert "maxmemory" in store.fault
    await valkey.command("CONFIG", "SET", "maxmemory", "0")
    await eventually(lambda: store.fault is None)
    assert (await store.get("count/n"), await store.get("other/x")) == (b"1", None)


async def test_prefixes_and_databases_keep_clusters_apart(valkey, connect):
    for settings in {}, {"key_prefix": "other"}, {"url": f"{valkey.url}/3"}:
        assert await (await connect(**{"url": valkey.url} | settings)).transact(increment) == 1


async def test_tls_with_a_client_certificate_and_a_password(stack, tmp_path, connect):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    server = ValkeyServer(
        tmp_path / "valkey",
        *("--requirepass", "sesame", "--tls-port", port, "--tls-ca-cert-file", ca),
        *("--tls-cert-file", pem, "--tls-key-file", pem),
    )
    stack.push_async_callback(server.kill)
    await server.start()
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    good = {"url": f"valkeys://127.0.0.1:{port}", "password_file": tmp_path / "password"}
    with pytest.raises(ConfigError, match=r"set cluster\.cert_file"):
        await connect(**good, ca_file=ca)
    client = authority.issue_cert("gateway.test")
    client.cert_chain_pems[0].write_to_path(cert := tmp_path / "client.pem")
    client.private_key_pem.write_to_path(key := tmp_path / "client.key")
    with pytest.raises(ValueError, match="its unencrypted key"):
        await connect(**good, ca_file=ca, cert_file=cert)
    good |= {"cert_file": cert, "key_file": key}
    assert await (await connect(**good, ca_file=ca)).transact(increment) == 1
    with pytest.raises(ConfigError, match="certificate"):
        await connect(**good)
    with pytest.raises(ConfigError, match="password_file"):
        await connect(url=good["url"], ca_file=ca, cert_file=pem, password="wrong")


async def test_start_up_checks_the_server(valkey, connect, caplog):
    await connect(url=valkey.url)
    assert "appendfsync" not in caplog.text
    await valkey.command("HSET", "ce-gateway:meta", "format", 4)
    with pytest.raises(ConfigError, match="format 4"):
        await connect(url=valkey.url)
    await valkey.command("CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    with pytest.raises(ConfigError, match="noeviction"):
        await connect(url=valkey.url)
    await valkey.kill()
    with pytest.raises(ConfigError, match=f"cannot use Valkey at 127.0.0.1:{valkey.port}"):
        await connect(url=valkey.url)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"url": "127.0.0.1:6379"}, "valkey://HOST"),
        ({"url": "valkey://127.0.0.1:99999"}, "valkey://HOST"),
        ({"url": "valkey://127.0.0.1/main"}, "valkey://HOST"),
        ({"url": "valkey://:sesame@127.0.0.1"}, "password_file"),
        ({"username": "me"}, "needs password_file"),
        ({"ca_file": "ca.pem"}, "valkeys://"),
        ({"url": "valkeys://127.0.0.1", "ca_file": "absent.pem"}, "PEM"),
        ({"key_prefix": "a:b"}, "letters"),
        ({"replica_url": "http://127.0.0.1:8935/lp"}, "no path"),
    ],
)
def test_a_bad_setting_says_what_to_change(settings, says):
    with pytest.raises(ConfigError, match=says) as caught:
        load_config(None, {"orchestrator": {}, "cluster": {"url": "valkey://127.0.0.1"} | settings})
    assert "sesame" not in str(caught.value)
