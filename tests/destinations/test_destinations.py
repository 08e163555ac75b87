"""Denied addresses are tested on the policy's decision, or on our own loopback servers."""

import pytest
from yarl import URL

from ce_gateway import Destination, hookimpl
from ce_gateway.addresses.destination import Grant, parse_ip
from ce_gateway_destinations import destination_policy

PRIVATE = (
    "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.169.254 172.31.255.255 192.0.0.8 192.0.2.1 "
    "192.88.99.1 192.168.1.1 198.19.0.1 198.51.100.1 203.0.113.1 224.0.0.1 255.255.255.255 "
    ":: ::1 fe80::1 fd00::1 ff02::1 64:ff9b::a00:1 2001::1 2001:db8::1 2002:a00:1:: ::ffff:10.0.0.1"
)


def allowed(ip, *grants, port=80):
    parsed = tuple(map(Grant.parse, grants))
    return destination_policy(Destination("runner", ip, parse_ip(ip), port, parsed))


def test_public_addresses_need_no_grant_and_all_others_do():
    assert [ip for ip in PRIVATE.split() if allowed(ip)] == []
    assert all(
        map(allowed, ["8.8.8.8", "172.32.0.1", "100.128.0.1", "2606:4700::1", "::ffff:1.1.1.1"])
    )


def test_a_grant_is_an_ip_an_ip_and_port_or_a_network():
    assert allowed("10.0.0.1", "10.0.0.1") and allowed("10.0.9.9", " 10.0.0.0/16 ")
    assert allowed("::1", "[::1]:80") and allowed("::ffff:10.0.0.1", "10.0.0.1:80")
    assert not allowed("10.0.0.1", "10.0.0.1:81", "10.0.0.2", "10.1.0.0/16", "::/0")


@pytest.mark.parametrize("text", ["localhost", "localhost:80", "http://10.0.0.1", "10.0.0.1:0", ""])
def test_anything_else_is_no_grant(text):
    with pytest.raises(ValueError, match="not an IP"):
        Grant.parse(text)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
async def test_an_ungranted_runner_registers_but_is_never_dialled(orchestrator, app, caplog, host):
    orch = await orchestrator(runner_grants=[])
    await orch.register(mode="single-shot", runner_url=app.url.replace("127.0.0.1", host))
    assert ((await orch.call()).status, app.requests) == (502, [])
    assert "orchestrator.runner_grants" in caplog.text and 'add "' in caplog.text


async def test_no_grant_reaches_our_own_listeners(orchestrator, caplog):
    orch = await orchestrator(runner_grants=["0.0.0.0/0"])
    for number, url in enumerate((orch.admin_url, orch.url, URL(orch.url).with_host("0.0.0.0"))):
        await orch.register(runner_id=f"r{number}", mode="single-shot", runner_url=str(url))
        assert (await orch.call("/healthz", f"r{number}")).status == 502
    assert "own listener" in caplog.text


class Says:
    def __init__(self, verdict):
        self.verdict = verdict

    @hookimpl
    async def destination_policy(self, destination):
        return self.verdict(destination)


@pytest.mark.parametrize(
    ("verdict", "grants", "disable", "status"),
    [
        (lambda destination: destination.purpose == "runner", [], [], 200),
        (lambda destination: False, ["127.0.0.1"], [], 502),
        (lambda destination: None, ["127.0.0.1"], [], 200),
        (lambda destination: None, ["127.0.0.1"], ["destinations"], 502),
        (lambda destination: 1 / 0, ["127.0.0.1"], [], 502),
        (lambda destination: "no", [], [], 502),
    ],
)
async def test_an_operators_policy_goes_first_and_fails_closed(
    orchestrator, verdict, grants, disable, status
):
    sections = {"plugins": {"disable": disable}}
    orch = await orchestrator(Says(verdict), runner_grants=grants, sections=sections)
    await orch.register(mode="single-shot")
    assert (await orch.call()).status == status
