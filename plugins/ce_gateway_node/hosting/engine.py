"""Containers, through the Docker Engine API. Nothing else in the node knows that API."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from json import dumps
from typing import Any

import aiodocker
import aiohttp

from ce_gateway_node.ledger.state import Job

log = logging.getLogger(__name__)

CALL_SECONDS = 60
PULL_SECONDS = 600
MAX_PROCESSES = 4096


class EngineDown(Exception):
    """The engine gave no answer, so nothing is known about the container."""


class EngineRefused(Exception):
    """The engine answered with an error."""


class Missing(EngineRefused):
    """The engine has no such container or image."""


@dataclass(frozen=True)
class Container:
    """A job's container, as the engine shows it."""

    id: str
    started: bool
    exited: bool = False
    #: So far, if it is still running.
    ran_ms: int = 0


class Engine:
    """A client of Docker or Podman, which sees only this node's containers."""

    def __init__(self, url: str, node: str, network: str, pull: bool) -> None:
        self._url = url
        self._docker = aiodocker.Docker(url)
        self._labels = {"ce.host": node, "ce.network": network}
        self._pull = pull
        self._runtime: str | None = None
        self._skew = timedelta()

    async def close(self) -> None:
        await self._docker.close()

    async def connect(self) -> None:
        """Check that the engine can enforce limits, and choose the runtime."""
        async with self._call(10):
            info, version = await self._docker.system.info(), await self._docker.version()
        # The engine dates containers by its own clock, which may be another machine's.
        self._skew = datetime.fromisoformat(info["SystemTime"]) - datetime.now(UTC)
        # Podman reports no CPU quota even where it enforces one.
        no_quota = info.get("CpuCfsQuota") is False and not _is_podman(version)
        if no_quota or info.get("MemoryLimit") is False:
            raise EngineRefused("the container engine cannot enforce CPU and memory limits")
        # Podman lists runtimes that are not installed, and ignores the one that is asked for.
        offered = not _is_podman(version) and "runsc" in (info.get("Runtimes") or ())
        self._runtime = "runsc" if offered else None
        runtime = self._runtime or str(info.get("DefaultRuntime") or "runc")
        if runtime.endswith("runsc"):
            log.info("jobs run under runsc (gVisor)")
        else:
            log.warning(
                "runsc (gVisor) is not available: jobs run under %s, on this kernel", runtime
            )

    async def jobs(self) -> list[str]:
        """The jobs for which this node has a container."""
        wanted = dumps({"label": [f"{name}={value}" for name, value in self._labels.items()]})
        async with self._call():
            found = await self._docker.containers.list(all="true", filters=wanted)
        labels = [each["Labels"] for each in found]
        return [each.get("ce.job_id", "") for each in labels if self._owns(each)]

    async def inspect(self, job_id: str) -> Container | None:
        try:
            async with self._call():
                shown = await self._docker.containers.container(self._name(job_id)).show()
        except Missing:
            return None
        if not self._owns(shown["Config"]["Labels"] or {}):
            return None
        state = shown["State"]
        if state["Status"] in ("created", "configured", "initialized"):
            return Container(shown["Id"], started=False)
        exited = state["Status"] in ("exited", "stopped", "dead")
        now = datetime.now(UTC) + self._skew
        until = datetime.fromisoformat(state["FinishedAt"]) if exited else now
        ran = until - datetime.fromisoformat(state["StartedAt"])
        return Container(shown["Id"], True, exited, max(0, round(ran.total_seconds() * 1000)))

    async def launch(self, job: Job) -> str:
        """Start the job's container, unless an earlier process did, and return its id."""
        container = await self.inspect(job.id)
        if container is None:
            await self._fetch(job.workload.image)
            async with self._call():
                made = await self._docker.containers.create(
                    self._definition(job), name=self._name(job.id)
                )
            container = Container(made.id, started=False)
        if not container.started:
            async with self._call():
                await self._docker.containers.container(container.id).start()
        return container.id

    async def wait(self, container: str) -> None:
        with suppress(Missing):
            async with self._call(None):
                await self._docker.containers.container(container).wait()

    async def remove(self, job_id: str) -> bool:
        found = await self.inspect(job_id)
        if found is None:
            return False
        container = self._docker.containers.container(found.id)
        # Podman's forced removal would first ask politely, for ten seconds.
        with suppress(EngineRefused):
            async with self._call():
                await container.kill(signal="SIGKILL")
        with suppress(Missing):
            async with self._call():
                await container.delete(force=True, v=True)
        return True

    async def _fetch(self, image: str) -> None:
        try:
            async with self._call():
                await self._docker.images.inspect(image)
        except Missing:
            if not self._pull:
                raise EngineRefused(
                    f"the host does not have {image}, and pulls no images"
                ) from None
            async with self._call(PULL_SECONDS):
                await self._docker.images.pull(image)

    def _definition(self, job: Job) -> dict[str, Any]:
        work = job.workload
        limits = {
            "NetworkMode": "none",
            "NanoCpus": work.cpu_cores * 10**9,
            "Memory": work.mem_mb << 20,
            "MemorySwap": work.mem_mb << 20,
            "PidsLimit": MAX_PROCESSES,
            "SecurityOpt": ["no-new-privileges"],
            # Nobody can read a job's output, and it would fill the host's disk.
            "LogConfig": {"Type": "none"},
        }
        return {
            "Image": work.image,
            **({"Cmd": work.cmd} if work.cmd else {}),
            "Env": [f"{name}={value}" for name, value in work.env or ()],
            "Labels": {**self._labels, "ce.job_id": job.id, "ce.payer": job.payer},
            "HostConfig": limits | ({"Runtime": self._runtime} if self._runtime else {}),
        }

    def _name(self, job_id: str) -> str:
        return f"ce-{self._labels['ce.host'][:12]}-{job_id}"

    def _owns(self, labels: dict[str, str]) -> bool:
        return self._labels.items() <= labels.items()

    @asynccontextmanager
    async def _call(self, seconds: float | None = CALL_SECONDS) -> AsyncIterator[None]:
        down = EngineDown(f"no container engine answers at {self._url}")
        try:
            async with asyncio.timeout(seconds):
                yield
        except aiodocker.DockerError as error:
            # aiodocker's own status for a failed connection.
            if error.status == 900:
                raise down from None
            raise (Missing if error.status == 404 else EngineRefused)(error.message) from None
        except (aiohttp.ClientError, OSError):
            raise down from None


def _is_podman(version: dict[str, Any]) -> bool:
    return any("Podman" in each.get("Name", "") for each in version.get("Components") or ())
