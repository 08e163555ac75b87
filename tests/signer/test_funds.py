"""The deposit and reserve behind the signer's tickets."""

import pytest

from ce_gateway import hookimpl
from ce_gateway_tickets.chain.interface import ChainUnavailable
from ce_gateway_tickets.chain.network import network_of
from tests.support.signer import SIGNER, Recorder, challenge
from tests.support.waiting import eventually

QUICK = {"chain": {**SIGNER["chain"], "poll_interval": "20ms"}}


@pytest.fixture
def funded(signer, monkeypatch):
    """A signer whose chain reports the funds in `service.funds`, or raises them."""

    async def funded(*plugins, **settings):
        service = await signer(*plugins, sections=QUICK, **settings)
        service.chain = (await network_of(service.gateway)).chain
        service.funds = await service.chain.funds(bytes(20), bytes(20))

        async def read(sender, recipient):
            if isinstance(service.funds, Exception):
                raise service.funds
            return service.funds

        monkeypatch.setattr(service.chain, "funds", read)
        return service

    return funded


@pytest.mark.parametrize(("settings", "deposit"), [({}, 5000), ({"deposit_multiplier": 4}, 20_000)])
async def test_the_face_value_is_held_to_a_share_of_the_deposit(funded, settings, deposit):
    service = await funded(**settings)
    service.funds = service.funds._replace(deposit=deposit)
    assert await service.statuses(challenge(ev=1000), challenge(ev=1001)) == [200, 400]


@pytest.mark.parametrize("lack", ["deposit", "reserve", "withdraw_round"])
async def test_an_account_that_cannot_pay_signs_nothing_and_is_not_ready(funded, lack):
    service = await funded()
    healthy, leaving = service.funds, service.chain.head().round + 1
    service.funds = healthy._replace(**{lack: leaving if lack == "withdraw_round" else 0})
    assert (await service.pay()).status == 400

    async def ready():
        return (await service.readiness())[0] == 200

    async def unready():
        return not await ready()

    await eventually(unready)
    assert "ce-gateway chain" in (await service.readiness())[1]
    service.funds = healthy._replace(withdraw_round=leaving + 2)
    await eventually(ready)
    assert (await service.pay()).status == 200


async def test_an_orchestrator_that_can_claim_no_reserve_is_not_paid(funded):
    service = await funded()
    service.funds = service.funds._replace(claimable=0)
    assert (await service.pay()).status == 400


async def test_a_short_chain_fault_stops_no_payment_and_a_long_one_ends_no_session(
    funded, monkeypatch
):
    service = await funded()
    first = await service.pay(type="live")
    service.funds = ChainUnavailable("http://rpc.invalid/secret is down")
    assert await service.statuses(challenge(), challenge(recipient=b"n" * 20)) == [200, 400]
    monkeypatch.setattr("ce_gateway_signer.funds.monotonic", lambda: float("inf"))
    answer = await service.pay()
    assert (answer.status, answer.message) == (400, "the signer cannot read its chain")
    assert (await service.pay(type="live", after=first)).status == 503


async def test_funds_that_go_during_authorization_are_a_500(funded):
    class Slow:
        @hookimpl
        def authorize_signing(self):
            service.funds = service.funds._replace(deposit=0)

    service = await funded(Slow())
    answer = await service.pay()
    assert (answer.status, answer.message) == (500, "the payment could not be made")


async def test_a_chain_that_is_lost_during_authorization_is_a_500(funded, monkeypatch):
    class Slow:
        @hookimpl
        def authorize_signing(self):
            service.funds = ChainUnavailable("it is down")
            monkeypatch.setattr("ce_gateway_signer.funds.monotonic", lambda: float("inf"))

    service = await funded(Slow(), recorder := Recorder())
    assert ((await service.pay()).status, recorder.events) == (500, [])
