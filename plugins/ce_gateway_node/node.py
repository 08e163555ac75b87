"""One member of a network: its follower, its signals, and whom it trusts."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ce_gateway_node import grants
from ce_gateway_node.grants import Denied, TargetHost, Use
from ce_gateway_node.ledger import signals
from ce_gateway_node.ledger.facts import Fact
from ce_gateway_node.ledger.records import (
    AnyBody,
    Capability,
    Entry,
    Invalid,
    JobBid,
    Signal,
    Unknown,
)
from ce_gateway_node.ledger.state import Job
from ce_gateway_node.machine import Machine, read_lines
from ce_gateway_node.replication import queries
from ce_gateway_node.replication.follower import Follower
from ce_gateway_node.replication.shared_log import LogUnavailable
from ce_gateway_node.settings import NodeSettings, node_id

log = logging.getLogger(__name__)

LISTED_CLOSED_JOBS = 1000


def read_roots(settings: NodeSettings, data_dir: Path) -> set[str]:
    """Raises ValueError."""
    path = data_dir / "roots"
    lines = read_lines(path)
    try:
        return {*settings.roots, *(node_id(line.lower()) for line in lines)}
    except ValueError as error:
        raise ValueError(f"{path}: {error}; write one on each line") from None


class Node:
    """This process's member of the network, which the API and the host act through."""

    def __init__(
        self, settings: NodeSettings, data_dir: Path, follower: Follower, machine: Machine
    ) -> None:
        self.settings = settings
        self.follower = follower
        self.machine = machine
        self.identity = follower.identity
        self.id = follower.identity.id
        self.state = follower.ledger.state
        self.database = follower.database
        self.submit = follower.submit
        self.tunnel_url: str | None = None
        self._data_dir = data_dir
        self._next_signal = 0
        self._jobs_changed = asyncio.Event()
        follower.observers.append(self._observe)

    async def job(self, job_id: str) -> Job:
        job = await self._find(job_id)
        if job is None:
            await self.follower.refresh()
            job = await self._find(job_id)
        if job is None:
            raise Unknown("no job has this id")
        return job

    async def own_jobs(self) -> list[Job]:
        """As payer or host, oldest first. One that closes during the read is listed once."""
        own = {j.position: j for j in self.state.jobs.values() if self.id in (j.payer, j.host)}
        closed = await self.database.read(partial(queries.own_closed_jobs, LISTED_CLOSED_JOBS))
        own |= {job.position: job for job in closed}
        return [own[position] for position in sorted(own)]

    def hosted(self) -> list[Job]:
        """The jobs that take up room here."""
        return [job for job in self.state.jobs.values() if job.host == self.id and job.under_way]

    async def insist(self, body: AnyBody) -> None:
        """Send a record until the log has judged it, for one that cannot count twice."""
        with suppress(Invalid):  # Another's record was first, or an earlier try landed.
            while True:
                with suppress(LogUnavailable):
                    await self.submit(body)
                    return
                await asyncio.sleep(1)

    async def until(self, holds: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for something to become true of the jobs."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not holds():
                    await self._jobs_changed.wait()
        return bool(holds())

    async def signal(
        self,
        capabilities: list[Capability],
        to: str | None = None,
        payload: bytes = b"",
        burn_tx: str | None = None,
    ) -> Signal:
        proof = None
        if burn_tx is not None:
            proof = await self.database.read(partial(queries.burn_proof, self.id, burn_tx))
            if proof is None:
                raise Invalid(
                    "burn_tx_id_hex must name a confirmed transfer, reward, bid, settlement, "
                    "heartbeat or bond that this node signed"
                )
        # Counted here too, since earlier signals may still be on their way to the log.
        nonce = max(self._next_signal, self.state.peers.view(self.id).next_signal)
        signal = Signal(to, capabilities, payload, proof, nonce, tunnel_url=self.tunnel_url)
        self._next_signal = nonce + 1
        await self.submit(signal := signals.with_signature(self.identity, signal))
        return signal

    async def announce(self) -> None:
        # The follower reports a log that is down, and the next announcement makes up for this one.
        with suppress(LogUnavailable, Invalid):
            await self.signal(self.machine.capabilities(len(self.hosted())))

    def authorize(self, use: Use, grant: str | None) -> None:
        """Raises `Denied`. The roots are read each time, so an edit takes effect at once."""
        try:
            roots = read_roots(self.settings, self._data_dir)
        except ValueError as error:
            log.error("%s", error)
            raise Denied("the host cannot read its roots") from None
        if use.caller in roots and use.ability != "tunnel":
            return
        if grant is None:
            raise Denied(f"{use.ability} needs a grant")
        now = self.follower.now_ms() // 1000
        target = TargetHost(self.id, self.machine.tags, roots, self.state.revoked, now)
        grants.authorize(grant, use, target)

    async def _find(self, job_id: str) -> Job | None:
        job = self.state.jobs.get(job_id)
        return job or await self.database.read(partial(queries.closed_job, job_id))

    def _observe(self, entry: Entry, facts: list[Fact]) -> None:
        body = entry.record.body
        if isinstance(body, JobBid) or hasattr(body, "job"):
            self._jobs_changed.set()
            self._jobs_changed.clear()
