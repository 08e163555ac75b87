"""The tutorial's own commands, in a shell. A comment is part of what the line above prints."""

import asyncio
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.programs import ROOT, free_port, need

FILES = {"toml": "gateway.toml", "python": "plugins/no_listing.py"}
#: A reader waits for a server to start.
WAIT = "until curl -so /dev/null http://127.0.0.1:{}/discovery; do sleep 0.2; done"


def as_a_script(page):
    lines, waits = ["set -e"], iter((9000, 8935))
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language in FILES:
            lines.append(f"cat > {FILES[language]} <<'END'\n{block}END")
            continue
        for line in block.splitlines():
            if line.startswith("# "):
                lines[-1] += f" | tee -a printed > last\ngrep -qF '{line[2:]}' last"
            else:
                lines += [line, WAIT.format(next(waits))] if line.endswith("&") else [line]
    return "\n".join(lines)


async def test_the_tutorial_does_what_it_says(tmp_path):
    need("curl")
    app, public, admin = (str(free_port()) for _ in range(3))
    script = as_a_script((ROOT / "docs" / "tutorial.md").read_text())
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "CE_GATEWAY_ORCHESTRATOR__LISTEN": f"127.0.0.1:{public}",
        "CE_GATEWAY_ADMIN__LISTEN": f"127.0.0.1:{admin}",
    }
    script = re.sub("9000|8935", lambda port: app if port[0] == "9000" else public, script)
    shell = await asyncio.create_subprocess_exec(
        "bash", "-xc", script, cwd=tmp_path, env=env, start_new_session=True
    )
    try:
        assert (await shell.wait(), script.count("grep -qF")) == (0, 7)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
