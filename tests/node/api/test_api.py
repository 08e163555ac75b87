"""What holds for every route: the token, CORS, and refusals that name their field."""

import io
import os
import re
from pathlib import Path

import pytest

from ce_gateway.routing import Router
from ce_gateway_node.ledger import records
from tests.support.orchestrator import metric

ID, SIG = "ab" * 32, "cd" * 64
READS = {
    *("/health", "/status", "/beacon", "/atlas", "/jobs", "/jobs/{}", "/channels", "/signals"),
    *("/history/{}", "/transactions/{}"),
    *("/signals/stream", "/blocks/stream", "/transactions/stream"),
}
WORK = {"image": "a", "cpu_cores": 1, "mem_mb": 8, "duration_secs": 1, "bid": "1"}
WRITES = {
    "/transfer": {"to": ID, "amount": "1"},
    "/jobs/bid": WORK,
    "/jobs/{}/settle": {"cost": "1", "payer_sig": SIG},
    "/jobs/{}/expire": {},
    "/channels/open": {"host": ID, "capacity": "1"},
    "/channels/receipt": {"channel_id": ID, "host": ID, "cumulative": "1"},
    "/channels/{}/close": {"cumulative": "1", "payer_sig": SIG},
    "/channels/{}/expire": {},
    "/signals/send": {"to": ID},
    "/mesh-deploy": WORK | {"node_id": ID},
    "/mesh-kill": {"node_id": ID, "job_id": ID},
    "/capabilities/revoke": {"nonce": 1},
    "/tunnel": {"node_id": ID, "local_port": 0, "remote_port": 1},
    "/bond": {"amount": "1"},
    "/unbond": {},
}
BAD_AMOUNTS = [1.0, 0.5, 1e30, -1, "-1", "1.5", "1e3", "", "0x1", "\u0661", True, None, [], 2**127]
BAD_HEX = ["", "ab", "zz" * 32, f"0x{ID}", ID + "\n", "\u00e9" * 64, 7, None]
BAD = {
    **dict.fromkeys(["amount", "bid", "cost", "capacity", "cumulative"], BAD_AMOUNTS),
    **dict.fromkeys(["to", "host", "channel_id", "node_id", "job_id", "payer_sig"], BAD_HEX),
    **dict.fromkeys(["cpu_cores", "mem_mb", "duration_secs"], (0, -1, 1.5, "1", 2**32, 2**70)),
    "image": ["", "a b", "../x", "a/../../info", "a?b", "a" * 513, 1],
    "nonce": [-1, 2**64, 1.5],
    "local_port": [-1, 65536],
    "remote_port": [0, 65536],
}


async def test_there_are_these_routes_and_none_for_keys_or_minting(still, monkeypatch):
    added, add = set(), Router.add

    def noted(router, method, pattern, handler):
        if handler.__module__.startswith("ce_gateway_node"):
            added.add((method, re.sub(r"\{\w+\}", "{}", pattern)))
        add(router, method, pattern, handler)

    monkeypatch.setattr(Router, "add", noted)
    node = await still.node()
    expected = {("GET", path) for path in READS} | {("POST", path) for path in WRITES}
    assert added == expected | {("DELETE", "/jobs/{}")}
    assert not [path for _, path in added if re.search("key|mint|faucet|reward|seal", path)]
    for method in ("GET", "POST"):
        for path in ("/key/backup", "/mint", "/exec", "/sync", "/mesh-exec", "/mesh-sync"):
            assert (await node.call(method, path)).status == 404
    manual = (Path(__file__).parents[3] / "docs" / "ce" / "node-api.md").read_text()
    assert {f"`{m} {path}`" for m, path in added} <= {
        re.sub(r":\w+", "{}", each) for each in re.findall(r"`[A-Z]+ /[^`]*`", manual)
    }


async def test_reads_are_open_and_everything_else_needs_the_token(peer, http):
    for path in READS - {"/jobs/{}"}:
        async with http.get(peer.url + path.format(ID)) as answer:
            kind = "text/event-stream" if "stream" in path else "application/json"
            assert answer.status == 200
            if path == "/health":
                assert await answer.text() == "ok"
            else:
                assert answer.content_type == kind
    for method, path in [*(("POST", path) for path in WRITES), ("DELETE", "/jobs/{}")]:
        for given in (None, "Bearer ", "Bearer \u00e9", f"bearer {peer.token}", peer.token):
            headers = {"Authorization": given} if given else {}
            async with http.request(method, peer.url + path.format(ID), headers=headers) as answer:
                assert (answer.status, list(await answer.json())) == (401, ["error"])


async def test_the_key_and_token_are_for_their_owner_alone(peer):
    for name in ("api.token", "identity/node.key"):
        assert (peer.data_dir / name).stat().st_mode & 0o777 == 0o600


async def test_the_token_comes_from_the_environment_then_the_file(still, tmp_path, monkeypatch):
    (tmp_path / "node0").mkdir()
    (tmp_path / "node0" / "api.token").write_bytes("\ufeffmine\r\n".encode())
    (tmp_path / "node1").mkdir()
    (tmp_path / "node1" / "api.token").write_text("mine")
    filed = await still.node()
    monkeypatch.setenv("CE_API_TOKEN", " given ")
    given = await still.node()
    for node, token, status in [(filed, "mine", 400), (given, "mine", 401), (given, "given", 400)]:
        node.token = token
        assert (await node.call("POST", "/unbond")).status == status


