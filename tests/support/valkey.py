"""A real Valkey on loopback. Import the fixtures that you need into a conftest."""

import asyncio
from contextlib import suppress

import pytest
from valkey.asyncio import Valkey
from valkey.exceptions import AuthenticationError, ValkeyError

from tests.support.programs import free_port, need
from tests.support.waiting import eventually

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


class ValkeyServer:
    """`start` again after `kill` brings it back, with the same port and files."""

    def __init__(self, folder, *options):
        folder.mkdir(exist_ok=True)
        self.folder, self.options = folder, options
        self.port = free_port()
        self.url = f"valkey://127.0.0.1:{self.port}"
        self.process = None

    def sections(self, **settings):
        # A loaded machine must not look like an outage.
        lossy = {} if "always" in self.options else {"allow_lost_payments": True}
        return {"cluster": {"url": self.url, "timeout": "10s", **lossy, **settings}}

    async def start(self):
        self.process = await asyncio.create_subprocess_exec(
            *(need("valkey-server"), "--bind", "127.0.0.1", "--port", str(self.port)),
            *("--dir", self.folder, "--save", "", "--logfile", "log", *map(str, self.options)),
        )

        async def answers():
            assert self.process.returncode is None, (self.folder / "log").read_text()
            try:
                return await self.command("PING")
            except ValkeyError as error:
                return isinstance(error, AuthenticationError)

        await eventually(answers, within=30)
        return self

    async def kill(self):
        if self.process is not None:
            with suppress(ProcessLookupError):
                self.process.kill()
            await self.process.wait()

    async def command(self, *words):
        async with Valkey(host="127.0.0.1", port=self.port) as client:
            return await client.execute_command(*words)


@pytest.fixture
async def valkey(stack, tmp_path):
    server = ValkeyServer(tmp_path / "valkey", *DURABLE)
    stack.push_async_callback(server.kill)
    return await server.start()


@pytest.fixture(params=["local", "valkey"])
async def store_sections(request, stack, tmp_path):
    """Runs a test once on each store."""
    if request.param == "local":
        return {}
    server = ValkeyServer(tmp_path / "valkey")
    stack.push_async_callback(server.kill)
    return (await server.start()).sections()
