"""The gateway as a process of its own."""

import asyncio
import json
import os
import re
import signal
import sys
from contextlib import suppress

from tests.support.waiting import eventually

COMMAND = (sys.executable, "-m", "ce_gateway")


def toml(value, top=True):
    if isinstance(value, dict):
        pairs = [f"{json.dumps(key)} = {toml(item, False)}" for key, item in value.items()]
        return "\n".join(pairs) + "\n" if top else "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(toml(item, False) for item in value) + "]"
    return json.dumps(value, default=str)


async def run_command(*arguments, cwd=None, env=None, stdin=b""):
    """Run `ce-gateway` to its end. Returns the exit status, stdout and stderr."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *COMMAND,
        *map(str, arguments),
        cwd=cwd,
        env=os.environ | (env or {}),
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
    )
    try:
        out, err = await asyncio.wait_for(process.communicate(stdin), 90)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    return process.returncode, out.decode(), err.decode()


class GatewayProcess:
    """`start` again after `kill` is a restart on the same `data_dir`. Secrets go in `env`."""

    def __init__(self, folder, settings, arguments=(), env=None):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.file = folder / "gateway.toml"
        self.file.write_text(toml({"admin": {"listen": "127.0.0.1:0"}, **settings}))
        self.process = None
        self._arguments = arguments
        self._env = env or {}
        self._log = folder / "log"

    @property
    def log(self):
        return self._log.read_text()

    async def start(self, descriptors=None):
        cap = ("prlimit", f"--nofile={descriptors}") if descriptors else ()
        with self._log.open("ab") as log:
            earlier = len(self.log)
            self.process = await asyncio.create_subprocess_exec(
                *cap,
                *COMMAND,
                *("run", "--config", str(self.file), *map(str, self._arguments)),
                env=os.environ | self._env,
                stdout=log,
                stderr=log,
            )

        def ready():
            assert self.process.returncode is None, self.log
            return "the gateway is ready" in self.log[earlier:]

        await eventually(ready, within=60)
        self.urls = dict(re.findall(r'(\w+) is listening on ([^\s"]+)', self.log[earlier:]))

    async def kill(self, number=signal.SIGKILL):
        if self.process is not None:
            with suppress(ProcessLookupError):
                self.process.send_signal(number)
            return await self.process.wait()
