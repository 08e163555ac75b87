"""A real Ollama on loopback, with the model that llama-server's tests use. It pulls nothing."""

import asyncio
import os
import signal
from contextlib import suppress

import aiohttp
import pytest

from tests.support.llama import MODEL, WEIGHTS
from tests.support.programs import free_port, need
from tests.support.waiting import eventually


class Ollama:
    def __init__(self, folder):
        self._program = need("ollama")
        if not WEIGHTS.exists():
            pytest.skip("the model is not installed; run .ci/install.d/llm.sh")
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self.url = f"http://127.0.0.1:{free_port()}"
        self.process = None

    async def start(self):
        log = self._folder / "log"
        with log.open("ab") as file:
            self.process = await self._spawn(
                self.url, "serve", stdout=file, stderr=file, start_new_session=True
            )
        async with aiohttp.ClientSession() as http:

            async def is_ready():
                assert self.process.returncode is None, log.read_text()
                with suppress(aiohttp.ClientError):
                    async with http.get(f"{self.url}/api/version") as response:
                        return response.ok

            await eventually(is_ready, within=60)
        # One thread, since its threads spin while they wait for a core that others use.
        (recipe := self._folder / "Modelfile").write_text(f"FROM {WEIGHTS}\nPARAMETER num_thread 1")
        status, output = await self.command(self.url, "create", MODEL, "--file", recipe)
        assert status == 0, output
        return self

    async def command(self, url, *arguments):
        """Runs the `ollama` client against `url`. Returns its status, and its output or error."""
        pipe = asyncio.subprocess.PIPE
        process = await self._spawn(url, *arguments, stdout=pipe, stderr=pipe)
        output, error = await process.communicate()
        return process.returncode, (error if process.returncode else output).decode()

    async def kill(self):
        if self.process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # Its model runs in a child.
            await self.process.wait()

    def _spawn(self, url, *arguments, **options):
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._folder),
            "OLLAMA_HOST": url,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_CONTEXT_LENGTH": "2048",
        }
        return asyncio.create_subprocess_exec(
            *("setpriv", "--pdeathsig=KILL", self._program, *arguments),
            stdin=asyncio.subprocess.DEVNULL,
            env=environment,
            **options,
        )


@pytest.fixture
async def ollama(stack, tmp_path):
    server = Ollama(tmp_path / "ollama")
    stack.push_async_callback(server.kill)
    return await server.start()
