import asyncio
import signal
import subprocess
import sys
import tomllib

import aiohttp
import click
import pytest
from aiohttp import web

from ce_gateway.cli.main import main
from ce_gateway_tickets.keystore import write_keystore
from ce_gateway_tickets.protocol.keys import Key
from tests.support.process import run_command
from tests.support.programs import EXAMPLES, free_port
from tests.support.waiting import eventually

FREE = ("--listen", "127.0.0.1:0")


async def test_the_demo_checks_what_it_shows_and_leaves_nothing(tmp_path):
    of_a_real_gateway = {"CE_GATEWAY_ADMIN__LISTEN": f"127.0.0.1:{free_port()}"}
    status, out, err = await run_command("demo", cwd=tmp_path, env=of_a_real_gateway)
    assert (status, err, list(tmp_path.iterdir())) == (0, "", []), out
    free = ("JSON call", "SSE", "WebSocket", "Trickle", "refusal")
    paid = ("Paid through the signer", "Winner redeemed", "No more payments", "Channel closed")
    assert [step for step in (*free, *paid, "Everything worked") if step not in out] == []


async def test_a_sidecar_keeps_three_paths_and_gives_the_app_the_rest(spawn, app, http):
    plugin = EXAMPLES / "redact_sse.py"
    process = await spawn(
        {},
        "--app",
        app.url,
        *FREE,
        "--capacity",
        1,
        "--plugin",
        plugin,
        "--set",
        "sidecar.max_wait=0",
    )
    url = process.urls["orchestrator"]
    for path in ("/", "/apps/app/app", "/metrics", "/discovery/more", "/_cell"):
        assert (await (await http.get(url + path)).json())["path"] == path
    (entry,) = await (await http.get(f"{url}/discovery")).json()
    assert entry["address"] == f"{url}/_ce"
    assert (await (await http.get(entry["runners"][0]["url"] + "/x")).json())["path"] == "/x"
    assert (await http.post(f"{url}/refresh-payment")).status == 404
    assert await (await http.get(f"{url}/events?data=a@b.example")).text() == "data: [email]\n\n"
    async with http.get(f"{url}/events"):
        assert (await http.get(url)).status == 429
    assert not list(process.folder.glob("data/*.sqlite"))


async def test_an_app_that_is_down_is_named_in_the_log_once(spawn, http):
    address = f"127.0.0.1:{free_port()}"
    process = await spawn({}, "--app", f"http://{address}", *FREE)
    assert [(await http.get(process.urls["orchestrator"])).status for _ in range(3)] == [503] * 3
    assert process.log.count(f"cannot reach {address}: Connection refused") == 1


async def test_a_keystore_without_its_password_file_names_that_setting(tmp_path):
    write_keystore(tmp_path / "key.json", Key.generate(), "hunter2", light=True)
    (tmp_path / "gateway.toml").write_text(
        '[chain]\nnetwork = "dev"\n[tickets]\nkeystore_file = "key.json"'
    )
    status, _, err = await run_command("run", "--config", "gateway.toml", cwd=tmp_path)
    assert (status, "tickets.keystore_password_file is not set" in err) == (2, True)


async def test_start_up_faults_are_one_line_with_no_traceback(tmp_path, app):
    (tmp_path / "bad.py").write_text("1 / 0")
    for arguments, message in (
        (["--app", app.url, "--listen", app.address], "orchestrator.listen: cannot listen on"),
        (["--app", "localhost:9000"], "sidecar.app: must be an absolute http(s) URL"),
        (["--app", app.url, "--price", "cheap"], "sidecar.price: must be a decimal"),
        (["--app", app.url, "--plugin", "bad.py"], "ZeroDivisionError"),
        (["--config", "none.toml"], "cannot read none.toml"),
        (["--app", app.url, *FREE, "--price", "1"], 'needs a unit: "fixed" for each call, or'),
        (["--app", app.url, "--price", "1", "--unit", "hour"], "no payment rail is on to collect"),
        ([], "nothing to run: give --app URL, or --config FILE"),
    ):
        status, _, err = await run_command("run", *arguments, cwd=tmp_path)
        assert (status, err.count("\n"), message in err) == (2, 1, True), err


async def test_check_prints_the_settings_without_secrets(tmp_path):
    file = tmp_path / "gateway.toml"
    file.write_text(
        '[sidecar]\napp = "http://user:hunter2@127.0.0.1:9/v1?key=hunter2"\nprice = 0.1\n'
        'unit = "hour"\n[chain]\nnetwork = "dev"\n[tickets]'
    )
    env = {"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": "hunter2"}
    status, out, _ = await run_command("check", "--config", file, env=env)
    shown = tomllib.loads(out)
    assert (status, "hunter2" in out, shown["sidecar"]["price"]) == (0, False, "0.1")
    assert shown["orchestrator"]["session_idle_timeout"] == "600s"
    file.write_text("[sidecar]")
    assert (await run_command("check", "--config", file))[0] == 2


