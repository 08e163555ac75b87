import asyncio
import os
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from nacl.public import Box, PrivateKey, PublicKey

from ce_gateway_node import grants
from ce_gateway_node.grants import ALL_TAGS, NODE, TAG, Denied, Link, Resource, TargetHost, Use
from ce_gateway_node.identity import Identity, settlement_message
from ce_gateway_node.ledger import records, signals
from tests.support.waiting import eventually

HOST, MIDDLE, CALLER = (Identity(bytes([n]) * 32) for n in range(3))
TARGET = TargetHost(HOST.id, ["linux", "gpu"], roots=(), revoked=(), now=150)
USE = Use(CALLER.id, "deploy", cpu_cores=2, mem_mb=64, bid=10, port=22)
ROOT = Link(
    HOST.id, MIDDLE.id, ("deploy", "kill"), Resource(TAG, ("gpu",)), 100, 200, 2, 64, 10, [22], "/a"
)


def chained(root=ROOT, signer=MIDDLE, **changes):
    child = replace(root, issuer=signer.id, audience=CALLER.id, nonce=1, parent=root.id)
    return grants.issue(signer, replace(child, **changes), grants.parse(grants.issue(HOST, root)))


def test_grants_and_settlements_have_the_real_nodes_bytes(vectors):
    (vector,), (settlement,) = vectors["grant"], vectors["job_settle"]
    identity, given = Identity(bytes.fromhex(vector["seed_hex"])), vector["inputs"]
    link = Link(
        given["issuer"],
        given["audience"],
        ("deploy", "kill"),
        Resource(TAG, ("docker",)),
        not_after=4102444800,
        max_cpu=2,
        max_mem_mb=256,
        max_credits=5 * 10**18,
        nonce=42,
    )
    assert grants.issue(identity, link) == vector["token_hex"]
    assert link.id.hex() == vector["grant_id"]
    assert grants.parse(vector["token_hex"].upper())[0][0] == link
    job, host, cost = settlement["inputs"].values()
    signature = identity.sign(settlement_message(job, host, int(cost)))
    assert signature.hex() == settlement["signature_hex"]


def test_a_chain_that_only_narrows_is_allowed_to_its_last_second():
    narrower = {"resource": Resource(ALL_TAGS, ("linux", "gpu")), "path_prefix": "/a/b"}
    for now in (100, 200):
        grants.authorize(chained(abilities=("deploy",), **narrower), USE, replace(TARGET, now=now))
    rooted = replace(TARGET, node="ab" * 32, roots={HOST.id})
    grants.authorize(chained(), USE, rooted)


@pytest.mark.parametrize(
    "wider",
    [
        {"abilities": ("deploy", "tunnel")},
        {"resource": Resource()},
        {"resource": Resource(TAG, ("linux",))},
        {"resource": Resource(NODE, (HOST.id,))},
        {"not_before": 0},
        {"not_after": 0},
        {"not_after": 201},
        {"max_cpu": None},
        {"max_mem_mb": 65},
        {"max_credits": 11},
        {"ports": None},
        {"ports": [22, 23]},
        {"path_prefix": "/ab"},
        {"path_prefix": "/a/../b"},
        {"path_prefix": None},
    ],
)
def test_a_link_may_widen_nothing(wider):
    with pytest.raises(Denied, match=f"widens {next(iter(wider))}"):
        grants.authorize(chained(**wider), USE, TARGET)


