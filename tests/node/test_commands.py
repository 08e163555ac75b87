import asyncio
import os
import pty
import time
from contextlib import suppress

import pytest
import trustme
from click.testing import CliRunner

from ce_gateway import ConfigError
from ce_gateway.gateway import load_config
from ce_gateway_node import grants
from ce_gateway_node.commands import node as group
from ce_gateway_node.identity import ensure_identity, read_identity
from ce_gateway_node.settings import NodeSettings
from tests.support.node import CREDIT
from tests.support.process import COMMAND, run_command, toml


def written(folder, **node):
    folder.mkdir(exist_ok=True)
    (file := folder / "gateway.toml").write_text(toml({"data_dir": str(folder), "node": node}))
    return file


async def command(node, *arguments):
    file = written(node.data_dir, listen=node.url.removeprefix("http://"))
    return await asyncio.to_thread(CliRunner().invoke, group, [*arguments, "--config", str(file)])


async def at_terminal(*arguments, typed):
    """Run a command on a pseudo-terminal, answering each prompt. Returns the status and screen."""
    ours, theirs = pty.openpty()
    process = await asyncio.create_subprocess_exec(
        *COMMAND,
        *map(str, arguments),
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
    )
    os.close(theirs)

    def converse():
        screen, answers = b"", list(typed)
        with suppress(OSError):
            while data := os.read(ours, 4096):
                screen += data
                if answers and screen.endswith(b": "):
                    os.write(ours, answers.pop(0).encode() + b"\n")
        os.close(ours)
        return screen.decode()

    screen = await asyncio.to_thread(converse)
    return await process.wait(), screen


def test_the_section_is_complete_with_an_api_port_alone():
    settings = load_config(None, {"node": {"api_port": 9}}).section(NodeSettings)
    assert (str(settings.listen), settings.host_jobs) == ("127.0.0.1:9", False)
    usual = load_config(None, {"node": {}}).section(NodeSettings)
    assert (usual.listen.port, usual.burn_bps, usual.block_interval) == (8844, 100, 10)
    assert (usual.keep_alive_interval, usual.announce_interval) == (15, 60)


@pytest.mark.parametrize(
    ("wrong", "advice"),
    [
        ({"log": "kafka://127.0.0.1:9092"}, "TOPIC"),
        ({"log": "redis://127.0.0.1/0"}, "must be a file"),
        ({"block_interval": "1ms"}, "10ms"),
        ({"burn_bps": 10_001}, "burn_bps"),
        ({"roots": ["abc"]}, "64 hex digits"),
        ({"engine": "/run/docker.sock"}, "unix://"),
        ({"engine": "tcp://127.0.0.1:99999"}, "unix://"),
        ({"engine": "tcp://[]@/"}, "unix://"),
        ({"engine": "tcp://:2375"}, "unix://"),
        ({"tunnel": {"listen": "0.0.0.0:1"}}, "set url"),
    ],
)
def test_a_bad_setting_says_what_to_change(wrong, advice):
    with pytest.raises(ConfigError, match=advice):
        load_config(None, {"node": wrong})


async def test_a_grant_is_issued_and_passed_on_but_not_widened(payer, peer):
    limits = (
        "--can",
        "deploy",
        "--can",
        "Kill",
        "--tag",
        "gpu",
        "--expires",
        "1h",
        "--max-cpu",
        "4",
    )
    root = (await command(payer, "grant", peer.id, *limits, "--nonce", "9")).stdout
    onward = ("grant", "ab" * 32, "--can", "deploy", "--parent", root)
    token = (await command(peer, *onward, "--max-cpu", "2")).stdout
    target = grants.TargetHost(payer.id, ["gpu"], (), (), int(time.time()))
    grants.authorize(token, grants.Use("ab" * 32, "deploy", cpu_cores=2), target)
    first, last = (link for link, _ in grants.parse(token))
    assert (first.nonce, last.max_cpu, last.not_after) == (9, 2, first.not_after)
    assert 3000 < first.not_after - time.time() <= 3600
    for node, more, why in [
        (peer, ("--max-cpu", "5"), "widen the parent's max_cpu"),
        (payer, (), "another node"),
        (peer, ("--expires", "soon"), "duration with a unit"),
    ]:
        refused = await command(node, *onward, *more)
        assert (refused.exit_code, why in refused.stderr) == (2, True)


async def test_a_grant_for_tunnels_names_its_ports(payer, peer):
    asked = ("grant", peer.id, "--can", "tunnel")
    refused = await command(payer, *asked)
    assert (refused.exit_code, refused.stdout, "--port" in refused.stderr) == (2, "", True)
    root = (await command(payer, *asked, "--port", "22", "--port", "80")).stdout
    onward = await command(peer, "grant", "ab" * 32, "--can", "tunnel", "--parent", root)
    assert [list(link.ports) for link, _ in grants.parse(onward.stdout)] == [[22, 80]] * 2


async def test_bond_unbond_and_expire_go_through_the_running_node(still, payer):
    assert (await command(payer, "id")).stdout == f"{payer.id}\n"
    assert len((await command(payer, "bond", str(CREDIT))).stdout.strip()) == 64
    assert await payer.amount("bond") == CREDIT
    assert (await command(payer, "unbond")).exit_code == 0
    assert "already due" in (await command(payer, "unbond")).stderr
    assert "whole number" in (await command(payer, "bond", "1.5")).stderr

    work = {"image": "a", "cpu_cores": 1, "mem_mb": 8, "duration_secs": 1, "bid": 5}
    job = (await payer.post("/jobs/bid", work))["job_id"]
    assert "no host has taken" in (await command(payer, "cosign", job, "--cost", "1")).stderr
    assert "until height" in (await command(payer, "expire", job)).stderr
    await still.seal(1441)
    assert (await command(payer, "expire", job)).exit_code == 0
    assert await payer.amount("free") == 99 * CREDIT


async def test_a_command_reaches_a_node_that_serves_tls(still, tmp_path):
    issued = trustme.CA().issue_cert("node.example")
    issued.private_key_and_cert_chain_pem.write_to_path(tmp_path / "node.pem")
    tls = {"tls_cert_file": str(tmp_path / "node.pem")}
    node = await still.node(**tls)
    file = written(node.data_dir, listen=node.url.removeprefix("https://"), **tls)
    result = await asyncio.to_thread(CliRunner().invoke, group, ["unbond", "--config", str(file)])
    assert "has no bond" in result.stderr


async def test_the_key_is_backed_up_and_restored_at_a_terminal_only(tmp_path):
    old, new = written(tmp_path / "old"), written(tmp_path / "new")
    identity, replaced = ensure_identity(old.parent), ensure_identity(new.parent)
    seed = identity.key.seed.hex()
    code, out, err = await run_command("node", "key", "backup", "--config", old, stdin=b"y\n")
    assert (code, seed in out + err, "terminal" in err) == (2, False, True)
    piped = CliRunner().invoke(group, ["key", "restore", "--config", str(new)], f"{seed}\ny\n")
    assert "terminal" in str(piped.exception)

    code, screen = await at_terminal("node", "key", "backup", "--config", old, typed=["y"])
    assert (code, seed in screen) == (0, True)
    typed = [f" {seed[:32].upper()} {seed[32:]}", "y"]
    code, screen = await at_terminal("node", "key", "restore", "--config", new, typed=typed)
    assert (code, seed[32:] in screen) == (0, False)
    assert read_identity(new.parent).id == identity.id
    (kept,) = (new.parent / "identity").glob("replaced-*")
    assert kept.read_bytes() == replaced.key.seed
