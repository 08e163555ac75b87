"""A real llama-server on loopback, with SmolLM2-135M-Instruct. Import the fixture to use it."""

import asyncio
from contextlib import suppress

import aiohttp
import pytest

from tests.support.programs import TOOLS, free_port, need
from tests.support.waiting import eventually

MODEL = "smollm2"
WEIGHTS = TOOLS / "models" / "smollm2.gguf"


class LlamaServer:
    """`start` again after `kill` brings it back at the same URL. `options` are its flags."""

    def __init__(self, folder, *options, alias=MODEL):
        self._program = need("llama-server")
        if not WEIGHTS.exists():
            pytest.skip("the model is not installed; run .ci/install.d/llm.sh")
        folder.mkdir(exist_ok=True)
        self._log, self._options = folder / "log", ("--alias", alias, *options)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = None

    async def start(self):
        with self._log.open("ab") as log:
            self.process = await asyncio.create_subprocess_exec(
                *("setpriv", "--pdeathsig=KILL", self._program, "--offline", "--no-webui"),
                *("--model", WEIGHTS, "--host", "127.0.0.1"),
                # One thread, since its threads spin while they wait for a core that others use.
                *("--port", str(self.port), "--ctx-size", "2048", "--threads", "1"),
                *map(str, self._options),
                stdout=log,
                stderr=log,
            )
        async with aiohttp.ClientSession() as http:

            async def is_ready():
                assert self.process.returncode is None, self._log.read_text()
                with suppress(aiohttp.ClientError):
                    async with http.get(f"{self.url}/health") as response:
                        return response.ok

            await eventually(is_ready, within=60)
        return self

    async def kill(self):
        if self.process is not None:
            with suppress(ProcessLookupError):
                self.process.kill()
            await self.process.wait()

    async def restart(self):
        await self.kill()
        return await self.start()


@pytest.fixture
async def llama(stack, tmp_path):
    server = LlamaServer(tmp_path / "llama")
    stack.push_async_callback(server.kill)
    return await server.start()
