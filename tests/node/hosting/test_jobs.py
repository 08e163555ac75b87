import asyncio
import json
import logging
import os
from pathlib import Path

import pytest

from ce_gateway_node import grants
from ce_gateway_node.identity import settlement_message
from tests.support.node import CREDIT
from tests.support.podman import IMAGE, Podman
from tests.support.process import run_command
from tests.support.programs import free_port
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("podman")

FOREVER = ["sleep", "600"]


def work(cmd=None, **more):
    sizes = {"cpu_cores": 1, "mem_mb": 64, "duration_secs": 600, "bid": str(CREDIT)}
    return {"image": IMAGE, **({"cmd": cmd} if cmd else {}), **sizes, **more}


async def bid(payer, *cmd, **more):
    answer = await payer.call("POST", "/jobs/bid", work(*cmd, **more))
    assert answer.status == 201
    return answer.json["job_id"]


def cosigned(payer, host, job, cost):
    signature = payer.identity.sign(settlement_message(job, host.id, cost))
    return {"cost": cost, "payer_sig": signature.hex()}


async def inside(podman, container, script):
    return await asyncio.to_thread(podman.run, "exec", container, "sh", "-c", script)


@pytest.fixture
async def host(still, podman):
    return await still.node(**podman.hosting, cpu_cores=2)


