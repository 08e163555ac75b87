"""Runs scripts from tests/sdk/scripts under the official Livepeer SDK's own Python."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import pytest

from tests.support.programs import ROOT, TOOLS, need


class Script:
    """The script gets its arguments as one JSON value in argv, and prints a JSON value a line."""

    def __init__(self, process):
        self.process = process

    async def next(self, within=90):
        line = await asyncio.wait_for(self.process.stdout.readline(), within)
        assert line, "the SDK script ended early; see its stderr"
        return json.loads(line)

    def proceed(self):
        """Give a line to a script that waits on stdin."""
        self.process.stdin.write(b"\n")


@asynccontextmanager
async def sdk_script(name, **arguments):
    python = need("python", TOOLS / "sdk" / "bin")
    if not (TOOLS / "sdk" / "installed").exists():
        pytest.skip(
            "the Livepeer SDK is not installed; `make test` installs it, given Python 3.12+"
        )
    pipe = asyncio.subprocess.PIPE
    script = ROOT / "tests" / "sdk" / "scripts" / f"{name}.py"
    process = await asyncio.create_subprocess_exec(
        python, "-u", script, json.dumps(arguments), stdin=pipe, stdout=pipe
    )
    try:
        yield Script(process)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
