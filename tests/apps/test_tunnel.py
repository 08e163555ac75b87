"""The manual's recipe for a GPU behind NAT, on OpenSSH over loopback."""

import asyncio
import getpass
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.manual import blocks
from tests.support.programs import free_port, need
from tests.support.waiting import eventually


@pytest.fixture
def run(stack):
    async def run(*command):
        async def kill():
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

        process = await asyncio.create_subprocess_exec(*map(str, command), stdin=subprocess.DEVNULL)
        stack.push_async_callback(kill)
        return process

    return run


@pytest.fixture
async def tunnel(run, stack):
    """Gives the socket's URL, and a function that opens the tunnel to a port."""
    sshd, ssh, keygen = need("sshd"), need("ssh"), need("ssh-keygen")
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # A socket's path is short.
    user, port = getpass.getuser(), free_port()
    for name in ("host", "client"):
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (shown,) = blocks("docs/fleet.md", "sshd_config")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile {folder}/pid\n"
        f"AuthorizedKeysFile {folder}/client.pub\nStrictModes no\nUsePAM yes\n"
        + shown.replace("User tunnel", f"User {user}")
    )
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # Its service would have made this.
    await run(sshd, "-D", "-f", folder / "sshd_config", "-E", folder / "log")
    await eventually((folder / "pid").exists)
    (command,) = blocks("docs/fleet.md", "sh")
    command = command.replace("/srv/tunnels", str(folder))
    command = command.replace("tunnel@gpu.example", f"{user}@127.0.0.1")
    ours = ["-F", "none", "-p", port, "-i", folder / "client", "-o", "IdentityAgent=none"]
    ours += ["-o", f"UserKnownHostsFile={folder}/known", "-o", "BatchMode=yes"]

    def open_to(app_port):
        return run(ssh, *ours, *shlex.split(command.replace("8080", str(app_port)))[1:])

    return f"unix://{folder}/box2.sock", open_to


async def test_a_dropped_tunnel_fails_over_and_rejoins(front, boxes, tunnel):
    (url, open_to), (near, far) = tunnel, await boxes("ab")
    quick = {"heartbeat_interval": "200ms"}
    runners = [{"id": "b", "url": url, "capacity": 1}, near.listed()]
    chat = await front(runners, orchestrator=quick, health_url="/health")
    ssh = await open_to(far.port)
    await chat.becomes("b", "ready")
    call = chat.send("/hold")
    await eventually(lambda: far.held)

    ssh.kill()
    await eventually(lambda: near.held)
    near.let_go()
    assert (await call).said == "a"
    assert await chat.served_by(3, method="POST") == {"a": 3}
    assert not (await chat.runner("b"))["ready"]

    await open_to(far.port)
    await chat.becomes("b", "ready")
    assert await chat.served_by(4, method="POST") == {"a": 2, "b": 2}
