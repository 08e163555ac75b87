"""The routes for work: jobs, and deploying, killing and tunnelling on a chosen host."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from ce_gateway import Refusal
from ce_gateway.routing import Router, json_response, read_json
from ce_gateway.settings import base_url
from ce_gateway_node.api import fields
from ce_gateway_node.api.fields import Amount, amount, hex_id
from ce_gateway_node.api.money import created, submitted
from ce_gateway_node.hosting.host import Host
from ce_gateway_node.hosting.mesh import Mesh
from ce_gateway_node.hosting.tunnel import Port, Tunnels
from ce_gateway_node.ledger import records as r
from ce_gateway_node.ledger.state import Job, Stage
from ce_gateway_node.node import Node


class _Bid(r.Workload, kw_only=True):
    bid: Amount

    @property
    def workload(self) -> r.Workload:
        return r.Workload(**{name: getattr(self, name) for name in r.Workload.__struct_fields__})


class _Deployment(_Bid, kw_only=True):
    node_id: str
    grant: str | None = None


class _Settlement(Struct):
    cost: Amount
    payer_sig: str


class _Kill(Struct):
    node_id: str
    job_id: str
    grant: str | None = None


class _Tunnel(Struct):
    node_id: str
    local_port: Annotated[int, Meta(ge=0, le=65535)]
    remote_port: Port
    caps: str | None = None
    hint: str | None = None


def _shown(job: Job) -> dict[str, object]:
    status = {Stage.CLAIMED: "pending", Stage.FAILED: f"failed: {job.failure}"}
    return {
        "job_id": job.id,
        "status": status.get(job.stage, job.stage),
        "payer": job.payer,
        "host": job.host,
        "container_id": job.container,
        "cost": str(job.paid) if job.paid or job.stage == Stage.SETTLED else None,
        "bid": str(job.bid),
    }


class JobsApi:
    """The routes for jobs, the mesh and tunnels."""

    def __init__(
        self, node: Node, host: Host, mesh: Mesh, tunnels: Tunnels, router: Router
    ) -> None:
        self._node = node
        self._host = host
        self._mesh = mesh
        self._tunnels = tunnels
        router.add("GET", "/jobs", self.list_jobs)
        router.add("POST", "/jobs/bid", self.bid)
        router.add("GET", "/jobs/{job_id}", self.show_job)
        router.add("DELETE", "/jobs/{job_id}", self.stop_job)
        router.add("POST", "/jobs/{job_id}/settle", self.settle_job)
        router.add("POST", "/jobs/{job_id}/expire", self.expire_job)
        router.add("POST", "/mesh-deploy", self.mesh_deploy)
        router.add("POST", "/mesh-kill", self.mesh_kill)
        router.add("POST", "/tunnel", self.open_tunnel)

    async def bid(self, request: web.BaseRequest) -> web.Response:
        asked = await read_json(request, _Bid)
        bid = r.JobBid(asked.workload, amount("bid", asked.bid))
        return await created(self._node, request, "job_id", bid)

    async def show_job(self, request: web.BaseRequest, job_id: str) -> web.Response:
        return json_response(_shown(await self._node.job(hex_id("job_id", job_id))))

    async def list_jobs(self, request: web.BaseRequest) -> web.Response:
        return json_response([_shown(job) for job in await self._node.own_jobs()])

    async def stop_job(self, request: web.BaseRequest, job_id: str) -> web.Response:
        await self._host.stop(job_id.lower())
        return web.Response(status=204)

    async def settle_job(self, request: web.BaseRequest, job_id: str) -> web.Response:
        asked = await read_json(request, _Settlement)
        settlement = r.JobSettle(
            hex_id("job_id", job_id),
            amount("cost", asked.cost),
            hex_id("payer_sig", asked.payer_sig, 64),
        )
        return await self._on_open_job(request, settlement)

    async def expire_job(self, request: web.BaseRequest, job_id: str) -> web.Response:
        return await self._on_open_job(request, r.JobExpire(hex_id("job_id", job_id)))

    async def mesh_deploy(self, request: web.BaseRequest) -> web.Response:
        asked = await read_json(request, _Deployment)
        host = hex_id("node_id", asked.node_id)
        grant = fields.grant("grant", asked.grant)
        bid = r.JobBid(asked.workload, amount("bid", asked.bid), host, grant)
        job_id = await self._mesh.deploy(bid, fields.attempt(request, bid))
        return json_response({"job_id": job_id, "output": None})

    async def mesh_kill(self, request: web.BaseRequest) -> web.Response:
        asked = await read_json(request, _Kill)
        host, job = hex_id("node_id", asked.node_id), hex_id("job_id", asked.job_id)
        await self._mesh.kill(host, job, fields.grant("grant", asked.grant))
        return web.Response(status=204)

    async def open_tunnel(self, request: web.BaseRequest) -> web.Response:
        asked = await read_json(request, _Tunnel)
        host = hex_id("node_id", asked.node_id)
        grant = fields.grant("caps", asked.caps)
        url = fields.field("hint", base_url, asked.hint) if asked.hint else None
        if grant is None:
            raise Refusal(400, "caps: a tunnel needs a grant", reason="bad_field")
        port = await self._tunnels.open(asked.local_port, host, asked.remote_port, grant, url)
        return json_response(
            {"local_port": port, "remote_port": asked.remote_port, "node_id": host}
        )

    async def _on_open_job(
        self, request: web.BaseRequest, body: r.JobSettle | r.JobExpire
    ) -> web.Response:
        try:
            return await submitted(self._node, request, body)
        except r.Unknown:
            job = await self._node.job(body.job)
            raise r.Invalid(f"the job is over: {_shown(job)['status']}") from None
