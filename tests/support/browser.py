"""Debian's Chromium, and programs in the apps' own environment."""

import asyncio
import json
import os
from contextlib import asynccontextmanager, suppress

from ce_gateway_console.command import link
from tests.support.programs import ROOT, TOOLS, need

QUIET = {
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": str(ROOT / "tests" / "support" / "pages"),
    "PYTHONDONTWRITEBYTECODE": "",
}


@asynccontextmanager
async def running(*arguments, env=None, **options):
    python = need("python3", TOOLS / "apps" / "bin", only_there=True)
    process = await asyncio.create_subprocess_exec(
        python, *map(str, arguments), env=os.environ | QUIET | (env or {}), **options
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def script(file, *arguments):
    """Run it to its end, and return the JSON that it prints."""
    pipe = asyncio.subprocess.PIPE
    async with running(file, *arguments, stdout=pipe, stderr=pipe) as process:
        out, errors = await process.communicate()
    assert process.returncode == 0, errors.decode()[:1500] + errors.decode()[-1500:]
    return json.loads(out)


async def in_browser(file, *arguments):
    need("chromium")
    return await script(file, *arguments)


async def attend(gateway, *steps):
    """In the console, deal with what needs a person. Returns the heading and the result."""
    file = ROOT / "tests" / "support" / "pages" / "attend.py"
    return await in_browser(file, link(gateway.config, gateway.urls["admin"]), *steps)
