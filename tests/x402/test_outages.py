"""A facilitator that is down or undecided, and a gateway that dies."""

import asyncio
import json
import re
import ssl
import time
from contextlib import suppress

import aiohttp
import pytest
import trustme
from aiohttp import web

from ce_gateway_x402.facilitators import remote
from ce_gateway_x402.selling import unknowns
from tests.support.admin import Operator
from tests.support.apps import raw_app
from tests.support.books import settled_books
from tests.support.browser import attend
from tests.support.orchestrator import metric
from tests.support.programs import free_port
from tests.support.waiting import eventually
from tests.x402.parties import PRICE, answering, hanging_up

HASH = "0x" + "ab" * 32


async def garbage(request):
    return web.Response(status=502, text="<html>")


async def endless(request):
    return web.Response(body=b" " * (1 << 20))


async def silent(request):
    await asyncio.Event().wait()


def in_turn(*handlers):
    turns = iter(handlers)
    return lambda request: next(turns)(request)


async def test_a_facilitator_that_gives_no_verdict_is_503_and_the_proof_stays_good(
    seller, facilitator, app, payer, http, monkeypatch
):
    gateway, headers, healthy = await seller(), payer.headers(), facilitator.verify
    unexpected = answering(500, isValid=False, invalidReason="unexpected_verify_error")
    faults = garbage, endless, hanging_up, unexpected, answering(401), answering(isValid="yes")
    with monkeypatch.context() as patch:
        patch.setattr(remote, "VERIFY_SECONDS", 0.3)
        for facilitator.verify in (*faults, silent):
            response = await http.get(gateway.url, headers=headers)
            assert response.status == 503
            assert response.headers["Gateway-Refusal"] == "facilitator_down"
    nobody = await seller(facilitator_url=f"http://127.0.0.1:{free_port()}")
    assert ((await http.get(nobody.url, headers=headers)).status, app.requests) == (503, [])
    facilitator.verify = healthy
    assert (await http.get(gateway.url, headers=headers)).status == 200


async def test_an_unknown_outcome_is_503_and_shown_to_the_operator(
    seller, facilitator, payer, http, monkeypatch, no_pause
):
    monkeypatch.setattr(remote, "PENDING_PAUSE", 0.01)
    gateway = await seller()
    pending = answering(success=False, errorReason="settlement_pending", transaction=HASH)
    faults = [
        garbage,
        hanging_up,
        answering(success=True),
        answering(500, success=False, errorReason="unexpected_settle_error"),
        in_turn(pending, answering(success=False, errorReason="transaction_failed")),
    ]
    for facilitator.settle in faults:
        response = await http.get(gateway.url, headers=(headers := payer.headers()))
        assert (response.status, response.headers["Gateway-Refusal"]) == (503, "collection_unknown")
        assert (await http.get(gateway.url, headers=headers)).status == 409
    operator = Operator.of(gateway, http)
    first, *others = (await operator.get("x402/unknown"))["unknown"]
    assert (first["payer"], first["amount"], len(others)) == (payer.address.lower(), "10000", 4)
    assert await metric(http, gateway.urls["admin"], "x402_unknown_settlements") == 5
    concern, *_ = (await operator.get("attention", q=first["nonce"]))["attention"]
    assert (concern["subject"], "of 0.01 USD" in concern["what"]) == (first["id"], True)

    path = f"x402/unknown/{first['id']}"
    for body, status in [({}, 400), ({"transaction": "0x1"}, 400), ({"transaction": None}, 409)]:
        await operator.ask("POST", path, status, json=body)
    for status in (200, 404):
        await operator.ask("POST", path, status, json={"transaction": HASH})
    assert (await settled_books(gateway))["x402", payer.address.lower()].available == PRICE


async def test_no_more_work_is_done_once_too_many_outcomes_are_unknown(
    seller, facilitator, app, payer, http, monkeypatch
):
    monkeypatch.setattr(unknowns, "MAX_UNKNOWN", 1)
    facilitator.settle, gateway = garbage, await seller()
    await http.get(gateway.url, headers=payer.headers())
    await eventually(lambda: metric(http, gateway.urls["admin"], "x402_unknown_settlements"))
    response = await http.get(gateway.url, headers=payer.headers())
    assert (response.headers["Gateway-Refusal"], len(app.requests)) == ("too_many_unknown", 1)