async def test_one_process_bids_another_runs_it_and_both_see_one_percent_burned(still, podman):
    port = free_port()
    payer = await still.fund(await still.process("--api-port", port))
    host = await still.process(**podman.hosting)
    assert payer.url.endswith(f":{port}")
    job = await bid(payer, ["sh", "-c", "echo hello"], bid=str(30 * CREDIT))
    assert (await payer.amount("free"), await payer.amount()) == (70 * CREDIT, 100 * CREDIT)
    ran = await payer.job(job, "awaiting_settlement")
    assert (ran["host"], len(ran["container_id"]), ran["cost"]) == (host.id, 64, None)

    options = ("--config", payer.process.file, "--api-port", port)
    code, out, err = await run_command("node", "cosign", job, "--cost", 20 * CREDIT, *options)
    assert code == 0, err
    assert (await host.call("POST", f"/jobs/{job}/settle", json.loads(out))).status == 202
    await still.seal()
    settled = ran | {"status": "settled", "cost": str(20 * CREDIT), "bid": str(30 * CREDIT)}
    for node in (payer, host):
        assert await node.get("/jobs") == [settled] == [await node.get(f"/jobs/{job}")]
        assert await node.amount("burned_total") == CREDIT // 5
        assert (await node.get(f"/history/{host.id}"))["earned"] == str(198 * CREDIT // 10)
    assert (await payer.amount("free"), await host.amount()) == (80 * CREDIT, 198 * CREDIT // 10)
    assert await podman.containers(job) == []
    assert "runsc (gVisor) is not available" in host.process.log


async def test_a_settlement_that_could_not_confirm_is_refused(payer, host):
    job = await bid(payer, FOREVER, bid=100)
    await host.job(job, "running")
    path, good = f"/jobs/{job}/settle", cosigned(payer, host, job, 100)

    async def refused(node, body, word):
        answer = await node.call("POST", path, body)
        assert (answer.status, word in answer.json["error"]) == (400, True), answer

    await refused(host, good, "still running")
    assert (await host.call("DELETE", f"/jobs/{job}")).status == 204
    await refused(host, good | {"cost": 99}, "payer_sig")
    await refused(host, cosigned(payer, payer, job, 100), "payer_sig")
    await refused(host, cosigned(payer, host, job, 101), "bid of 100")
    await refused(payer, good, "its host")
    assert (await host.call("POST", f"/jobs/{'00' * 32}/settle", good)).status == 404
    await host.post(path, good)
    await refused(host, good, "settled")
    assert await host.amount() == 99


async def test_exactly_one_host_with_room_runs_a_bid(still, podman, payer):
    bystander = await still.node()
    small = await still.node(**podman.hosting, mem_mb=32)
    hosts = [await still.node(**podman.hosting, cpu_cores=1) for _ in range(2)]
    jobs = [await bid(payer, FOREVER) for _ in range(3)]
    running = [await payer.job(job, "running") for job in jobs[:2]]
    assert {job["host"] for job in running} == {host.id for host in hosts}
    assert [len(await podman.containers(job)) for job in jobs] == [1, 1, 0]
    assert (await payer.get(f"/jobs/{jobs[2]}"))["status"] == "pending"

    (first,) = [host for host in hosts if host.id == running[0]["host"]]
    assert (await first.call("DELETE", f"/jobs/{jobs[0]}")).status == 204
    assert (await payer.job(jobs[2], "running"))["host"] == first.id
    assert await small.get("/jobs") == await bystander.get("/jobs") == []


async def test_a_container_has_no_network_or_mounts_and_its_limits_bind(payer, host, podman):
    job = await bid(payer, FOREVER, env=[["GREETING", "a b=$c"]])
    container = (await host.job(job, "running"))["container_id"]
    (shown,) = await podman.containers(job)
    assert shown["Mounts"] == []
    assert shown["Config"]["Labels"].items() >= {"ce.payer": payer.id, "ce.host": host.id}.items()
    script = """
        echo "$GREETING"; ls /sys/class/net
        dd if=/dev/zero of=/dev/null bs=20M count=1 2>/dev/null; echo $?
        dd if=/dev/zero of=/dev/null bs=200M count=1 2>/dev/null; echo $?"""
    assert (await inside(podman, container, script)).splitlines() == ["a b=$c", "lo", "0", "137"]
    # The kernel's own account of the CPU limit holds on a busy machine, where a spin loop's cannot.
    groups = Path(f"/proc/{shown['State']['Pid']}/cgroup").read_text().splitlines()
    places = {name: line.split(":")[2] for line in groups for name in line.split(":")[1].split(",")}
    if "cpu" in places:
        folder = Path(f"/sys/fs/cgroup/cpu{places['cpu']}")
        quota, period = ((folder / f"cpu.cfs_{n}_us").read_text() for n in ("quota", "period"))
    else:
        quota, period = Path(f"/sys/fs/cgroup{places['']}/cpu.max").read_text().split()
    assert int(quota) == int(period)


async def test_gvisor_is_used_when_the_engine_really_has_it(still, payer, caplog):
    caplog.set_level(logging.INFO)
    with Podman("runsc") as sandboxed:
        host = await still.node(**sandboxed.hosting)
        job = await bid(payer, FOREVER, mem_mb=256)
        container = (await host.job(job, "running"))["container_id"]
        assert (await inside(sandboxed, container, "uname -r")).strip() != os.uname().release
        assert (await host.call("DELETE", f"/jobs/{job}")).status == 204
    assert "jobs run under runsc" in caplog.text
    assert "is not available" not in caplog.text


async def test_a_job_is_stopped_at_its_duration(payer, host, podman):
    job = await bid(payer, FOREVER, duration_secs=1)
    await payer.job(job, "awaiting_settlement")
    assert await podman.containers(job) == []


async def test_a_failed_launch_reaches_the_payer_who_can_unlock_at_once(payer, host):
    for wrong in ({"image": "localhost/absent:1"}, {"cmd": ["/no/such/program"]}):
        job = await bid(payer, **wrong)
        assert len((await payer.job(job, "failed: "))["status"]) > 20
        assert await payer.amount("free") == 99 * CREDIT
        await payer.post(f"/jobs/{job}/expire")
        assert await payer.amount("free") == 100 * CREDIT
    await payer.job(await bid(payer), "awaiting_settlement")


async def test_delete_touches_only_containers_that_this_node_started(still, payer, host, podman):
    job = await bid(payer, FOREVER)
    container = (await host.job(job, "running"))["container_id"]
    other = await still.node(**podman.hosting)
    foreign = podman.run("create", "--pull=never", "--network=none", IMAGE).strip()
    for node, wanted in [(host, foreign), (host, "ab"), (other, container), (payer, job)]:
        assert (await node.call("DELETE", f"/jobs/{wanted}")).status == 404
    assert podman.run("inspect", "--format={{.Id}}", foreign, container).split() == [
        foreign,
        container,
    ]
    assert (await host.call("DELETE", f"/jobs/{container[:12]}")).status == 204
    assert await podman.containers(job) == []
    assert (await host.get(f"/jobs/{job}"))["status"] == "awaiting_settlement"
    assert (await host.call("DELETE", f"/jobs/{job}")).status == 404


async def test_a_killed_host_adopts_its_container_and_replay_starts_none(still, payer, podman):
    host = await still.process(**podman.hosting)
    done, job = await bid(payer), await bid(payer, FOREVER)
    await host.job(done, "awaiting_settlement")
    running = await host.job(job, "running")
    await host.process.kill()
    for file in host.data_dir.glob("node.sqlite*"):
        file.unlink()
    await host.restart()
    assert await host.get(f"/jobs/{job}") == running
    assert [each["Id"] for each in await podman.containers(job)] == [running["container_id"]]
    assert await podman.containers(done) == []
    assert (await host.call("DELETE", f"/jobs/{job}")).status == 204
    assert await podman.containers(job) == []


async def test_a_job_outlives_a_restart_of_the_engine(payer, host, podman):
    job = await bid(payer, FOREVER)
    container = (await payer.job(job, "running"))["container_id"]
    podman.stop()
    podman.start()
    assert (await payer.get(f"/jobs/{job}"))["status"] == "running"
    await asyncio.to_thread(podman.run, "kill", container)
    await payer.job(job, "awaiting_settlement")


async def test_an_expired_bid_loses_its_container(still, payer, host, podman):
    job = await bid(payer, FOREVER)
    await host.job(job, "running")
    await still.seal(1441)
    await payer.post(f"/jobs/{job}/expire")
    await podman.gone(job)


async def test_a_root_deploys_and_pays_by_heartbeat_until_it_kills(still, payer, podman):
    host = await still.node(**podman.hosting, roots=[payer.id.upper()], heartbeat_interval="200ms")
    deployment = work(FOREVER, node_id=host.id, hint_multiaddr="", grant=None)
    key = {"Idempotency-Key": "deploy"}
    answer = await payer.call("POST", "/mesh-deploy", deployment, key)
    assert answer.status == 200
    assert await payer.post("/mesh-deploy", deployment, key) == answer.json
    job = answer.json["job_id"]
    assert (await payer.get(f"/jobs/{job}"))["status"] == "running"
    await eventually(host.amount)
    assert await payer.amount("free") == 99 * CREDIT

    killed = await payer.call("POST", "/mesh-kill", {"node_id": host.id, "job_id": job})
    assert killed.status == 204
    assert await podman.containers(job) == []
    await still.seal()
    cost = int((await payer.job(job, "settled"))["cost"])
    rows = await payer.get(f"/transactions/{host.id}")
    beats = [int(row["amount"]) for row in rows if row["kind"] == "Heartbeat"]
    assert 0 < sum(beats) == cost < CREDIT // 4
    assert await payer.amount("free") == 100 * CREDIT - cost
    assert await host.amount() == sum(beat - beat // 100 for beat in beats)
    assert (await host.get(f"/history/{host.id}"))["heartbeats_hosted"] == len(beats)
    assert (await host.get(f"/history/{payer.id}"))["heartbeats_paid"] == len(beats)
    again = await payer.call("POST", "/mesh-kill", {"node_id": host.id, "job_id": job})
    assert again.status == 502


async def test_a_grant_deploys_within_its_limits_until_it_is_revoked(still, payer, host):
    link = grants.Link(
        host.id, payer.id, ("deploy",), grants.Resource(grants.TAG, ("docker",)), max_cpu=1, nonce=7
    )
    token = grants.issue(host.identity, link)

    async def refused(path, body, word):
        answer = await payer.call("POST", path, {"node_id": host.id, "grant": token, **body})
        assert (answer.status, word in answer.json["error"]) == (502, True), answer

    await refused("/mesh-deploy", work(grant=None), "needs a grant")
    await refused("/mesh-deploy", work(cpu_cores=2), "cpu_cores up to 1")
    await refused("/mesh-deploy", work(image="localhost/absent:1"), "does not have")
    assert await payer.amount("free") == 100 * CREDIT

    whole = work(FOREVER, node_id=host.id, grant=token, duration_secs=1)
    job = (await payer.post("/mesh-deploy", whole))["job_id"]
    await refused("/mesh-kill", {"job_id": job}, "does not allow kill")
    assert (await payer.job(job, "settled"))["cost"] == str(CREDIT)
    revoked = await host.call("POST", "/capabilities/revoke", {"nonce": 7})
    assert (revoked.status, len(revoked.json["tx_id"])) == (201, 64)
    await refused("/mesh-deploy", work(), "revoked")


async def test_a_host_announces_its_engine_and_jobs_and_never_runs_its_own_bid(
    still, payer, podman
):
    host = await still.fund(await still.node(**podman.hosting, announce_interval="200ms"))
    own = await bid(host, FOREVER)
    await host.job(await bid(payer, FOREVER), "running")

    async def busy():
        return [each for each in await payer.get("/atlas") if each["running_jobs"]]

    (entry,) = await eventually(busy)
    assert (entry["running_jobs"], "docker" in entry["tags"]) == (1, True)
    assert (await host.get(f"/jobs/{own}"))["status"] == "pending"
