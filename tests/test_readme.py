"""The README's path for a seller, block by block, from an installed wheel.

Only its outside addresses are changed, each to a real server on loopback.
"""

import asyncio
import json
import os
import re
import shutil
import signal
import site
import subprocess
import sys
from contextlib import suppress
from fractions import Fraction

import pytest
from aiohttp import web

from ce_gateway.testing import serving
from tests.support.llama import LlamaServer
from tests.support.pebble import Pebble
from tests.support.programs import ROOT, free_port, need
from tests.support.valkey import DURABLE, ValkeyServer
from tests.support.waiting import eventually

#: The README's name, and ours, which curl takes for loopback with no look-up.
EXAMPLE, NAME = "gpu.example.com", "gpu.localhost"


def step(title):
    """The blocks under one heading."""
    text = (ROOT / "README.md").read_text().partition(f"\n### {title}\n")[2]
    return re.findall(r"```\w+\n(.*?)```", re.split(r"\n#+ ", text)[0], re.DOTALL)


def swapped(text, outside, ours):
    assert outside in text
    return text.replace(outside, ours)


@pytest.fixture
def installed(tmp_path):
    """The folder of the command. Its dependencies are this environment's: nothing is fetched."""
    need("llama-server"), need("pebble"), need("valkey-server"), need("curl")
    python, home = sys.executable, tmp_path / "env"
    subprocess.run([python, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT)
    subprocess.check_call([python, "-m", "venv", "--without-pip", home])
    pip = python, "-m", "pip", "--python", home / "bin" / "python", "install", "--quiet"
    subprocess.check_call([*pip, "--no-index", "--no-deps", *tmp_path.glob("*.whl")])
    borrowed = [each for each in (*site.getsitepackages(), *sys.path) if "site-packages" in each]
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(borrowed))
    where = "import ce_gateway, ce_gateway_valkey as v; print(ce_gateway.__file__, v.__file__)"
    files = subprocess.check_output([home / "bin" / "python", "-c", where], cwd=home, text=True)
    assert files.count(str(home)) == 2
    return home / "bin"


class Machine:
    """A shell in an empty folder. Its curl trusts Pebble."""

    def __init__(self, folder, installed, pebble, stack):
        folder.mkdir()
        self.folder, self.port, self._stack = folder, free_port(), stack
        self.url = f"https://{NAME}:{self.port}"
        self.file, self._log = folder / "gateway.toml", folder / "log"
        self.env = os.environ | {
            "PATH": f"{installed}:{os.environ['PATH']}",
            "CURL_HOME": str(folder),
            "CE_GATEWAY_ADMIN__LISTEN": f"127.0.0.1:{free_port()}",
        }
        options = f'cacert "{pebble.root_file}"', 'noproxy "*"'
        (folder / ".curlrc").write_text("\n".join((*options, "fail-with-body", "silent")))

    def add(self, section):
        self.file.write_text(f"{self.file.read_text()}\n{section}")

    async def run(self, script):
        """Returns what it printed. A last line that ends in & goes on running."""
        script = script.replace(f"https://{EXAMPLE}", self.url)
        assert "example" not in script
        *lines, last = script.strip().splitlines()
        if last.endswith("&"):
            lines.append('echo "$KEY"')
        shell = await asyncio.create_subprocess_exec(
            *("bash", "-ec", "\n".join(lines if last.endswith("&") else [*lines, last])),
            cwd=self.folder,
            env=self.env,
            stdout=asyncio.subprocess.PIPE,
        )
        printed = (await shell.communicate())[0].decode()
        assert shell.returncode == 0, printed
        if last.endswith("&"):
            await self._serve(last.removesuffix("&"))
        return printed

    async def stop(self):
        self._gateway.send_signal(signal.SIGTERM)
        assert await self._gateway.wait() == 0

    async def balance(self):
        answer = await self.run(f'curl {self.url}/_ce/balance -H "Authorization: Bearer $KEY"')
        return Fraction(json.loads(answer)["balance_usd"])

    async def _serve(self, command):
        with self._log.open("wb") as log:
            self._gateway = gateway = await asyncio.create_subprocess_exec(
                "bash", "-c", f"exec {command}", cwd=self.folder, env=self.env, stderr=log
            )

        async def kill():
            with suppress(ProcessLookupError):
                gateway.kill()
            await gateway.wait()

        async def is_trusted():
            assert gateway.returncode is None, self._log.read_text()
            return await self.run(f"curl {self.url}/v1/models || true")

        self._stack.push_async_callback(kill)
        await eventually(is_trusted, within=90)


