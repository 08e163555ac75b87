"""Chooses the jobs that run here. It acts on the ledger's present state, never on a record, so
replay starts nothing and a restart picks up the containers that the last process left running.
"""

import asyncio
import logging
from contextlib import suppress

from ce_gateway import Refusal
from ce_gateway_node.grants import Denied, Use
from ce_gateway_node.hosting.engine import Engine, EngineDown, EngineRefused
from ce_gateway_node.hosting.job_run import NOT_HOSTING, JobRun
from ce_gateway_node.ledger import jobs
from ce_gateway_node.ledger.facts import Fact
from ce_gateway_node.ledger.records import Entry, JobBid, JobClaim, JobEnd
from ce_gateway_node.ledger.state import Job, Stage
from ce_gateway_node.node import Node

log = logging.getLogger(__name__)

CHECK_SECONDS = 5


class Host:
    """This node's part as the host of others' jobs."""

    def __init__(self, node: Node) -> None:
        self._node = node
        settings, network = node.settings, node.state.chain.network
        self._engine = None
        if settings.host_jobs:
            self._engine = Engine(settings.engine, node.id, network, settings.pull_images)
        #: Why it takes no jobs.
        self.fault: str | None = "starting" if settings.host_jobs else NOT_HOSTING
        self._runs: dict[str, JobRun] = {}
        self._woken = asyncio.Event()
        node.follower.observers.append(self._observe)

    async def close(self) -> None:
        runs = [run.task for run in self._runs.values()]
        for run in runs:
            run.cancel()
        await asyncio.gather(*runs, return_exceptions=True)
        if self._engine:
            await self._engine.close()

    async def check_engine(self) -> None:
        """Notice the engine come and go, and remove containers whose jobs are over."""
        if self._engine is None:
            return
        try:
            if self.fault:
                await self._engine.connect()
            present = await self._engine.jobs()
            fault = None
        except (EngineDown, EngineRefused) as error:
            present, fault = [], f"this node hosts no jobs: {error}; check node.engine"
        if fault != self.fault:
            self.fault, self._node.machine.has_engine = fault, fault is None
            self._woken.set()
            if fault:
                log.warning("%s", fault)
        for job_id in present:
            if job_id not in self._runs and not self._under_way(job_id):
                with suppress(EngineDown, EngineRefused):
                    await self._engine.remove(job_id)

    async def work(self) -> None:
        node = self._node
        while True:
            self._woken.clear()
            for job in node.hosted():
                self._adopt(job)
            room = self._room()
            for job in list(node.state.jobs.values()):
                if answer := self._answer(job, *room):
                    # A claim of unknown fate may yet take up room, so the next one waits.
                    await node.insist(answer)
                    room = self._room()
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS):
                    await self._woken.wait()

    async def stop(self, wanted: str) -> None:
        """Remove a container that this node started, by job id or container id."""
        found = [
            job
            for job in self._node.hosted()
            if wanted == job.id or (len(wanted) >= 12 and (job.container or "").startswith(wanted))
        ]
        if len(found) != 1:
            raise Refusal(404, "this node runs no such job or container", reason="unknown")
        if self.fault and not await self._reaches(found[0]):
            raise Refusal(503, self.fault or "the engine did not answer", reason="no_engine")
        if not self._under_way(found[0].id):
            return
        run = self._adopt(found[0])
        run.stopping.set()
        await asyncio.wait([run.task], timeout=60)
        if not run.task.done():
            raise Refusal(503, "the container is still being stopped", reason="no_engine")

    async def _reaches(self, job: Job) -> bool:
        """A busy engine can fail its check, and must still have its containers stopped."""
        with suppress(EngineDown, EngineRefused):
            if self._engine:
                await self._engine.inspect(job.id)
                return True
        return False

    def _observe(self, entry: Entry, facts: list[Fact]) -> None:
        body = entry.record.body
        if isinstance(body, JobBid | JobClaim):
            self._woken.set()
        elif (job_id := getattr(body, "job", "")) in self._runs and not self._under_way(job_id):
            self._runs[job_id].stopping.set()

    def _under_way(self, job_id: str) -> bool:
        job = self._node.state.jobs.get(job_id)
        return job is not None and job.under_way

    def _room(self) -> tuple[int, int]:
        """Free cores and MiB."""
        machine = self._node.machine
        taken = [job.workload for job in self._node.hosted()]
        cores = machine.cpu_cores - sum(each.cpu_cores for each in taken)
        return cores, machine.mem_mb - sum(each.mem_mb for each in taken)

    def _answer(self, job: Job, cores: int, memory: int) -> JobClaim | JobEnd | None:
        me = self._node.id
        if job.stage != Stage.PENDING or job.payer == me or job.host not in (None, me):
            return None
        refusal = self._refusal(job, cores, memory)
        if refusal is None:
            return JobClaim(job.id)
        return JobEnd(job.id, refusal[:512]) if job.deployed else None

    def _refusal(self, job: Job, cores: int, memory: int) -> str | None:
        node, work = self._node, job.workload
        if job.deployed:
            try:
                use = Use(job.payer, "deploy", work.cpu_cores, work.mem_mb, job.bid)
                node.authorize(use, job.grant)
            except Denied as denial:
                return str(denial)
        if self.fault:
            return self.fault
        if jobs.expired(node.follower.ledger, job):
            return "the bid has expired"
        if work.cpu_cores > cores or work.mem_mb > memory:
            return f"the host has room for {cores} cores and {memory} MiB"
        return None

    def _adopt(self, job: Job) -> JobRun:
        def finished(_: object) -> None:
            del self._runs[job.id]
            self._woken.set()

        if job.id not in self._runs:
            run = self._runs[job.id] = JobRun(self._node, self._engine, job)
            run.task.add_done_callback(finished)
        return self._runs[job.id]
