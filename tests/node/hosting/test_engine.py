"""What podman cannot show: how the node treats Docker. The engine here is a stand-in."""

import asyncio
import re
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from ce_gateway.testing import serving
from ce_gateway_node.identity import Identity
from ce_gateway_node.ledger import records
from tests.support.waiting import eventually

CONTAINER = "c0" * 32


def ago(seconds):
    return (datetime.now(UTC) - timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%S.%f123Z")


@pytest.fixture
async def docker(stack):
    """An engine with no images, which notes what it is asked for and starts nothing."""
    info = {"DefaultRuntime": "runc", "Runtimes": {"runc": {}, "runsc": {}}, "SystemTime": ago(0)}
    killed = asyncio.Event()
    seen = {"info": info, "more": {}, "killed": killed}

    async def answer(request):
        path = re.sub(r"^/v[0-9.]+", "", request.path)
        if path == "/images/create":
            seen["pull"] = dict(request.query)
        elif path == "/containers/create":
            seen["create"] = await request.json()
        elif path.endswith("/wait"):
            await killed.wait()
        elif path.endswith("/kill"):
            killed.set()
        known = {
            "/version": {"ApiVersion": "1.43", "Components": [{"Name": "Engine"}]},
            "/info": seen["info"],
            "/containers/json": [],
            "/images/create": {"status": "done"},
            "/containers/create": {"Id": CONTAINER},
            **seen["more"],
        }
        found = path in known
        return web.json_response(
            known.get(path, {"message": "absent"}), status=200 if found else 404
        )

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", answer)
    seen["url"] = await stack.enter_async_context(serving(application))
    stack.callback(killed.set)
    return seen


@pytest.mark.parametrize(
    ("image", "tag"), [("localhost:1/app", "latest"), ("localhost:1/app:2", None)]
)
async def test_docker_pulls_one_tag_and_is_asked_for_runsc(still, payer, docker, image, tag):
    await still.node(host_jobs=True, engine=docker["url"], cpu_cores=2)
    work = {"image": image, "cpu_cores": 2, "mem_mb": 128, "duration_secs": 9, "bid": 1}
    job = await payer.job((await payer.post("/jobs/bid", work))["job_id"], "failed")
    assert "absent" in job["status"]
    assert (docker["pull"]["fromImage"], docker["pull"].get("tag")) == (image, tag)
    limits = {"Runtime": "runsc", "NanoCpus": 2 * 10**9, "Memory": 2**27, "MemorySwap": 2**27}
    assert docker["create"]["HostConfig"].items() >= limits.items()


async def test_an_engine_that_cannot_enforce_limits_hosts_nothing(still, docker, caplog):
    docker["info"]["MemoryLimit"] = False
    await still.node(host_jobs=True, engine=docker["url"])
    assert "hosts no jobs: the container engine cannot enforce" in caplog.text


@pytest.mark.parametrize(("age", "behind"), [(700, 0), (700, -3600), (10, 3600)])
async def test_a_job_whose_start_is_logged_late_is_timed_from_its_container(
    still, docker, age, behind
):
    """The container is from before an outage, and the engine's clock may be `behind` ours."""
    key = Identity(bytes(32))
    work = records.Workload(image="a", cpu_cores=1, mem_mb=8, duration_secs=600)
    job = records.record_id(bid := still.record(records.JobBid(work, 10**18, key.id)))
    still.append(bid, still.record(records.JobClaim(job), key))
    docker["info"]["SystemTime"] = ago(behind)
    docker["more"][f"/containers/ce-{key.id[:12]}-{job}/json"] = {
        "Id": CONTAINER,
        "Config": {"Labels": {"ce.host": key.id, "ce.network": still.id}},
        "State": {"Status": "running", "StartedAt": ago(age + behind)},
    }
    host = await still.node(
        seed=bytes(32), host_jobs=True, engine=docker["url"], heartbeat_interval="50ms"
    )
    if age > 600:
        await host.job(job, "settled")
    else:
        await eventually(host.amount)
    assert docker["killed"].is_set() == (age > 600)