async def test_a_pending_settlement_is_asked_about_again(
    seller, facilitator, payer, http, monkeypatch
):
    monkeypatch.setattr(remote, "PENDING_PAUSE", 0.01)
    pending = answering(success=False, errorReason="settlement_pending", transaction=HASH)
    facilitator.settle = in_turn(pending, pending, facilitator.settled)
    assert (await http.get((await seller()).url, headers=payer.headers())).status == 200
    assert facilitator.asked["settle"] == facilitator.asked["verify"] * 3


async def test_a_facilitator_that_turns_the_gateway_away_leaves_nothing_unknown(
    seller, facilitator, payer, http
):
    facilitator.settle, gateway = answering(429), await seller(failures_to_bar=1)
    for _ in range(2):
        assert (await http.get(gateway.url, headers=payer.headers())).status == 503
    assert (await Operator.of(gateway, http).get("x402/unknown"))["unknown"] == []


@pytest.mark.parametrize("framing", ["chunked", "until_close"])
async def test_a_facilitator_behind_tls_is_believed_only_with_a_good_certificate(
    seller, payer, http, stack, tmp_path, framing
):
    async def answer(reader, writer):
        assert writer.get_extra_info("ssl_object").selected_alpn_protocol() != "h2"
        body = json.dumps({"isValid": True, "success": True, "transaction": HASH}).encode()
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            if length := re.search(rb"Content-Length: (\d+)", head):
                await reader.readexactly(int(length[1]))
            writer.write(b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\n")
            if framing == "until_close":
                return writer.write(b"\r\n" + body)
            writer.write(b"Transfer-Encoding: chunked\r\n\r\n")
            for part in (body[:9], body[9:], b""):
                writer.write(b"%x\r\n%s\r\n" % (len(part), part))

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    tls.set_alpn_protocols(["h2", "http/1.1"])
    url = await stack.enter_async_context(raw_app(answer, tls))
    for proxy, status in ({}, 503), ({"ca_file": str(tmp_path / "ca.pem")}, 200):
        gateway = await seller(facilitator_url=url, sections={"proxy": proxy})
        assert (await http.get(gateway.url, headers=payer.headers())).status == status


@pytest.mark.timeout(180)
async def test_kill_9_during_a_settlement_loses_neither_the_record_nor_the_claim(
    spawn, selling, facilitator, app, payer, http
):
    facilitator.settle, process, proof = silent, await spawn(selling()), payer.headers()
    asking = asyncio.ensure_future(http.get(process.urls["orchestrator"], headers=proof))
    await eventually(lambda: facilitator.asked["settle"])
    await process.kill()
    with suppress(aiohttp.ClientError):
        await asking
    await process.start()
    assert (await http.get(process.urls["orchestrator"], headers=proof)).status == 409
    operator = Operator(http, process.urls["admin"], process.folder / "data")
    (unknown,) = (await operator.get("x402/unknown"))["unknown"]
    signed = facilitator.asked["settle"][0]["paymentPayload"]["payload"]["authorization"]
    assert (unknown["nonce"], len(app.requests)) == (signed["nonce"], 1)
    (rail,) = (await operator.get("earnings", by="rail"))["rails"]
    assert rail["awaiting_settlement"] == "10000"


async def test_a_nonce_with_an_unknown_outcome_is_never_taken_again(
    seller, facilitator, payer, http
):
    """Or the operator would find its later transfer on the chain, and credit that twice."""
    facilitator.settle, gateway, nonce = garbage, await seller(), "0x" + "11" * 32
    assert (await http.get(gateway.url, headers=payer.headers(nonce=nonce))).status == 503
    facilitator.settle, later = facilitator.settled, time.time() + 3600
    assert (await http.get(gateway.url, headers=payer.headers())).status == 200
    gateway.store.horizon = lambda: later
    await gateway.store.forget()
    assert all(nonce[2:] in name for name in await gateway.store.scan("x402_claim"))
    assert (await http.get(gateway.url, headers=payer.headers(nonce=nonce))).status == 409


@pytest.mark.xdist_group("browser")
async def test_an_unknown_outcome_is_resolved_in_the_console(seller, facilitator, payer, http):
    gateway, facilitator.settle = await seller(), hanging_up
    assert (await http.get(gateway.url, headers=payer.headers())).status == 503
    who = payer.address.lower()
    assert await attend(gateway, "An x402 payment", "Resolve", "Resolve", HASH) == [
        f"Resolve the payment of {who}",
        f"{who} has been credited.",
    ]
    (rail,) = (await Operator.of(gateway, http).get("earnings"))["rails_usd"]
    assert rail["owed"] == "0.01"