async def test_plugins_are_listed_with_their_hooks():
    _, out, _ = await run_command("plugins", "--plugin", EXAMPLES / "rate_limit.py")
    assert out.startswith("rate_limit (") and "(ce_gateway_destinations): destination_policy" in out


def test_absent_sections_import_nothing_heavy():
    script = (
        "import sys; from ce_gateway.cli import main; from ce_gateway.gateway import load_config;"
        "load_config(None, {'sidecar': {'app': 'http://127.0.0.1:9'}}); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {"web3", "eth_account", "eth_keys", "aiokafka", "aiodocker", "valkey", "nacl", "rich"}
    assert "ce_gateway_notify" in loaded and "apprise" not in loaded
    heavy |= {"acme", "cryptography", "josepy", "requests"}
    assert "ce_gateway_tickets" in loaded and not heavy.intersection(loaded)


async def test_plugins_run_with_the_garbage_collector_on(tmp_path):
    (plugin := tmp_path / "collector.py").write_text(
        "import gc\nfrom ce_gateway import hookimpl\nprint('collecting:', gc.isenabled())\n"
        "@hookimpl\ndef response(flow): ...\n"
    )
    status, out, _ = await run_command("plugins", "--plugin", plugin)
    assert (status, out.splitlines()[0]) == (0, "collecting: True")


async def test_sigterm_finishes_open_calls_and_refuses_new_ones(spawn, app, http):
    finish = asyncio.Event()

    async def slow(request):
        await finish.wait()
        return web.Response(text="done")

    app.handlers["/slow"] = slow
    process = await spawn({"shutdown_timeout": "10m"}, "--app", app.url, *FREE)
    url = process.urls["orchestrator"]
    call = asyncio.ensure_future(http.get(f"{url}/slow"))
    await eventually(lambda: app.open_requests)
    exited = asyncio.create_task(process.kill(signal.SIGTERM))
    await eventually(lambda: "draining" in process.log)
    assert (await http.get(url)).status == 503
    assert (await http.get(f"{process.urls['admin']}/readyz")).status == 503
    finish.set()
    assert (await (await call).text(), await exited) == ("done", 0)


async def test_sigterm_cuts_a_stream_at_the_deadline(spawn, app, http):
    process = await spawn({"shutdown_timeout": "200ms"}, "--app", app.url, *FREE)
    stream = await http.get(f"{process.urls['orchestrator']}/events")
    assert await process.kill(signal.SIGTERM) == 0
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    assert "ended: shutdown" in process.log and "Traceback" not in process.log


async def test_any_setting_is_a_flag_and_check_takes_those_of_run(tmp_path):
    status, out, err = await run_command(
        *("check", "--app", "http://127.0.0.1:9", "--api-port", "1234"),
        *("--set", "log.level=DEBUG", "--set", "shutdown_timeout = 1s"),
        *("--set", 'proxy.trusted_proxies=["10.0.0.0/8"]'),
        cwd=tmp_path,
    )
    shown = tomllib.loads(out)
    assert (status, shown["log"]["level"], shown["shutdown_timeout"]) == (0, "debug", "1s"), err
    assert (shown["proxy"]["trusted_proxies"], shown["node"]["api_port"]) == (["10.0.0.0/8"], 1234)
    for setting, message in (("log.levle=debug", 'did you mean "level"'), ("log", "KEY=VALUE")):
        status, _, err = await run_command("check", "--set", setting)
        assert (status, message in err) == (2, True), err


async def test_other_commands_pass_over_the_section_of_a_plugin_that_they_lack(spawn, app):
    sections = {"admin": {"listen": f"127.0.0.1:{free_port()}"}, "api_keys": {}}
    flags = ("--app", app.url, *FREE, "--plugin", EXAMPLES / "api_keys.py")
    process = await spawn(sections, *flags, env={"CE_GATEWAY_API_KEYS__KEYS": "key"})
    status, out, err = await run_command("status", "--config", process.file)
    assert (status, "ready" in out) == (0, True), err
    assert (await run_command("check", "--config", process.file))[0] == 2


def helps(command=main, parent=None):
    """Each command, with its help on a terminal of 80 columns."""
    context = click.Context(command, parent, command.name, terminal_width=78)
    yield command, command.get_help(context)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from helps(command.get_command(context, name), context)


def test_help_explains_every_flag_and_cuts_no_summary_short():
    for command, text in helps():
        flags = [each for each in command.params if isinstance(each, click.Option)]
        assert [flag.name for flag in flags if not flag.help] == [], text
        assert "...\n" not in text.partition("Commands:")[2] + "\n", text


def test_only_runs_help_lists_the_flags_that_describe_an_app():
    assert [command.name for command, text in helps() if "  --unit hour" in text] == ["run"]


async def test_a_bad_flag_is_not_blamed_on_the_file(tmp_path):
    (tmp_path / "gateway.toml").write_text('[sidecar]\napp = "http://127.0.0.1:9000"\n')
    arguments = ("earnings", "--config", "gateway.toml", "--app", "chat")
    status, _, err = await run_command(*arguments, cwd=tmp_path)
    assert (status, err.startswith("error: on the command line: sidecar.app: ")) == (2, True)
