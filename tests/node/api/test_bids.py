"""Jobs and the mesh, where no container is needed."""

import asyncio

import pytest

from ce_gateway_node.ledger import records
from tests.support.node import CREDIT
from tests.support.waiting import eventually

WORK = {"image": "localhost/app:1", "cpu_cores": 1, "mem_mb": 128, "duration_secs": 60}


async def test_a_bid_is_locked_at_once_and_cannot_be_spent_twice(still, payer, peer):
    job = (await payer.post("/jobs/bid", WORK | {"bid": 60 * CREDIT}))["job_id"]
    assert (await payer.call("POST", "/jobs/bid", WORK | {"bid": 41 * CREDIT})).status == 402
    spend = {"to": peer.id, "amount": 41 * CREDIT}
    assert (await payer.call("POST", "/transfer", spend)).status == 402
    assert (await peer.call("POST", "/jobs/bid", WORK | {"bid": 0})).status == 402
    assert await payer.get("/jobs") == [
        {
            "job_id": job,
            "status": "pending",
            "payer": payer.id,
            "host": None,
            "container_id": None,
            "cost": None,
            "bid": str(60 * CREDIT),
        }
    ]
    assert (await payer.call("GET", f"/jobs/{'00' * 32}")).status == 404
    await still.seal()
    row = (await peer.get(f"/transactions/{payer.id}"))[0]
    assert (row["kind"], row["direction"], row["counterparty"]) == ("JobBid", "out", None)


async def test_the_payer_expires_a_bid_after_1440_blocks(still, payer, peer):
    job = (await payer.post("/jobs/bid", WORK | {"bid": CREDIT}))["job_id"]
    await still.seal(1440)
    assert (await payer.call("POST", f"/jobs/{job}/expire")).status == 400
    await still.seal()
    assert (await peer.call("POST", f"/jobs/{job}/expire")).status == 400
    assert (await payer.call("POST", f"/jobs/{job}/expire")).status == 202
    await still.seal()
    assert await payer.amount("free") == 100 * CREDIT
    assert (await peer.get(f"/jobs/{job}"))["status"] == "failed: the bid expired"
    assert (await peer.get(f"/history/{payer.id}"))["expiries"] == 1


@pytest.mark.parametrize("host_jobs", [False, True])
async def test_a_node_that_cannot_host_serves_the_rest_and_says_why(
    still, payer, tmp_path, caplog, host_jobs
):
    engine = f"unix://{tmp_path}/none.sock"
    node = await still.node(host_jobs=host_jobs, engine=engine)
    (node.data_dir / "roots").write_bytes(f"\ufeff# us\r\n{payer.id.upper()} # me\r\n".encode())
    answer = await payer.call("POST", "/mesh-deploy", WORK | {"node_id": node.id, "bid": 5})
    why = f"no container engine answers at {engine}" if host_jobs else "node.host_jobs is false"
    assert (answer.status, why in answer.json["error"]) == (502, True)
    assert (why in caplog.text) == host_jobs
    assert await payer.amount("free") == 100 * CREDIT
    assert "docker" not in (await payer.get("/atlas"))[0]["tags"]
    assert not any(node.gateway.faults().values())


async def test_a_silent_host_is_a_504_and_cannot_take_the_job_later(still):
    payer = await still.fund(await still.node(mesh_timeout="200ms"))
    target = {"node_id": still.bank.id}
    assert (await payer.call("POST", "/mesh-deploy", WORK | target | {"bid": 5})).status == 504
    (job,) = await payer.get("/jobs")
    still.append(still.record(records.JobClaim(job["job_id"])))
    await still.seal()
    assert (await payer.get(f"/jobs/{job['job_id']}"))["status"].startswith("failed")
    assert await payer.amount("free") == 100 * CREDIT
    assert (await payer.call("POST", "/mesh-kill", target | {"job_id": "00" * 32})).status == 504


async def test_a_deployment_whose_caller_left_is_unlocked(still):
    payer = await still.fund(await still.node(mesh_timeout="1s"))
    body = WORK | {"node_id": still.bank.id, "bid": 5}
    call = asyncio.create_task(payer.call("POST", "/mesh-deploy", body))
    (job,) = await eventually(lambda: payer.get("/jobs"))
    call.cancel()
    await payer.job(job["job_id"], "failed")
    assert await payer.amount("free") == 100 * CREDIT
