"""What the node forgets, what it lacks, and what it does when its clock is wrong."""

import sqlite3
import time
from contextlib import closing

import pytest

from ce_gateway_node.ledger import records
from tests.node.api.test_bids import WORK
from tests.support.waiting import eventually

NOBODY = "ab" * 32


async def test_idempotency_keys_and_closed_jobs_expire(still):
    node = await still.fund(await still.node(keep_idempotency_keys="1m", keep_closed_jobs="2m"))
    job = (await node.post("/jobs/bid", WORK | {"bid": 1}))["job_id"]
    still.append(still.record(records.JobClaim(job)), still.record(records.JobEnd(job, "no image")))
    await node.job(job, "failed")
    await node.post(f"/jobs/{job}/expire")

    async def transfer():
        await node.get("/jobs")
        return await node.post("/transfer", {"to": NOBODY, "amount": 1}, {"Idempotency-Key": "k"})

    first = await transfer()
    await still.seal(6)
    assert await transfer() == first
    await still.seal(1)
    assert await transfer() != first
    assert [each["job_id"] for each in await node.get("/jobs")] == [job]
    await still.seal(7)
    assert (await node.get("/jobs"), (await node.call("GET", f"/jobs/{job}")).status) == ([], 404)
    with closing(sqlite3.connect(node.data_dir / "node.sqlite")) as db:
        assert db.execute("SELECT count(*) FROM attempts").fetchone() == (0,)


async def test_a_route_of_the_public_node_that_ours_lacks_says_so(peer):
    for method, path in (
        ("POST", "/mesh/send"),
        ("GET", "/mesh/messages/stream"),
        ("POST", "/blobs"),
        ("GET", f"/blobs/{NOBODY}"),
        ("GET", "/names/alice"),
        ("POST", "/discovery/advertise"),
        ("GET", "/bootstrap"),
    ):
        answer = await peer.call(method, path)
        assert answer.status == 501
        assert f"does not support /{path.split('/')[1]};" in answer.json["error"]
    assert (await peer.call("GET", "/meshes")).status == 404
    assert (await peer.call("POST", "/mesh-kill", {})).status == 400


@pytest.mark.parametrize(("jump", "why"), [(86400, "clock was ahead"), (-86400, "clock is behind")])
async def test_a_clock_that_jumps_makes_the_node_unready_until_blocks_can_go_on(
    network, http, monkeypatch, jump, why
):
    node, true_time, offset = await network.node(), time.time_ns, [0]
    monkeypatch.setattr(time, "time_ns", lambda: true_time() + offset[0] * 10**9)

    async def fault():
        answer = await http.get(f"{node.gateway.urls['admin']}/readyz")
        return (await answer.json())["failing"].get("blocks")

    await node.next_block()
    if jump > 0:
        offset[0] = jump
        for _ in range(2):
            await node.next_block()
    offset[0] = min(jump, 0)
    assert why in await eventually(fault)
    offset[0] = max(jump, 0)
    await node.next_block()
    assert await fault() is None
