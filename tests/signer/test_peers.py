"""Who may ask a signer, and what other orchestrators ask of it."""

import re
import time

import pytest

from ce_gateway import hookimpl
from tests.support.signer import RECIPIENT, SIGNER, challenge

FOREIGN = [
    ("Host", "rebound.example:8937"),
    ("Host", "localhost.example"),
    ("Origin", "https://page.example"),
    ("Origin", "null"),
    ("X-Forwarded-For", "127.0.0.1, 203.0.113.9"),
    ("X-Real-IP", "2001:db8::1"),
    ("Forwarded", 'proto=https;for="203.0.113.9:1"'),
]
LOCAL = [
    ("Host", "localhost:8937"),
    ("Host", "[::1]:8937"),
    ("Origin", "http://127.0.0.1:3000"),
    ("X-Forwarded-For", "::1, 127.0.0.1"),
]


async def test_a_signer_with_no_authorization_signs_only_for_its_own_machine(signer):
    service = await signer()
    for name, value in FOREIGN:
        answer = await service.pay(headers={name: value})
        assert answer.status == 403, value
        assert name in answer.message and "signer.allow_unauthorized" in answer.message
        url = f"{service.url}/sign-orchestrator-info"
        assert (await service.http.post(url, headers={name: value})).status == 403
    for name, value in LOCAL:
        assert (await service.pay(headers={name: value})).status == 200, value


@pytest.mark.parametrize("way", ["plugin", "setting"])
async def test_authorization_or_a_setting_lets_others_in(signer, way):
    class Agrees:
        @hookimpl
        def authorize_signing(self):
            return True

    service = await (signer(Agrees()) if way == "plugin" else signer(allow_unauthorized=True))
    assert (await service.pay(headers=dict(FOREIGN))).status == 200


async def test_an_orchestrator_may_have_an_address_that_is_not_its_recipient(signer):
    info = challenge()
    info.address = b"\x11" * 20
    answer = await (await signer()).pay(info)
    assert answer.payment.ticket_params.recipient == RECIPIENT
    assert answer.state["OrchestratorAddress"] == f"0x{RECIPIENT.hex()}"


async def test_parameters_in_use_are_refreshed_well_before_they_expire(signer, signer_clock):
    service = await signer()
    for blocks_left, status in ((10, 480), (60, 200)):
        info = challenge(expiration_block=int(time.time()) + blocks_left)
        first = await service.pay(info, "live")
        signer_clock(3)
        assert (first.status, (await service.pay(info, "live", first)).status) == (200, status)


async def test_half_a_dollar_names_what_to_set_on_each_side_and_then_works(
    signer, orchestrator, caplog
):
    async def attempt(tickets, **limits):
        orch = await orchestrator(sections={"chain": SIGNER["chain"], "tickets": tickets})
        await orch.register(mode="single-shot", price_info={"price": "0.50", "unit": "fixed"})
        service = await signer(**limits)
        payer = {"Livepeer-Payer-Address": await service.address()}
        offer = await (await orch.call(headers=payer)).json()
        return orch, await service.pay(offer["payment_params"])

    _, refused = await attempt({})
    for text in (refused.message, caplog.text):
        advice = dict(re.findall(r"(tickets.ticket_ev|signer.max_batch_ev) to (\d+)", text))
        orch, paid = await attempt(
            {"ticket_ev": advice["tickets.ticket_ev"]}, max_batch_ev=advice["signer.max_batch_ev"]
        )
        assert (await orch.call(headers=paid.payment_headers)).status == 200
