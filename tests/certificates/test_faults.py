"""Orders that fail."""

import asyncio
import ssl
import time

import pytest
import trustme
from aiohttp import web

from ce_gateway import ConfigError
from ce_gateway_certificates.authority import AuthorityFailed, checked, new_key
from ce_gateway_certificates.records import CUT_OFF, DAY, HOUR, Issued, Record
from tests.certificates.seller import NAME
from tests.support.programs import free_port
from tests.support.waiting import eventually


@pytest.fixture
def scripted(stack, tmp_path):
    """Settings for an authority that answers everything with `handler`. Pebble is too polite."""

    async def scripted(handler):
        ca, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ca.issue_cert("127.0.0.1").configure_cert(tls)
        ca.cert_pem.write_to_path(file := tmp_path / "scripted.pem")
        runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port := free_port(), ssl_context=tls).start()
        return {"directory_url": f"https://127.0.0.1:{port}/dir", "ca_file": str(file)}

    return scripted


async def test_a_closed_port_is_explained_and_the_wait_outlasts_a_restart(pebble, seller):
    await pebble.start()
    shop = await seller(listen="127.0.0.1:0")
    (concern,) = await eventually(shop.concerns)
    assert concern["subject"] == NAME and "port 80" in concern["advice"]
    assert "gpu.test was not proved (connection)" in concern["what"]
    assert await shop.certificate() is None
    ready = await (await shop.admin("/readyz")).json()
    assert ready == {"ready": False, "failing": {"certificate": "there is no certificate yet"}}

    await shop.stop()
    mended = await seller()
    await asyncio.sleep(0.7)
    assert (pebble.orders, await mended.minutes_to_wait()) == (1, 1)

    await mended.reload()
    assert await mended.new_certificate()
    assert await mended.concerns() == []


async def test_a_renewal_that_fails_keeps_the_old_one_and_backs_off(pebble, seller):
    await pebble.start()
    before = await seller()
    first = await before.new_certificate()
    await before.stop()
    shop = await seller(listen="127.0.0.1:0")
    await pebble.advise_renewal(first)
    await shop.reload()
    (concern,) = await eventually(shop.concerns)
    assert "will not renew: gpu.test was not proved" in concern["what"]
    assert await shop.minutes_to_wait() == 1

    await pebble.kill()
    await shop.reload()

    async def is_unreachable():
        return "cannot be reached: Connection refused" in (await shop.concerns())[0]["what"]

    await eventually(is_unreachable)
    assert await shop.minutes_to_wait() == 10
    assert await shop.certificate() == first
    assert (await shop.admin("/readyz")).status == 200
    assert "livepeer_certificate_failing 1" in await (await shop.admin("/metrics")).text()


async def test_a_rate_limit_is_sat_out_even_after_a_reload(seller, scripted):
    asked = []

    async def refuse(request):
        asked.append(request.headers["User-Agent"])
        problem = {"type": "urn:ietf:params:acme:error:rateLimited", "detail": "too many"}
        return web.json_response(problem, status=429, headers={"Retry-After": "7200"})

    shop = await seller(**await scripted(refuse))
    (concern,) = await eventually(shop.concerns)
    assert concern["what"].endswith("the authority refused (rateLimited): too many")
    await shop.reload()
    await asyncio.sleep(0.7)
    assert await shop.minutes_to_wait() == 120
    assert len(asked) == 1 and asked[0].startswith("ce-gateway/")


@pytest.mark.parametrize(
    ("body", "said"),
    [("<html>", "does not answer as ACME should"), ("x" * (2 << 20), "larger than 1 MiB")],
    ids=["a page", "too much"],
)
async def test_a_server_that_is_no_authority_is_explained(seller, scripted, body, said):
    async def answer(request):
        return web.Response(text=body)

    shop = await seller(**await scripted(answer))
    assert said in (await eventually(shop.concerns))[0]["what"]


async def test_an_authority_that_is_not_trusted_gets_no_order(pebble, seller):
    await pebble.start()
    shop = await seller(ca_file=None)
    assert "see certificates.ca_file" in (await eventually(shop.concerns))[0]["what"]
    assert pebble.orders == 0


async def test_a_stop_during_an_order_is_prompt_and_counts_as_a_failure(seller, scripted):
    asked, done = asyncio.Event(), asyncio.Event()

    async def stall(request):
        asked.set()
        await done.wait()
        return web.Response()

    settings = await scripted(stall)
    shop = await seller(**settings)
    await asyncio.wait_for(asked.wait(), 15)
    await asyncio.wait_for(shop.stop(), 5)
    assert await (await seller(**settings)).minutes_to_wait() == 1
    done.set()


async def test_a_file_that_cannot_be_written_needs_attention_and_no_second_order(
    pebble, seller, tmp_path
):
    await pebble.start()
    (in_the_way := tmp_path / "seller" / "certificate.pem").mkdir(parents=True)
    shop = await seller()
    assert "cannot write" in (await eventually(shop.concerns))[0]["what"]
    in_the_way.rmdir()
    assert await shop.new_certificate()
    assert (pebble.orders, await shop.concerns()) == (1, [])


async def test_a_store_in_a_later_format_is_refused(seller):
    shop = await seller()
    await shop.gateway.store.transact(lambda tx: tx.put("certificate/format", b"2"))
    await shop.stop()
    with pytest.raises(ConfigError, match=r"format 2.*upgrade"):
        await seller()


def test_a_certificate_for_another_key_or_name_is_not_taken():
    made = trustme.CA().issue_cert(NAME)
    key, chain = made.private_key_pem.bytes(), made.cert_chain_pems[0].bytes().decode()
    assert (issued := checked(key, chain, (NAME,))).expires > time.time()
    assert "PRIVATE" not in repr(Record(issued))
    with pytest.raises(AuthorityFailed, match="another key"):
        checked(new_key(), chain, (NAME,))
    with pytest.raises(AuthorityFailed, match=r"without other\.test"):
        checked(key, chain, (NAME, "other.test"))


@pytest.mark.parametrize(("lifetime", "longest"), [(90 * DAY, DAY), (160 * HOUR, 3 * HOUR)])
def test_waits_grow_up_to_a_limit_that_suits_the_lifetime(lifetime, longest):
    record, waits = Record(Issued("", 0, lifetime)), []
    for _ in range(5):
        record = record.begun(0)
        waits.append(record.order_at)
    assert waits == [60, 600, 6000, longest, longest]
    assert record.error == CUT_OFF


def test_advice_can_neither_cause_a_run_of_orders_nor_let_it_expire():
    record = Record.of(Issued("", 0, 90 * DAY), now=0)
    assert record.advised(-DAY, 0).order_at == HOUR
    assert record.advised(100 * DAY, 0).order_at == 75 * DAY


async def test_replicas_tell_the_seller_once_that_it_will_not_renew(pebble, seller, inbox, valkey):
    await pebble.start()
    first = await seller(sections=valkey.sections())
    certificate = await first.new_certificate()
    await first.stop()
    sections = valkey.sections() | inbox.sections
    hidden = [await seller(folder=x, sections=sections, listen="127.0.0.1:0") for x in "ab"]
    await pebble.advise_renewal(certificate)
    await hidden[0].reload()
    told = await inbox.gets(1)
    assert told.startswith(f"Broken: certificate {NAME}: It expires at")
    assert "will not renew: gpu.test was not proved" in told

    await (await seller(sections=sections)).reload()
    assert await inbox.gets(2) == f"Mended: certificate {NAME}"
