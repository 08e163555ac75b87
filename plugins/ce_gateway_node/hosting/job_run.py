"""One claimed job, from its launch to its last bill."""

import asyncio
import logging
from contextlib import suppress

from ce_gateway_node.hosting.engine import Engine, EngineDown, EngineRefused
from ce_gateway_node.ledger.records import Heartbeat, Invalid, JobEnd, JobStart
from ce_gateway_node.ledger.rules import BlockFull
from ce_gateway_node.ledger.state import Job, Stage
from ce_gateway_node.node import Node
from ce_gateway_node.replication.shared_log import LogUnavailable

log = logging.getLogger(__name__)

NOT_HOSTING = "this node hosts no jobs: node.host_jobs is false"
#: The ledger bills from a start's record, so a job's time counts from there, up to this late.
START_GRACE_MS = 5000


class JobRun:
    """The task that sees one job through."""

    def __init__(self, node: Node, engine: Engine | None, job: Job) -> None:
        self._node = node
        self._job = job
        self.stopping = asyncio.Event()
        self.task = asyncio.create_task(self._persist(engine))

    async def _persist(self, engine: Engine | None) -> None:
        while True:
            try:
                await self._see_through(engine)
                return
            except (EngineDown, EngineRefused, LogUnavailable, Invalid) as error:
                log.debug("job %s will be tried again: %s", self._job.id, error)
            except Exception:
                log.exception("job %s will be tried again", self._job.id)
            await asyncio.sleep(1)

    async def _see_through(self, engine: Engine | None) -> None:
        """Safe to repeat from any point."""
        job, submit = self._job, self._node.submit
        if engine is None:
            if job.under_way:
                await submit(JobEnd(job.id, NOT_HOSTING))
            return
        if job.stage == Stage.CLAIMED:
            try:
                container = await engine.launch(job)
            except (EngineRefused, EngineDown) as error:
                await submit(JobEnd(job.id, str(error)[:512]))
            else:
                await self._report_start(engine, container)
        if job.stage == Stage.RUNNING:
            ran_ms = await self._supervise(engine)
            # First, so that no outage of the log keeps a container alive.
            await engine.remove(job.id)
            await self._report_end(ran_ms)
        else:
            await engine.remove(job.id)

    async def _report_start(self, engine: Engine, container: str) -> None:
        """The container is running already, so its time runs out even while the log is down."""
        limit = asyncio.create_task(self._remove_when_due(engine))
        try:
            await self._node.insist(JobStart(self._job.id, container))
        finally:
            limit.cancel()
            await asyncio.wait([limit])

    async def _remove_when_due(self, engine: Engine) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._job.workload.duration_secs):
                await self.stopping.wait()
        while True:
            with suppress(EngineDown, EngineRefused):
                await engine.remove(self._job.id)
                return
            await asyncio.sleep(1)

    async def _supervise(self, engine: Engine) -> int:
        """Bill until the container exits, is stopped or runs out of time. Returns its run time."""
        job, now_ms = self._job, self._node.follower.now_ms
        exited = asyncio.create_task(engine.wait(job.container or ""))
        ends = [exited, asyncio.create_task(self.stopping.wait())]
        try:
            while True:
                container = await engine.inspect(job.id)
                if container is None or container.exited:
                    return container.ran_ms if container else 0
                now = now_ms()
                began = min(job.started_ms, now - container.ran_ms + START_GRACE_MS)
                due = began + job.workload.duration_secs * 1000
                if self.stopping.is_set() or now >= due:
                    return max(0, now - began)
                if exited.done():
                    exited.result()
                    raise EngineDown("the engine stopped waiting for a running container")
                pause = min(self._node.settings.heartbeat_interval, (due - now) / 1000)
                done, _ = await asyncio.wait(
                    ends, timeout=pause, return_when=asyncio.FIRST_COMPLETED
                )
                if not done and (left_ms := due - now_ms()) > 0:
                    with suppress(LogUnavailable, BlockFull, TimeoutError):
                        async with asyncio.timeout(left_ms / 1000):
                            await self._bill(now_ms() - job.started_ms)
        finally:
            for end in ends:
                end.cancel()
            await asyncio.gather(*ends, return_exceptions=True)

    async def _report_end(self, ran_ms: int) -> None:
        while self._job.stage == Stage.RUNNING:
            try:
                await self._bill(ran_ms)
                await self._node.submit(JobEnd(self._job.id))
            except (LogUnavailable, BlockFull):
                await asyncio.sleep(1)

    async def _bill(self, ran_ms: int) -> None:
        if self._job.deployed:
            try:
                await self._node.submit(Heartbeat(self._job.id, ran_ms))
            except BlockFull:
                raise
            except Invalid:
                pass  # Nothing is due.