@pytest.mark.timeout(300)
async def test_from_a_running_server_to_two_replicas(installed, stack, http, tmp_path):
    llama, pebble = LlamaServer(tmp_path / "llama"), Pebble(tmp_path / "pebble", http)
    valkey = ValkeyServer(tmp_path / "valkey", *DURABLE, "--requirepass", "sesame")
    for server in (llama, pebble, valkey):
        stack.push_async_callback(server.kill)
        await server.start()
    notices, phone = [], web.Application()

    async def take_notice(request):
        notices.append(await request.text())
        return web.json_response({})

    phone.router.add_post("/{topic:.*}", take_notice)
    phone_url = (await stack.enter_async_context(serving(phone))).replace("http", "ntfy")
    first, second = (Machine(tmp_path / name, installed, pebble, stack) for name in ("a", "b"))

    (init,) = step("Describe your server")
    await first.run(swapped(init, "http://127.0.0.1:8080", llama.url))

    (https,) = step("Turn on HTTPS")
    written, count = re.subn(r"(?m)^\[orchestrator\]\n(.+\n)*", "", first.file.read_text())
    assert count == 1 and https.partition("[certificates]")[2].count("[") == 1
    first.file.write_text(written)
    first.add(
        swapped(swapped(https, EXAMPLE, NAME), "0.0.0.0:443", f"127.0.0.1:{first.port}")
        + f'directory_url = "{pebble.directory_url}"\nca_file = "{pebble.ca_file}"\n'
        + f'listen = "127.0.0.1:{pebble.http_port}"\nlisteners = ["orchestrator"]\n'
    )

    notify, try_it = step("Be told when it breaks")
    first.add(notify + 'delay = "1s"\nspacing = "1s"\n')
    await first.run(swapped(try_it, "ntfys://ntfy.example.com", phone_url))
    assert len(notices) == 1

    start, call = step("Make a paid call")
    first.env["KEY"] = second.env["KEY"] = (await first.run(start)).strip()
    printed = await first.run(call)
    assert json.JSONDecoder().raw_decode(printed)[0]["usage"]["completion_tokens"] > 0
    after_one_call = await first.balance()
    assert 4 < after_one_call < 5

    await llama.kill()
    await eventually(lambda: "Broken: app llm: no runner is up" in "".join(notices), within=60)
    await llama.start()
    await eventually(lambda: "Mended: app llm" in "".join(notices), within=60)
    assert first.env["KEY"] not in "".join(notices)

    (backup,) = step("Back it up")
    await first.run(backup)
    assert (first.folder / "first.backup").stat().st_size

    cluster, move = step("Grow to replicas")
    first.add(swapped(cluster, "valkey://10.0.0.2:6379", valkey.url))
    (first.folder / "valkey.password").write_text("sesame\n")
    await first.stop()
    await first.run(move)
    for name in ("gateway.toml", "valkey.password", "notify.urls"):
        shutil.copy(first.folder / name, second.folder)
    second.env["CE_GATEWAY_ORCHESTRATOR__LISTEN"] = f"127.0.0.1:{second.port}"
    second.env["CE_GATEWAY_CERTIFICATES__LISTEN"] = "127.0.0.1:0"
    await second.run(move.strip().splitlines()[-1])
    assert [await first.balance(), await second.balance()] == [after_one_call] * 2
    await second.run(call)
    assert await first.balance() == await second.balance() < after_one_call
    assert pebble.orders == 1
