import asyncio
import re
import socket
import ssl
import tracemalloc

import pytest
import trustme

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import load_config
from tests.discovery.conftest import entry, runner
from tests.support.waiting import eventually


async def test_runners_of_real_orchestrators_are_listed_freest_first_after_the_nodes(
    orchestrator, discovery
):
    first, second = await orchestrator(), await orchestrator()
    await first.register(runner_id="a", capacity=1)
    await first.register(runner_id="b", capacity=5)
    await second.register(runner_id="c")
    service = await discovery(nodes=[first.url + "/", second.url, first.url])
    nodes, *entries = await service.shows("session", "session", "session")
    assert [node["url"] for node in nodes["nodes"]] == [first.url, second.url]
    assert all(node["queried_at"].endswith("Z") for node in nodes["nodes"])
    assert [each["address"] for each in entries] == [first.url, second.url]
    assert [r["capacity"] for r in entries[0]["runners"]] == [5, 1]


async def test_either_half_of_the_listing_can_be_turned_off(source, discovery):
    only, unused = source([entry(runner("a"))]), source([])
    silent = await discovery(unused, advertise_nodes=False, advertise_runners=False)
    (runners,) = await (await discovery(only, advertise_nodes=False)).shows("a")
    (nodes,) = await eventually((await discovery(only, advertise_runners=False)).read)
    assert (list(runners), list(nodes)) == (["address", "runners"], ["nodes"])
    assert (await silent.read(), unused.requests) == ([], [])


async def test_a_hook_edits_each_address_and_its_failure_hides_only_that_one(source, discovery):
    calls = []

    class Policy:
        @hookimpl
        async def discover(self, runners, address, role):
            calls.append(role)
            if address == "https://raises.test":
                raise RuntimeError
            if address == "https://junk.test":
                return [{"url": object()}]
            return [*reversed(runners[1:]), runner("added")]

    listed = [
        entry(runner("x"), address="https://raises.test"),
        entry(runner("y"), address="https://junk.test"),
        entry(runner("a"), runner("b"), runner("c")),
    ]
    service = await discovery(source(listed), plugins=[Policy()], refresh_interval="1h")
    await service.shows("c", "b", "added")
    await service.read()
    assert calls == ["discovery"] * 3


async def test_a_listing_over_eight_mebibytes_is_served_with_one_warning(source, discovery, caplog):
    sources = [source([entry(runner(name, metadata="m" * 5_000_000))]) for name in "ab"]
    await (await discovery(*sources)).shows("a", "b")
    await sources[0].polled()
    assert caplog.text.count("over 8 MiB") == 1


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"nodes": ["orch.test:8935"]}, "absolute http"),
        ({"nodes": ["https://orch.test/?key=1"]}, "no user name, query"),
        ({"nodes": [f"https://{n}.test" for n in range(1001)]}, "at most 1000"),
        ({"max_age": "1m"}, "longer than refresh_interval"),
    ],
)
def test_a_bad_setting_says_what_to_change(settings, advice):
    with pytest.raises(ConfigError, match=advice):
        load_config(None, {"discovery": settings})


async def test_a_source_may_be_written_with_its_route(source, discovery, finder):
    only = source([entry(runner("a"))])
    urls = [f"{only.url}/discovery", f"{only.url}/discovery/", only.url]
    nodes, _ = await (await discovery(nodes=urls)).shows("a")
    assert [node["url"] for node in nodes["nodes"]] == [only.url]
    await (await finder(orchestrators=urls[:1])).shows("a")


WANTED = [str(number) for number in range(2000)]


def large_listing():
    return [entry(*(runner(name, metadata="m" * 3900) for name in WANTED))]


async def test_two_thousand_runners_are_within_what_collectors_take(source, discovery, finder):
    service = await discovery(source(large_listing()), refresh_interval="1h")
    await service.shows(*WANTED)
    signer = await finder(orchestrators=[service.url], discovery_refresh_interval="1h")
    await signer.shows(*WANTED)


async def test_clients_that_never_read_share_one_copy_even_over_tls(
    source, discovery, stack, tmp_path
):
    authority, trusting, pem = trustme.CA(), ssl.create_default_context(), tmp_path / "tls.pem"
    authority.configure_trust(trusting)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    service = await discovery(source(large_listing()), refresh_interval="1h", tls_cert_file=pem)
    await eventually(lambda: service.metric("discovery_runners"))

    def ask_and_stop_reading():
        plain = socket.create_connection(service.gateway.addresses["discovery"], timeout=30)
        client = stack.enter_context(trusting.wrap_socket(plain, server_hostname="127.0.0.1"))
        client.sendall(b"GET /discovery HTTP/1.1\r\nHost: a\r\n\r\n")
        return int(re.search(rb"Content-Length: (\d+)", client.recv(1024))[1])

    tracemalloc.start()
    stack.callback(tracemalloc.stop)
    sizes = [await asyncio.to_thread(ask_and_stop_reading) for _ in range(20)]
    assert min(sizes) > 7_500_000
    assert tracemalloc.get_traced_memory()[0] < sum(sizes) // 4
