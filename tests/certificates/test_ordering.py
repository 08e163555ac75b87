"""Getting and renewing a certificate from Pebble."""

import asyncio
import logging
import ssl
import stat

import aiohttp
import pytest
from cryptography import x509

from tests.admin.test_prometheus import documented, scraped
from tests.certificates.seller import NAME
from tests.support.orchestrator import BOOTSTRAP, Orchestrator
from tests.support.pebble import NINETY_DAYS
from tests.support.process import run_command, toml
from tests.support.programs import free_port
from tests.support.waiting import eventually


async def test_buyers_get_https_and_a_restart_orders_nothing(pebble, seller, http, caplog):
    caplog.set_level(logging.DEBUG)
    await pebble.start()
    shop = await seller(NAME, "www.gpu.test")
    first = await shop.new_certificate()
    assert await shop.certificate(name="www.gpu.test") == first
    assert (await shop.get("/hello")).status == 200
    assert (await shop.admin("/readyz")).status == 200
    assert await shop.concerns() == []
    assert await shop.minutes_to_wait() == pytest.approx(60 * 24 * 60, abs=2)
    metrics = await scraped(http, shop.gateway.urls["admin"])
    ours = {name: kind for name, kind in metrics.items() if "_certificate_" in name}
    assert ours == documented("certificates.md")

    file = shop.gateway.data_dir / "certificate.pem"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "PRIVATE KEY" not in caplog.text and file.read_text().split("\n")[2] not in caplog.text

    await shop.stop()
    file.unlink()
    again = await seller("www.gpu.test", NAME)
    assert await again.certificate() == first
    await asyncio.sleep(0.7)
    assert pebble.orders == 1


async def test_an_address_gets_a_short_lived_one_though_its_clients_send_no_name(pebble, seller):
    await pebble.start(default=NINETY_DAYS, shortlived=160 * 3600)
    shop = await seller("127.0.0.1")
    assert await shop.new_certificate(name="127.0.0.1")
    assert await shop.minutes_to_wait() == pytest.approx(80 * 60, abs=2)


async def test_it_is_renewed_by_itself_before_it_expires(pebble, seller):
    await pebble.start(reuse=100, default=10)
    shop = await seller()
    first = await shop.new_certificate()
    second = await shop.new_certificate(first)
    old, new = map(x509.load_der_x509_certificate, (first, second))
    assert new.not_valid_before_utc < old.not_valid_after_utc
    assert new.public_key() != old.public_key()


async def test_the_authority_can_ask_for_renewal_and_open_connections_last(pebble, seller):
    await pebble.start()
    shop = await seller()
    first = await shop.new_certificate()
    reader, writer = await asyncio.open_connection(
        *shop.gateway.addresses["orchestrator"], ssl=pebble.trust, server_hostname=NAME
    )
    writer.write(b"POST /hello HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\na")

    await pebble.advise_renewal(first)
    await shop.reload()
    await shop.new_certificate(first)

    writer.write(b"b")
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    writer.close()
    assert pebble.orders == 2


async def test_changed_names_get_a_new_one_and_the_old_one_serves_meanwhile(pebble, seller):
    await pebble.start()
    before = await seller()
    first = await before.new_certificate()
    await before.stop()
    after = await seller(NAME, "api.gpu.test")
    assert await after.certificate() == first
    assert await after.new_certificate(name="api.gpu.test") != first


async def test_each_named_listener_serves_it_and_commands_still_work(pebble, seller, app, tmp_path):
    await pebble.start()
    roles = ["admin", "edge", "orchestrator"]
    sections = {
        "admin": {"listen": f"127.0.0.1:{free_port()}"},
        "edge": {"listen": "127.0.0.1:0", "routes": [{"upstream": app.url}]},
        "proxy": {"ca_file": str(pebble.root_file)},
    }
    shop = await seller(sections=sections, listeners=roles)
    first = await shop.new_certificate()
    assert [await shop.certificate(role) for role in roles] == [first] * 3

    (file := tmp_path / "gateway.toml").write_text(toml(shop.gateway.config.loaded_from.overrides))
    status, _, err = await run_command("attention", "--config", file)
    assert (status, err) == (0, "")


async def test_replicas_make_one_order_and_any_of_them_answers_it(pebble, seller, valkey):
    # Pebble reaches only the second, while the first is the one that has the duty.
    hidden = await seller(folder="a", sections=valkey.sections(), listen="127.0.0.1:0")
    await eventually(hidden.concerns)
    await pebble.start()
    reached = await seller(folder="b", sections=valkey.sections())
    assert await reached.concerns() == await hidden.concerns()

    await reached.reload()
    first = await hidden.new_certificate()
    assert await reached.new_certificate() == first
    assert pebble.orders == 1

    await hidden.stop()
    await pebble.advise_renewal(first)
    await reached.reload()
    assert await reached.new_certificate(first)
    assert pebble.orders == 2


async def test_replicas_relay_to_each_other_though_it_bears_none_of_their_addresses(
    pebble, seller, valkey, app, stack
):
    await pebble.start()
    orchestrator = {"listen": "127.0.0.1:0", "runner_grants": ["127.0.0.1"]}
    sections = valkey.sections() | {
        "orchestrator": orchestrator | {"bootstrap_secret": BOOTSTRAP},
        "proxy": {"ca_file": str(pebble.root_file)},
        "sidecar": None,
    }
    # Only Pebble can resolve the certificate's name, so this test's clients are given an address.
    address = f"127.0.0.1:{free_port()}"
    at_home = sections["orchestrator"] | {"listen": address, "service_url": f"https://{address}"}
    home = await seller(folder="a", sections=sections | {"orchestrator": at_home})
    other = await seller(folder="b", sections=sections, listen="127.0.0.1:0")
    assert await home.new_certificate() == await other.new_certificate()

    by_address = ssl.create_default_context(cafile=pebble.root_file)
    by_address.check_hostname = False
    connector = aiohttp.TCPConnector(ssl=by_address)
    http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
    first = Orchestrator(home.gateway.urls, http, app)
    await first.register()
    channel = await (await first.reserve()).channel()
    await http.post(f"{channel}/0", data=b"frame")
    relayed = channel.replace(first.url, other.gateway.urls["orchestrator"])
    assert await (await http.get(f"{relayed}/0")).read() == b"frame"
