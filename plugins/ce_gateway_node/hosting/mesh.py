"""Deploying and killing on a chosen host. Requests and replies travel through the log."""

import asyncio
from contextlib import suppress

from ce_gateway import Refusal
from ce_gateway_node.grants import Denied, Use
from ce_gateway_node.hosting.host import Host
from ce_gateway_node.ledger.facts import Fact
from ce_gateway_node.ledger.records import (
    Attempt,
    Entry,
    Invalid,
    JobBid,
    JobWithdraw,
    Kill,
    KillReply,
)
from ce_gateway_node.node import Node
from ce_gateway_node.replication.shared_log import LogUnavailable

MAX_KILLS = 256


def _rejected(why: str) -> Refusal:
    return Refusal(502, f"the host refused: {why}", reason="host_refused")


def _unanswered() -> Refusal:
    return Refusal(504, "the host did not answer within node.mesh_timeout", reason="mesh_timeout")


class Mesh:
    """Both ends of deployments and kills: asking a host, and answering as one."""

    def __init__(self, node: Node, host: Host) -> None:
        self._node = node
        self._host = host
        self._timeout = node.settings.mesh_timeout
        self._answering: set[asyncio.Task[None]] = set()
        node.follower.observers.append(self._observe)

    async def close(self) -> None:
        for task in self._answering:
            task.cancel()
        await asyncio.gather(*self._answering, return_exceptions=True)

    async def deploy(self, bid: JobBid, attempt: Attempt | None) -> str:
        node = self._node
        job = await node.job(await node.submit(bid, attempt))
        if not await node.until(lambda: not job.waiting, self._timeout):
            # If the host starts it first, the withdrawal is refused, and the deployment stands.
            with suppress(Invalid):
                await node.submit(JobWithdraw(job.id))
        if job.container is not None:
            return job.id
        raise _rejected(job.failure) if job.failure and not job.withdrawn else _unanswered()

    async def withdraw_unanswered(self) -> None:
        """Unlock deployments whose caller left, or whose process died, before any answer."""
        node = self._node
        sent_by = node.follower.now_ms() - self._timeout * 1000
        for job in list(node.state.jobs.values()):
            if job.payer == node.id and job.deployed and job.waiting and job.created_ms < sent_by:
                with suppress(Invalid, LogUnavailable):
                    await node.submit(JobWithdraw(job.id))

    async def kill(self, host: str, job: str, grant: str | None) -> None:
        request = Kill(host, job, round(self._timeout * 1000), grant)
        replies: dict[str, str | None] = {}
        replied = asyncio.Event()

        # The reply can be read in the same batch as the request, before we know the request's id.
        def collect(entry: Entry, facts: list[Fact]) -> None:
            if isinstance(reply := entry.record.body, KillReply) and entry.record.signer == host:
                replies[reply.request] = reply.refusal
                replied.set()

        self._node.follower.observers.append(collect)
        try:
            asked = await self._node.submit(request)
            async with asyncio.timeout(self._timeout):
                while asked not in replies:
                    replied.clear()
                    await replied.wait()
        except TimeoutError:
            raise _unanswered() from None
        finally:
            self._node.follower.observers.remove(collect)
        if (refusal := replies[asked]) is not None:
            raise _rejected(refusal)

    def _observe(self, entry: Entry, facts: list[Fact]) -> None:
        kill, node = entry.record.body, self._node
        if not isinstance(kill, Kill) or kill.host != node.id:
            return
        wanted = node.follower.now_ms() <= entry.time_ms + kill.timeout_ms
        if wanted and len(self._answering) < MAX_KILLS:
            task = asyncio.create_task(self._answer(entry, kill))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def _answer(self, entry: Entry, kill: Kill) -> None:
        refusal = None
        try:
            self._node.authorize(Use(entry.record.signer, "kill"), kill.grant)
            await self._host.stop(kill.job)
        except (Denied, Refusal) as error:
            refusal = str(error)[:512]
        with suppress(LogUnavailable):
            await self._node.submit(KillReply(entry.id, refusal))
