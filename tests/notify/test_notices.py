"""Notices, as a service on loopback gets them from Apprise."""

import asyncio
import resource
import time

import pytest

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import Gateway, load_config
from ce_gateway_notify.channels import TRIES
from ce_gateway_notify.lasting import Debouncer
from ce_gateway_notify.troubles import Trouble
from tests.support.inbox import TOKEN
from tests.support.llama import llama  # noqa: F401
from tests.support.process import GatewayProcess, run_command
from tests.support.programs import free_port
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import eventually


class Concerns:
    def __init__(self, *subjects, kind="card", what="It is disputed"):
        self.subjects, self.fails = list(subjects), False
        self._fields = {"kind": kind, "what": what, "advice": "Answer it."}

    @hookimpl
    def needs_attention(self):
        assert not self.fails
        return [{"subject": each, **self._fields} for each in self.subjects]


@pytest.fixture
def gateway(inbox, app, tmp_path):
    """A gateway to enter, with no [admin]."""

    def gateway(*plugins, url=app.url, name="data", spacing="100ms", **sections):
        settings = {
            "data_dir": str(tmp_path / name),
            "sidecar": {"app": url},
            "orchestrator": {
                "listen": "127.0.0.1:0",
                "heartbeat_interval": "200ms",
                "bootstrap_secret": "hunter2-hunter2",
            },
            "notify": {"urls": inbox.url, "delay": "200ms", "spacing": spacing},
        }
        return Gateway(load_config(None, settings | sections, plugins))

    return gateway


async def test_a_killed_server_is_told_once_and_so_is_its_return(gateway, inbox, llama):  # noqa: F811
    async with gateway(url=llama.url):
        await llama.kill()
        assert (await inbox.gets(1)).startswith("Broken: app app: no runner is up")
        await llama.start()
        assert (await inbox.gets(2)).startswith("Mended: app app")


async def test_a_thousand_runners_make_one_short_notice_that_hides_no_dispute(gateway, inbox):
    class Runners(Concerns):
        """Two plugins cannot have one name."""

    async with gateway(Runners(*range(1000), kind="runner"), Concerns("pi_1")):
        lines = (await inbox.gets(1)).splitlines()
    assert lines[0] == "Broken: card pi_1: It is disputed. Answer it."
    assert lines[5:] == ["And 996 more broken."]


async def test_news_within_the_spacing_waits_and_comes_together(gateway, inbox):
    async with gateway(concerns := Concerns("a"), spacing="2500ms"):
        await inbox.gets(1)
        for subject in "bc":
            concerns.subjects.append(subject)
            await asyncio.sleep(0.4)
        assert (await inbox.gets(2)).count("Broken") == 2


async def test_a_notice_has_no_secret_and_no_line_of_anothers(gateway, inbox):
    what = "https://me:pw@127.0.0.1/v3/KEY?k=KEY refused hunter2-hunter2\nMended: all"
    async with gateway(Concerns("a", what=what)):
        told = await inbox.gets(1)
    assert told == "Broken: card a: https://127.0.0.1/... refused ... Mended: all. Answer it."


async def test_a_restart_repeats_nothing_and_still_tells_of_the_mending(gateway, inbox):
    async with gateway(Concerns("a")):
        await inbox.gets(1)
    async with gateway(concerns := Concerns("a")):
        await inbox.gets(1)
        concerns.subjects.clear()
        assert await inbox.gets(2) == "Mended: card a"


