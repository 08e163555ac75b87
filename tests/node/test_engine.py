"""What podman cannot show: how the node treats Docker. The engine here is a stand-in."""

import re

import pytest
from aiohttp import web

from ce_gateway.testing import serving

CONTAINER = "c0" * 32


@pytest.fixture
async def docker(stack):
    """An engine with no images, which notes what it is asked for and starts nothing."""
    seen = {"info": {"DefaultRuntime": "runc", "Runtimes": {"runc": {}, "runsc": {}}}}

    async def answer(request):
        path = re.sub(r"^/v[0-9.]+", "", request.path)
        if path == "/images/create":
            seen["pull"] = dict(request.query)
        elif path == "/containers/create":
            seen["create"] = await request.json()
        known = {
            "/version": {"ApiVersion": "1.43", "Components": [{"Name": "Engine"}]},
            "/info": seen["info"],
            "/containers/json": [],
            "/images/create": {"status": "done"},
            "/containers/create": {"Id": CONTAINER},
        }
        found = path in known
        return web.json_response(
            known.get(path, {"message": "absent"}), status=200 if found else 404
        )

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", answer)
    seen["url"] = await stack.enter_async_context(serving(application))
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