async def test_cors_opens_get_to_loopback_pages_only(peer, http):
    async def allowed(method, path, origin, **headers):
        headers |= {"Origin": origin, "Authorization": f"Bearer {peer.token}"}
        async with http.request(method, peer.url + path, headers=headers) as answer:
            return answer.headers.get("Access-Control-Allow-Origin")

    asks = "Access-Control-Request-Method"
    for origin in ("http://localhost", "https://127.0.0.1:8443", "http://[::1]:3000"):
        for path in ("/status", "/blocks/stream", "/history/bad"):
            assert await allowed("GET", path, origin) == origin
        assert await allowed("OPTIONS", "/status", origin, **{asks: "GET"}) == origin
        assert await allowed("OPTIONS", "/transfer", origin, **{asks: "POST"}) is None
        assert await allowed("POST", "/unbond", origin) is None
    for origin in ("null", "http://localhost.example.com", "https://ce-net.com", "ftp://localhost"):
        assert await allowed("GET", "/status", origin) is None
        assert await allowed("GET", "/blocks/stream", origin) is None


async def test_a_loopback_node_is_not_read_under_another_name(still):
    node = await still.node(allowed_hosts=["Node.Example"])
    for host, status in [("evil.example:8844", 403), ("node.example", 200), ("localhost:1", 200)]:
        assert (await node.call("GET", "/status", headers={"Host": host})).status == status


async def test_a_bad_or_missing_field_is_a_400_that_names_it(still, payer):
    cases = [
        (path, name, good | {name: value})
        for path, good in WRITES.items()
        for name in good
        for value in BAD[name]
    ]
    cases += [
        (path, name, {key: value for key, value in good.items() if key != name})
        for path, good in WRITES.items()
        for name in good
    ]
    cases += [
        (path, name, WRITES[path] | {name: value})
        for path, name, value in [
            ("/transfer", "amount", 0),
            ("/channels/open", "capacity", "0"),
            ("/channels/open", "expiry_height", -1),
            ("/channels/open", "expiry_height", 2**64),
            ("/jobs/bid", "cmd", "ls"),
            ("/jobs/bid", "cmd", ["a\0"]),
            ("/jobs/bid", "cmd", ["a" * 100_000] * 6),
            ("/jobs/bid", "env", [["A=B", "c"]]),
            ("/jobs/bid", "env", [["A"]]),
            ("/mesh-deploy", "grant", "abcd"),
            ("/mesh-kill", "grant", "ff" * 9),
            ("/tunnel", "caps", "xyz"),
            ("/tunnel", "caps", None),
            ("/tunnel", "hint", "/ip4/1"),
            ("/signals/send", "payload_hex", "abc"),
            ("/signals/send", "payload_hex", "00" * (records.MAX_PAYLOAD + 1)),
            ("/signals/send", "burn_tx_id_hex", "ab"),
            ("/signals/send", "capabilities", [{"name": "a", "version": 2**32}]),
        ]
    ]
    before = still.records()
    for path, name, body in cases:
        answer = await payer.call("POST", path.format(ID), body)
        assert (answer.status, name in answer.json["error"]) == (400, True), (path, body, answer)
    assert still.records() == before


@pytest.mark.parametrize(
    ("method", "path", "name"),
    [
        ("GET", "/history/xyz", "node_id"),
        ("GET", "/transactions/ab", "node_id"),
        ("GET", f"/transactions/{ID}?limit=-1", "limit"),
        ("GET", f"/transactions/{ID}?before=1.5", "before"),
        ("GET", "/jobs/xyz", "job_id"),
        ("POST", "/jobs/xyz/settle", "job_id"),
        ("POST", "/channels/xyz/expire", "channel_id"),
    ],
)
async def test_a_bad_path_or_query_is_a_400_that_names_it(peer, method, path, name):
    body = WRITES["/jobs/{}/settle"] if method == "POST" else None
    answer = await peer.call(method, path, body)
    assert (answer.status, answer.json["error"].partition(":")[0]) == (400, name)


async def test_a_body_that_is_not_usable_json_is_a_400(payer):
    digits = b'{"to": "%b", "amount": %b}' % (ID.encode(), b"9" * 5000)
    for data in (
        b"",
        b"{",
        os.urandom(64),
        b'{"x":' + b"[" * 100_000,
        digits,
        b" " * (1 << 20) + b"1",
    ):
        assert (await payer.call("POST", "/transfer", data=io.BytesIO(data))).status == 400


async def test_metrics_show_the_tip_and_open_jobs(payer, http):
    await payer.post("/jobs/bid", WORK)
    admin = payer.gateway.urls["admin"]
    assert await metric(http, admin, "node_height") == 2
    assert await metric(http, admin, "node_pending_transactions") == 1
    assert await metric(http, admin, "node_jobs", part="payer", stage="pending") == 1
    assert await metric(http, admin, "node_hosting") == 0