@pytest.mark.parametrize(
    ("token", "use", "target", "why"),
    [
        (chained(), {"caller": MIDDLE.id}, {}, "another node"),
        (chained(), {"ability": "tunnel"}, {}, "does not allow tunnel"),
        (chained(), {"cpu_cores": 3}, {}, "cpu_cores"),
        (chained(), {"mem_mb": 65}, {}, "mem_mb"),
        (chained(), {"bid": 11}, {}, "bid"),
        (chained(), {"port": 23}, {}, "port 23"),
        (chained(replace(ROOT, ports=None)), {}, {}, "port 22"),
        (chained(replace(ROOT, ports=[])), {}, {}, "port 22"),
        (chained(), {}, {"now": 99}, "not valid yet"),
        (chained(), {}, {"now": 201}, "expired"),
        (chained(), {}, {"tags": ["linux"]}, "other hosts"),
        (chained(), {}, {"node": MIDDLE.id}, "roots"),
        (chained(), {}, {"revoked": {f"{HOST.id}:0"}}, "revoked"),
        (chained(), {}, {"revoked": {f"{MIDDLE.id}:1"}}, "revoked"),
        (chained(replace(ROOT, resource=Resource(NODE, (MIDDLE.id,)))), {}, {}, "other hosts"),
        (chained(replace(ROOT, parent=bytes(32))), {}, {}, "roots"),
        (chained(signer=CALLER), {}, {}, "does not follow"),
        (chained(parent=bytes(32)), {}, {}, "does not follow"),
        ("00" * 8, {}, {}, "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_use_outside_the_grant_is_denied(token, use, target, why):
    with pytest.raises(Denied, match=why):
        grants.authorize(token, replace(USE, **use), replace(TARGET, **target))


def test_no_changed_or_missing_byte_passes():
    token, chance = bytes.fromhex(chained()), random.Random(1)
    for at in range(len(token)):
        flipped = token[:at] + bytes([token[at] ^ 1 << chance.randrange(8)]) + token[at + 1 :]
        for broken in (flipped, token[:at]):
            with pytest.raises(Denied):
                grants.authorize(broken.hex(), USE, TARGET)


@pytest.fixture
async def service(stack):
    """A port that answers, once its client has finished, with what it got, reversed."""

    async def answer(reader, writer):
        writer.write((await reader.read())[::-1])
        writer.close()

    server = await asyncio.start_server(answer, "127.0.0.1", 0)
    stack.callback(server.close)
    return server.sockets[0].getsockname()[1]


async def through(port, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(data)
        writer.write_eof()
        return await asyncio.wait_for(reader.read(), 30)
    except ConnectionError:
        return b""
    finally:
        writer.close()


async def tunnel(caller, host, port, allowed, **more):
    link = Link(host.id, caller.id, ("tunnel",), ports=allowed and [allowed], nonce=3)
    asked = {"node_id": host.id, "local_port": 0, "remote_port": port}
    caps = grants.issue(host.identity, link)
    return await caller.call("POST", "/tunnel", asked | {"caps": caps} | more)


async def test_a_tunnel_is_direct_and_each_connection_needs_the_grant(still, service, caplog):
    host = await still.node(tunnel={"listen": "127.0.0.1:0"})
    caller = await still.node(tunnel_grants=["127.0.0.1"])
    before, data = still.records(), os.urandom(3 << 20)
    opened = await tunnel(caller, host, service, service)
    port = opened.json["local_port"]
    assert opened[:2] == (200, {"local_port": port, "remote_port": service, "node_id": host.id})
    assert await asyncio.gather(through(port, data), through(port, b"ab")) == [data[::-1], b"ba"]
    assert still.records() == before
    assert (await tunnel(caller, host, service, service, local_port=port)).status == 500

    other = (await tunnel(caller, host, service, service + 1)).json["local_port"]
    assert await through(other, b"ab") == b""
    await eventually(lambda: f"does not allow port {service}" in caplog.text)
    unnamed = (await tunnel(caller, host, service, None)).json["local_port"]
    assert await through(unnamed, b"ab") == b""
    await host.post("/capabilities/revoke", {"nonce": 3})
    assert await through(port, b"ab") == b""
    await eventually(lambda: "revoked" in caplog.text)


async def test_a_tunnel_goes_only_to_the_named_node_at_an_allowed_address(still, service, caplog):
    host = await still.node(tunnel={"listen": "127.0.0.1:0"})
    closed, caller = await still.node(), await still.node(tunnel_grants=["127.0.0.1"])
    assert (await tunnel(caller, closed, service, service)).status == 404
    misled = await tunnel(caller, closed, service, service, hint=host.gateway.urls["node.tunnel"])
    assert await through(misled.json["local_port"], b"ab") == b""
    await eventually(lambda: "another node answers" in caplog.text)
    ungranted = await tunnel(closed, host, service, service)
    assert await through(ungranted.json["local_port"], b"ab") == b""
    await eventually(lambda: "node.tunnel_grants" in caplog.text)
    await eventually(lambda: 'failed: "Cannot connect to host 127.0.0.1' in caplog.text)


async def test_a_malformed_announced_address_is_named_in_the_log(still, service, caplog):
    caller, bank = await still.node(), still.bank
    said = [records.Capability("cpu", 1), records.Capability("mem_mb", 1)]
    signal = records.Signal(None, said, b"", None, 0, tunnel_url="http://[]@")
    still.append(still.record(signals.with_signature(bank, signal)))
    await still.seal()
    opened = await tunnel(caller, SimpleNamespace(id=bank.id, identity=bank), service, service)
    assert await through(opened.json["local_port"], b"ab") == b""
    await eventually(lambda: "must be an absolute http(s) URL" in caplog.text)


async def test_a_greeting_that_nests_too_deeply_ends_the_tunnel_cleanly(still, http):
    host, own = await still.node(tunnel={"listen": "127.0.0.1:0"}), PrivateKey.generate()
    async with http.ws_connect(host.gateway.urls["node.tunnel"] + "/tunnel/v1") as socket:
        await socket.send_bytes(bytes(own.public_key))
        box = Box(own, PublicKey((await socket.receive_bytes())[:32]))
        await socket.send_bytes(box.encrypt(b'{"x":' + b"[" * 100_000, (1).to_bytes(24)).ciphertext)
        assert (await socket.receive()).data == 1000