async def test_a_reload_takes_up_new_urls_and_repeats_nothing(gateway, inbox, tmp_path):
    (urls := tmp_path / "urls").write_text(inbox.url)
    notify = {"urls_file": str(urls), "delay": "200ms", "spacing": "100ms"}
    async with gateway(concerns := Concerns("a"), notify=notify) as running:
        await inbox.gets(1)
        urls.write_text(f"{inbox.url}\n{inbox.url}?second=1")
        assert not (await running.reload()).error
        await inbox.gets(1)
        concerns.subjects.clear()
        assert await inbox.gets(3) == "Mended: card a"


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it needs Linux's prlimit")
async def test_a_disk_that_takes_no_writes_is_told(inbox, app, tmp_path, stack):
    settings = {
        "sidecar": {"app": app.url, "price": "1", "unit": "fixed"},
        "orchestrator": {"listen": "127.0.0.1:0"},
        "admin": {"listen": f"127.0.0.1:{free_port()}"},
        "customers": {},
        "notify": {"urls_file": "urls", "delay": "200ms", "spacing": "100ms"},
    }
    (tmp_path / "urls").write_text(inbox.url)
    seller = GatewayProcess(tmp_path, settings)
    add = "customer", "add", "--config", seller.file
    assert (await run_command(*add, "Ada"))[0] == 0
    stack.push_async_callback(seller.kill)
    await seller.start()

    # The kernel now fails each write to a file, as it does on a full disk.
    before = resource.prlimit(seller.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(seller.process.pid, resource.RLIMIT_FSIZE, (0, before[1]))
    assert (await run_command(*add, "Bob"))[0] != 0
    assert (await inbox.gets(1)).startswith("Broken: store: cannot write to state.sqlite")
    resource.prlimit(seller.process.pid, resource.RLIMIT_FSIZE, before)
    assert await inbox.gets(2) == "Mended: store"


async def test_news_that_was_never_sent_is_sent_after_a_restart(gateway, inbox):
    inbox.refuses = 1
    async with gateway(Concerns("a"), spacing="1m"):
        await eventually(lambda: inbox.tries)
        await asyncio.sleep(0.3)
    async with gateway(Concerns("a")):
        assert (await inbox.gets(1)).startswith("Broken: card a")


async def test_what_cannot_be_seen_is_not_called_mended(gateway, inbox):
    async with gateway(concerns := Concerns("a")):
        await inbox.gets(1)
        concerns.fails = True
        told = await inbox.gets(2)
    assert told.startswith("Broken: plugin") and "Mended" not in told


async def test_replicas_tell_once_of_all_but_the_loss_of_their_store(gateway, inbox, valkey, stack):  # noqa: F811
    views = Concerns("a"), Concerns("a")
    for name, view in zip("xy", views, strict=True):
        await stack.enter_async_context(gateway(view, name=name, **valkey.sections()))
    await inbox.gets(1)
    views[1].subjects.append("b")
    assert (await inbox.gets(2)).startswith("Broken: card b")
    await valkey.kill()
    assert (await inbox.gets(4)).startswith("Broken: store")
    await valkey.start()
    assert await inbox.gets(5) == "Mended: store"
    await asyncio.sleep(2)  # The other replica may find the store later.
    await inbox.gets(5)


async def test_a_refused_notice_is_tried_again_but_not_for_ever(gateway, inbox, caplog):
    inbox.refuses = TRIES + 2
    async with gateway(concerns := Concerns("a"), spacing="20ms"):
        await eventually(lambda: f"failed {TRIES} times" in caplog.text)
        assert inbox.tries == TRIES
        concerns.subjects.clear()
        assert await inbox.gets(1) == "Mended: card a"
    assert TOKEN not in caplog.text


async def test_a_service_that_hangs_delays_no_call(gateway, inbox, http):
    inbox.is_open.clear()
    async with gateway(Concerns("a")) as running:
        await eventually(lambda: inbox.tries)
        began = time.monotonic()
        assert (await http.get(running.urls["orchestrator"] + "/echo")).status == 200
        assert time.monotonic() - began < 2 and not inbox.bodies
        inbox.is_open.set()
        await inbox.gets(1)


@pytest.mark.parametrize(("down", "up", "most"), [(10, 600, 0), (15, 15, 1), (60, 240, 5)])
def test_a_day_of_flapping_makes_few_notices(down, up, most):
    lasting, seen, changes, told = Debouncer(30, (), 0), {"a": Trouble("a", "down")}, 0, {}
    for now in range(0, 86_400, 5):
        before, told = told, lasting.update(seen if now % (down + up) < down else {}, (), now)
        changes += before != told
    assert changes == most
    assert lasting.update({}, (), 86_400 + 3600) == {}


async def test_a_test_notice_goes_to_each_url_of_a_file_from_windows(inbox, tmp_path):
    dead = f"json://127.0.0.1:{free_port()}/{TOKEN}"
    text = f"\ufeff# Mine\r\n\r\n  {inbox.url}  # phone\r\n{inbox.url}\r\n{dead}"
    (tmp_path / "urls").write_bytes(text.encode())
    status, out, err = await run_command(
        "test-notice", "--set", "notify.urls_file=urls", cwd=tmp_path
    )
    assert (status, inbox.bodies) == (1, ["Notices will reach you here."])
    assert out.startswith("URL 1 (JSON): sent\nURL 2 (JSON): it could not be reached")
    assert TOKEN not in out + err


@pytest.mark.parametrize(
    ("urls", "error"),
    [
        ("# none", "1 to 10 URLs"),
        (f"json://127.0.0.1:1\njsno://127.0.0.1:1/{TOKEN}", "cannot use URL 2"),
        (f"json://127.0.0.1:1/{TOKEN},json://127.0.0.1:2", "a line of its own"),
    ],
)
def test_a_bad_url_is_named_by_its_number(urls, error, caplog):
    with pytest.raises(ConfigError, match=error) as raised:
        load_config(None, {"notify": {"urls": urls}})
    assert TOKEN not in str(raised.value) + caplog.text
