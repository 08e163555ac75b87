"""A podman service of the tests' own, with one image made from the local busybox."""

import os
import re
import shutil
import signal
import socket
import subprocess
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import aiodocker
import pytest

from tests.support.programs import need
from tests.support.waiting import eventually

IMAGE = "localhost/busybox:test"
# Podman's own ulimits fail where hard limits cannot be raised, and crun refuses hybrid cgroups.
_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""


class Podman:
    def __init__(self, runtime="runc"):
        podman, self._busybox, _ = need("podman"), need("busybox"), need(runtime)
        # Short, because a socket's path is.
        self.folder = folder = Path(tempfile.mkdtemp(prefix="ce-pod-"))
        (folder / "containers.conf").write_text(_CONF)
        self._env = os.environ | {"CONTAINERS_CONF": str(folder / "containers.conf")}
        self._command = [podman, f"--runtime={runtime}"]
        self._command += [f"--{name}={folder / name}" for name in ("root", "runroot", "tmpdir")]
        if runtime == "runsc":
            self._command.append("--runtime-flag=network=none")
        self.url = f"unix://{folder}/api.sock"
        #: [node] settings for a host on this engine.
        self.hosting = {"host_jobs": True, "engine": self.url, "pull_images": False}
        self._service = None

    def run(self, *arguments):
        done = subprocess.run(
            [*self._command, *arguments],
            cwd=self.folder,
            env=self._env,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def client(self):
        return aiodocker.Docker(self.url)

    async def containers(self, job_id):
        """What the engine says of each container of a job."""
        async with self.client() as docker:
            while True:
                try:
                    every = await docker.containers.list(all="true")
                    return [await c.show() for c in every if c["Labels"].get("ce.job_id") == job_id]
                except aiodocker.DockerError as error:
                    # The node may remove one while it is being listed or shown.
                    if not re.search("no such container|been removed", str(error)):
                        raise

    async def gone(self, job_id):
        """Wait until the job has no container."""

        async def removed():
            return not await self.containers(job_id)

        await eventually(removed, within=30)

    def start(self):
        self._service = subprocess.Popen(
            [*self._command, "system", "service", "--time=0", self.url],
            cwd=self.folder,  # conmon leaves a file named "oom" where it runs.
            env=self._env,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        deadline = time.monotonic() + 60
        while True:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(self.url.removeprefix("unix://")) == 0:
                    return
            assert self._service.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)

    def stop(self):
        if self._service is not None:
            self._service.send_signal(signal.SIGKILL)
            self._service.wait()
            (self.folder / "api.sock").unlink(missing_ok=True)

    def __enter__(self):
        with tarfile.open(self.folder / "image.tar", "w", dereference=True) as tar:
            tar.add(self._busybox, "bin/busybox")
            for applet in subprocess.check_output([self._busybox, "--list"], text=True).split():
                if applet != "busybox":
                    link = tarfile.TarInfo(f"bin/{applet}")
                    link.type, link.linkname = tarfile.SYMTYPE, "busybox"
                    tar.addfile(link)
        changes = ("--change", "ENV PATH=/bin", "--change", 'CMD ["/bin/true"]')
        self.run("import", *changes, str(self.folder / "image.tar"), IMAGE)
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        with suppress(AssertionError):
            self.run("rm", "--all", "--force", "--time=0")
        subprocess.run(["umount", self.folder / "root" / "overlay"], capture_output=True)
        shutil.rmtree(self.folder, ignore_errors=True)


@pytest.fixture(scope="session")
def podman():
    with Podman() as service:
        yield service
