"""The manual's backup and restore commands, run as they are written."""

import asyncio
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

from tests.support.manual import blocks
from tests.support.orchestrator import BOOTSTRAP, Orchestrator
from tests.support.programs import free_port, need


def valkey_client():
    """Valkey and Redis both install one under this name, beside the server."""
    return Path(need("valkey-server")).resolve().with_name("redis-cli")


async def run_script(script, folder):
    shell = await asyncio.create_subprocess_exec("sh", "-ec", script, cwd=folder)
    assert await shell.wait() == 0


async def two_sessions_around(back_up, spawn, http, app, sections):
    """A stopped gateway, with one session from before the backup and one from after."""
    settings = {"listen": f"127.0.0.1:{free_port()}", "runner_grants": ["127.0.0.1"]}
    env = {"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": BOOTSTRAP}
    process = await spawn({"orchestrator": settings, **sections}, env=env)
    orchestrator = Orchestrator(process.urls, http, app)
    await orchestrator.register(capacity=2)
    before = await orchestrator.reserve()
    await back_up(process)
    after = await orchestrator.reserve()
    await process.kill(signal.SIGKILL)
    return process, (before, after)


def test_a_backup_brings_a_balance_back_once_the_operator_agrees(tmp_path):
    def run(script):
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        options = {"cwd": tmp_path, "env": env, "input": "", "capture_output": True, "text": True}
        return subprocess.run(["sh", "-ec", script], **options)

    def balance():
        listed = json.loads(run("ce-gateway customer list --json --config gateway.toml").stdout)
        return listed["customers"][0]["balance_usd"]

    back_up, restore = blocks("docs/state.md", "sh")[:2]
    (tmp_path / "gateway.toml").write_text(blocks("docs/customers.md", "toml")[0])
    run("ce-gateway customer add Ada --credit 5 --config gateway.toml")
    assert run(back_up).returncode == 0
    run("ce-gateway customer credit Ada 2 --config gateway.toml")
    assert (run(restore).returncode, balance()) == (1, "7")
    assert (run(f"{restore.strip()} --yes").returncode, balance()) == (0, "5")


async def test_a_restored_file_has_what_was_backed_up_and_no_more(spawn, http, app):
    need("sqlite3")
    back_up, restore = blocks("docs/state.md", "sh")[2:4]
    process, sessions = await two_sessions_around(
        lambda process: run_script(back_up, process.folder), spawn, http, app, {}
    )
    await run_script(restore, process.folder)
    await process.start()
    assert [(await session.get()).status for session in sessions] == [200, 404]
    assert stat.S_IMODE((process.folder / "backup.sqlite").stat().st_mode) == 0o600


async def test_a_restored_valkey_has_the_same_after_another_restart(spawn, http, app, valkey):
    back_up, restore = blocks("docs/state.md", "sh")[4:]
    back_up = back_up.replace("valkey-cli", f"{valkey_client()} -p {valkey.port}")
    await valkey.command("CONFIG", "SET", "repl-diskless-sync-delay", 0)
    process, sessions = await two_sessions_around(
        lambda _: run_script(back_up, valkey.folder), spawn, http, app, valkey.sections()
    )
    await valkey.kill()
    await run_script(restore, valkey.folder)
    await valkey.start()
    await valkey.kill()
    await valkey.start()
    await process.start()
    assert [(await session.get()).status for session in sessions] == [200, 404]
