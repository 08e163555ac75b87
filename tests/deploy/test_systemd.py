"""config/ce-gateway.service, moved to a folder of the test's. systemd itself does not run."""

import asyncio
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.process import GatewayProcess, run_command, toml
from tests.support.programs import ROOT, free_port, need
from tests.support.waiting import eventually

PROGRAM = str(Path(sys.executable).with_name("ce-gateway"))


@pytest.fixture
def unit(tmp_path):
    text = (ROOT / "config" / "ce-gateway.service").read_text()
    text = text.replace("/usr/local/bin/ce-gateway", PROGRAM)
    (file := tmp_path / "ce-gateway.service").write_text(
        text.replace("/etc/ce-gateway", str(tmp_path / "etc"))
    )
    return file


def values(unit, name):
    return re.findall(rf"(?m)^{name}=(.*)", unit.read_text())


def analyze(*arguments):
    command = [need("systemd-analyze"), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_unit_passes_verify(unit):
    # A misspelt setting is only a warning, so silence is part of passing.
    result = analyze("verify", unit)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_unit_is_confined_and_may_still_bind_low_ports(unit):
    # systemd's scale is 0 to 100 here, and a unit with no confinement has 96.
    result = analyze("security", "--offline=true", "--threshold=20", unit)
    assert result.returncode == 0, result.stdout + result.stderr
    for name in ("AmbientCapabilities", "CapabilityBoundingSet"):
        assert values(unit, name) == ["CAP_NET_BIND_SERVICE"]


async def test_the_units_commands_and_the_operators_share_the_state_folder(unit, tmp_path, stack):
    settings = {
        "sidecar": {"app": "http://127.0.0.1:9", "price": "0.01", "unit": "fixed"},
        "orchestrator": {"listen": "127.0.0.1:0"},
        "admin": {"listen": f"127.0.0.1:{free_port()}"},
        "customers": {},
    }
    service = GatewayProcess(tmp_path / "etc", settings)
    (state := tmp_path / "state").mkdir(mode=0o700)
    (service.folder / "data").symlink_to(state)
    assert values(unit, "ExecStart") == [f"{PROGRAM} run --config {service.file}"]
    stack.push_async_callback(service.kill)
    await service.start()

    async def reload():
        lines = " && ".join(values(unit, "ExecReload"))
        shell = await asyncio.create_subprocess_shell(f"MAINPID={service.process.pid}; {lines}")
        return await shell.wait()

    for command in (("customer", "add", "Ada"), ("backup", state / "backup")):
        status, _, err = await run_command(*command, "--config", service.file)
        assert status == 0, err
    assert {"admin.token", "backup"} <= {file.name for file in state.iterdir()}

    service.file.write_text(toml(settings | {"lgo": {}}))
    assert await reload() != 0
    service.file.write_text(toml(settings | {"log": {"format": "json"}}))
    assert await reload() == 0
    await eventually(lambda: service.log.splitlines()[-1].startswith("{"))
    assert await service.kill(signal.SIGTERM) == 0
