"""Ceilings, ticket limits, funds and admission."""

import asyncio

import pytest

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import load_config
from ce_gateway_tickets.chain import ChainUnavailable
from ce_gateway_tickets.network import network_of
from ce_gateway_tickets.rate import Rate
from tests.support.signer import SIGNER, WEI_PER_USD, challenge
from tests.support.waiting import eventually

TRILLION = 10**12
QUICK = {"chain": {**SIGNER["chain"], "poll_interval": "20ms"}}


async def statuses(service, *infos, **fields):
    return [(await service.pay(info, **fields)).status for info in infos]


async def test_usd_ceilings_are_compared_exactly(signer):
    service = await signer(max_hourly_price="1", max_fixed_price="0.001")
    live = [challenge(WEI_PER_USD + over, TRILLION, per=3600) for over in (0, 1)]
    fixed = [challenge(WEI_PER_USD + over, TRILLION, per=1000) for over in (0, 1)]
    assert await statuses(service, *live, type="live") == [200, 481]
    assert await statuses(service, *fixed) == [200, 481]


@pytest.mark.parametrize(
    ("price", "status"),
    [(1000.5, 200), (1000.4999999, 481), (1.0005e3, 200), (1e22, 200), ("1000.5", 200), (1, 481)],
)
async def test_a_requests_ceiling_is_read_as_an_exact_decimal(signer, price, status):
    ceiling = {"Price": price, "CURRENCY": " Wei ", "unit": "Seconds"}
    answer = await (await signer()).pay(challenge(2001, per=2), "live", MAXPRICE=ceiling)
    assert answer.status == status


async def test_the_price_may_fall_but_not_pass_the_sessions_first(signer):
    service = await signer()
    cheaper = await service.pay(challenge(500), after=await service.pay(challenge(1000)))
    later = challenge(3000, per=3), challenge(3001, per=3)
    assert await statuses(service, *later, after=cheaper) == [200, 481]


async def test_the_default_ticket_limits(signer):
    service = await signer()
    tickets = challenge(ev=3 * TRILLION), challenge(ev=3 * TRILLION + 1)
    values = challenge(20 * TRILLION, TRILLION), challenge(20 * TRILLION + 1, TRILLION)
    counts = challenge(100_000, 1000), challenge(100_001, 1000)
    assert await statuses(service, *tickets, *values, *counts) == [200, 400] * 3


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


async def test_the_face_value_is_held_to_a_share_of_the_deposit(funded):
    service = await funded(deposit_multiplier=4)
    service.funds = service.funds._replace(deposit=20_000)
    assert await statuses(service, challenge(ev=1000), challenge(ev=1001)) == [200, 400]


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


async def test_a_short_chain_fault_stops_no_session_and_a_long_one_is_a_400(funded, monkeypatch):
    service = await funded()
    await service.pay()
    service.funds = ChainUnavailable("http://rpc.invalid/secret is down")
    assert await statuses(service, challenge(), challenge(recipient=b"n" * 20)) == [200, 400]
    monkeypatch.setattr("ce_gateway_signer.funds.monotonic", lambda: float("inf"))
    answer = await service.pay()
    assert (answer.status, answer.message) == (400, "the signer cannot read its chain")


async def test_funds_that_go_during_authorization_are_a_500(funded):
    class Slow:
        @hookimpl
        def authorize_signing(self):
            service.funds = service.funds._replace(deposit=0)

    service = await funded(Slow())
    answer = await service.pay()
    assert (answer.status, answer.message) == (500, "the payment could not be made")


async def test_without_a_rate_only_payment_and_readiness_stop(signer, monkeypatch):
    service = await signer()
    monkeypatch.setattr(Rate, "fault", "stale")
    assert ((await service.pay()).status, (await service.readiness())[0]) == (503, 503)
    assert await service.address()


class Gate:
    def __init__(self):
        self.waiting, self.open = 0, asyncio.Event()

    @hookimpl
    async def authorize_signing(self):
        self.waiting += 1
        await self.open.wait()


async def test_the_65th_request_at_once_is_turned_away(signer):
    service = await signer(gate := Gate())
    admitted = asyncio.gather(*(service.pay() for _ in range(64)))
    await eventually(lambda: gate.waiting == 64)
    assert (await service.pay()).status == 503
    gate.open.set()
    assert {answer.status for answer in await admitted} == {200}
    assert (await service.pay()).status == 200


async def test_a_request_past_its_deadline_is_a_503(signer, monkeypatch):
    monkeypatch.setattr("ce_gateway_signer.api.DEADLINE", 0.05)
    service = await signer(Gate())
    assert (await service.pay()).status == 503
    assert await service.metric("signer_payments_total", outcome="error") == 1


PUBLIC = {"chain": {"network": "dev", "allow_public_dev": True}, "signer": {"listen": "0.0.0.0:1"}}
REAL = {"network": "arbitrum", "rpc_url": "http://127.0.0.1:1"}
EDGE = {"listen": "0.0.0.0:1", "routes": [{"upstream": "http://127.0.0.1:8937"}]}


@pytest.mark.parametrize(
    ("sections", "advice"),
    [
        ({"signer": {}}, r"add a \[chain\]"),
        (PUBLIC, "allow_unauthorized"),
        (PUBLIC | {"signer": {}, "edge": EDGE}, "allow_unauthorized"),
        ({"chain": REAL, "signer": {}}, "keystore_file: is required"),
        ({"chain": REAL, "signer": {"keystore_file": __file__}}, "max_hourly_price: is required"),
        (SIGNER | {"signer": {"max_fixed_price": "0"}}, "more than zero"),
        (SIGNER | {"signer": {"deposit_multiplier": 0}}, "deposit_multiplier"),
        (SIGNER | {"signer": {"auth_webhook": "example.com"}}, "absolute http"),
        (SIGNER | {"signer": {"auth_webhook": "http://a:b@example.com"}}, "no user name"),
        (SIGNER | {"signer": {"auth_webhook_headers": "A: b"}}, "needs auth_webhook_file"),
    ],
)
def test_unsafe_or_unusable_settings_say_what_to_change(sections, advice):
    with pytest.raises(ConfigError, match=advice):
        load_config(None, sections)


def test_a_public_signer_needs_only_one_kind_of_authorization():
    for extra in {"allow_unauthorized": True}, {"auth_webhook": "http://127.0.0.1:1"}:
        assert load_config(None, PUBLIC | {"signer": PUBLIC["signer"] | extra}).core.signer
    assert load_config(None, PUBLIC, [Gate()]).core.signer
