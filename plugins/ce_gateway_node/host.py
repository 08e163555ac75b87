"""Runs jobs. It acts on the ledger's present state, never on a record, so replay starts nothing
and a restart picks up the containers that the last process left running.
"""

import asyncio
import logging
import time
from contextlib import suppress

from ce_gateway import Refusal
from ce_gateway_node import jobs
from ce_gateway_node.books import Fact
from ce_gateway_node.engine import Engine, EngineDown, EngineRefused
from ce_gateway_node.grants import Denied, Use
from ce_gateway_node.ledger import BlockFull
from ce_gateway_node.log import LogUnavailable
from ce_gateway_node.node import Node
from ce_gateway_node.records import Entry, Heartbeat, Invalid, JobBid, JobClaim, JobEnd, JobStart
from ce_gateway_node.state import Job, Stage

log = logging.getLogger(__name__)

NOT_HOSTING = "this node hosts no jobs: node.host_jobs is false"
CHECK_SECONDS = 5
_UNDER_WAY = (Stage.CLAIMED, Stage.RUNNING)


class Host:
    def __init__(self, node: Node) -> None:
        self._node = node
        settings, network = node.settings, node.state.chain.network
        self._engine = None
        if settings.host_jobs:
            self._engine = Engine(settings.engine, node.id, network, settings.pull_images)
        #: Why it takes no jobs.
        self.fault: str | None = "starting" if settings.host_jobs else NOT_HOSTING
        self._runs: dict[str, asyncio.Task[None]] = {}
        self._stops: dict[str, asyncio.Event] = {}
        self._woken = asyncio.Event()
        node.journal.observers.append(self._observe)

    async def close(self) -> None:
        runs = list(self._runs.values())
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
            present, fault = await self._engine.jobs(), None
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
                    await self._insist(answer)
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
        self._stops[found[0].id].set()
        await asyncio.wait([run], timeout=60)
        if not run.done():
            raise Refusal(503, "the container is still being stopped", reason="no_engine")

    async def _reaches(self, job: Job) -> bool:
        """A busy engine can fail its check, and must still have its containers stopped."""
        with suppress(EngineDown, EngineRefused):
            if self._engine:
                await self._engine.inspect(job.id)
                return True
        return False

    async def _insist(self, answer: JobClaim | JobEnd) -> None:
        """A claim of unknown fate may yet take up room, so no other is made until it is known."""
        with suppress(Invalid):  # Another host was first, or an earlier try landed.
            while True:
                with suppress(LogUnavailable):
                    await self._node.submit(answer)
                    return
                await asyncio.sleep(1)

    def _observe(self, entry: Entry, facts: list[Fact]) -> None:
        body = entry.record.body
        if isinstance(body, JobBid | JobClaim):
            self._woken.set()
        elif (job_id := getattr(body, "job", "")) in self._stops and not self._under_way(job_id):
            self._stops[job_id].set()

    def _under_way(self, job_id: str) -> bool:
        job = self._node.state.jobs.get(job_id)
        return job is not None and job.stage in _UNDER_WAY

    def _room(self) -> tuple[int, int]:
        """Free cores and MiB."""
        machine, taken = self._node.machine, [job.workload for job in self._node.hosted()]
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
        if jobs.expired(node.journal.books, job):
            return "the bid has expired"
        if work.cpu_cores > cores or work.mem_mb > memory:
            return f"the host has room for {cores} cores and {memory} MiB"
        return None

    def _adopt(self, job: Job) -> asyncio.Task[None]:
        if job.id not in self._runs:
            self._stops[job.id] = asyncio.Event()
            self._runs[job.id] = asyncio.create_task(self._run(job))
        return self._runs[job.id]

    async def _run(self, job: Job) -> None:
        try:
            while True:
                try:
                    await self._see_through(job)
                    return
                except (EngineDown, EngineRefused, LogUnavailable, Invalid) as error:
                    log.debug("job %s will be tried again: %s", job.id, error)
                except Exception:
                    log.exception("job %s will be tried again", job.id)
                await asyncio.sleep(1)
        finally:
            del self._runs[job.id], self._stops[job.id]
            self._woken.set()

    async def _see_through(self, job: Job) -> None:
        """Safe to repeat from any point."""
        engine, submit = self._engine, self._node.submit
        if engine is None:
            if job.stage in _UNDER_WAY:
                await submit(JobEnd(job.id, NOT_HOSTING))
            return
        if job.stage == Stage.CLAIMED:
            try:
                container = await engine.launch(job)
            except (EngineRefused, EngineDown) as error:
                await submit(JobEnd(job.id, str(error)[:512]))
            else:
                await self._report_start(engine, job, container)
        if job.stage == Stage.RUNNING:
            ran_ms = await self._supervise(engine, job)
            # First, so that no outage of the log keeps a container alive.
            await engine.remove(job.id)
            await self._report_end(job, ran_ms)
        else:
            await engine.remove(job.id)

    async def _report_start(self, engine: Engine, job: Job, container: str) -> None:
        """The container is running already, so its time runs out even while the log is down."""
        due = time.monotonic() + job.workload.duration_secs
        with suppress(Invalid):  # Withdrawn meanwhile, or an earlier try landed.
            while True:
                with suppress(LogUnavailable):
                    await self._node.submit(JobStart(job.id, container))
                    return
                if self._stops[job.id].is_set() or time.monotonic() >= due:
                    with suppress(EngineDown, EngineRefused):
                        await engine.remove(job.id)
                await asyncio.sleep(1)

    async def _supervise(self, engine: Engine, job: Job) -> int:
        """Bill until the container exits, is stopped or runs out of time. Returns its run time."""
        node, stop = self._node, self._stops[job.id]
        whole = job.workload.duration_secs * 1000
        exited = asyncio.create_task(engine.wait(job.container or ""))
        ends = [exited, asyncio.create_task(stop.wait())]
        try:
            while True:
                container = await engine.inspect(job.id)
                elapsed = max(0, node.journal.now_ms() - job.started_ms)
                if container is None or container.ran_ms is not None:
                    return (container and container.ran_ms) or 0
                if stop.is_set() or elapsed >= whole:
                    return elapsed
                if exited.done():
                    exited.result()
                    raise EngineDown("the engine stopped waiting for a running container")
                pause = min(node.settings.heartbeat_interval, (whole - elapsed) / 1000)
                done, _ = await asyncio.wait(
                    ends, timeout=pause, return_when=asyncio.FIRST_COMPLETED
                )
                left = (job.started_ms + whole - node.journal.now_ms()) / 1000
                if not done and left > 0:
                    with suppress(LogUnavailable, BlockFull, TimeoutError):
                        async with asyncio.timeout(left):
                            await self._bill(job, node.journal.now_ms() - job.started_ms)
        finally:
            for end in ends:
                end.cancel()
            await asyncio.gather(*ends, return_exceptions=True)

    async def _report_end(self, job: Job, ran_ms: int) -> None:
        while job.stage == Stage.RUNNING:
            try:
                await self._bill(job, ran_ms)
                await self._node.submit(JobEnd(job.id))
            except (LogUnavailable, BlockFull):
                await asyncio.sleep(1)

    async def _bill(self, job: Job, ran_ms: int) -> None:
        if job.deployed:
            try:
                await self._node.submit(Heartbeat(job.id, ran_ms))
            except BlockFull:
                raise
            except Invalid:
                pass  # Nothing is due.
