"""The webhook, and plugins in its place."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from aiohttp import web

from ce_gateway import ConfigError, Refusal, hookimpl
from ce_gateway_signer import Approval
from ce_gateway_tickets.protocol.keys import Key
from tests.support.programs import free_port
from tests.support.signer import Recorder, challenge


@pytest.fixture
def webhook(app):
    """Answers `decision`: JSON, or a handler."""
    hook = SimpleNamespace(url=f"{app.url}/hook?k=1", calls=[], decision={"status": 200})

    async def handle(request):
        hook.calls.append(
            SimpleNamespace(method=request.method, sent=request.headers, **await request.json())
        )
        if callable(hook.decision):
            return await hook.decision(request)
        return web.json_response(hook.decision)

    app.handlers["/hook"] = handle
    return hook


def claiming(auth_id):
    return {"Signer-Auth-Id": auth_id}


def ceiling(price, unit="fixed"):
    return {"price": price, "currency": "wei", "unit": unit}


async def test_the_webhook_sees_the_clients_headers_and_the_proposed_state(
    signer, webhook, tmp_path
):
    file = tmp_path / "headers"
    file.write_bytes(b'\xef\xbb\xbf"X-List: a,b",Authorization: Bearer c:d, x-list: e,\r\n')
    service = await signer(auth_webhook=webhook.url, auth_webhook_headers_file=str(file))
    headers = [("authorization", "Bearer client"), ("x-tag", "1"), ("x-tag", "2")]
    answer = await service.pay(challenge(2500), app="echo", headers=headers)
    (call,) = webhook.calls
    assert (call.method, call.sent["Content-Type"]) == ("POST", "application/json")
    assert vars(call).keys() - {"method", "sent"} == {"headers", "state"}
    assert (call.headers["Authorization"], call.headers["X-Tag"]) == (["Bearer client"], ["1", "2"])
    assert (call.sent.getall("X-List"), call.sent["Authorization"]) == (["a,b", "e"], "Bearer c:d")
    assert call.state == answer.state | {"AuthPolicy": ""}
    assert (call.state["SenderNonce"], call.state["FeeWei"]) == (3, "2500")


@pytest.mark.parametrize(
    "text", ["A: s3cret\nB: c", '"A: s3cret', "s3cret", "A: s3cret,b", "A B: s3cret", "A: s3cret\0"]
)
async def test_a_bad_header_file_is_named_without_its_contents(signer, text):
    with pytest.raises(ConfigError, match="auth_webhook_headers_file") as caught:
        await signer(auth_webhook="http://127.0.0.1:1", auth_webhook_headers=text)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("status", [400, 401, 402, 403, 429, 480, 503, 599])
async def test_a_rejection_has_the_webhooks_status_and_nothing_is_signed(
    signer, webhook, status, monkeypatch
):
    service, signed = await signer(recorder := Recorder(), auth_webhook=webhook.url), []
    monkeypatch.setattr(Key, "sign", lambda key, message: signed.append(message))
    webhook.decision = {"status": status, "reason": "private"}
    answer = await service.pay()
    assert (answer.status, signed, recorder.events) == (status, [], [])
    assert "private" not in str((answer.body, answer.headers))
    assert ("Livepeer-Orchestrator-URL" in answer.headers) == (status == 480)


async def test_a_webhook_that_gives_no_valid_decision_is_a_502(signer, webhook, app, monkeypatch):
    def raw(**options):
        async def answer(request):
            return web.Response(**options)

        return answer

    app.handlers["/yes"] = raw(text='{"status": 200}')
    service = await signer(auth_webhook=webhook.url)
    decisions = [
        *([], {}, None, *({"status": status} for status in ("200", 201, 399, 600, 200.5, True))),
        *({"status": 200, key: [1]} for key in ("expiry", "auth_id", "reason", "maxPrice")),
        {"status": 200, "expiry": 10**30},
        *({"status": 200, "maxPrice": bad} for bad in (ceiling(0), ceiling(9000, "seconds"))),
        {"status": 200, "padding": "x" * (1 << 20)},
        raw(text="yes"),
        raw(status=403, text='{"status": 200}'),
        raw(status=201, text='{"status": 200}'),
        raw(status=307, headers={"Location": "/yes"}),
    ]
    for webhook.decision in decisions:
        assert (await service.pay()).status == 502, webhook.decision
    errors = await service.metric("signer_auth_webhook_requests_total", outcome="error")
    assert errors == len(decisions)

    monkeypatch.setattr("ce_gateway_signer.authorization.webhook.TIMEOUT", 0.05)
    webhook.decision = lambda request: asyncio.Event().wait()
    for url in webhook.url, f"http://127.0.0.1:{free_port()}":
        assert (await (await signer(auth_webhook=url)).pay()).status == 502


@pytest.mark.parametrize("expiry", [None, 0, -5, 1_000_000])
async def test_without_a_future_expiry_every_payment_is_authorized(signer, webhook, expiry):
    service = await signer(auth_webhook=webhook.url)
    webhook.decision = {"status": 200, "expiry": expiry}
    first = await service.pay()
    webhook.decision = {"status": 402}
    assert (await service.pay(after=first)).status == 402


async def test_an_approval_is_reused_until_its_expiry_and_no_longer(signer, webhook, monkeypatch):
    service, clock = await signer(auth_webhook=webhook.url), SimpleNamespace(**vars(time))
    monkeypatch.setattr("ce_gateway_signer.authorization.webhook.time", clock)
    expiry = int(time.time()) + 600
    webhook.decision = {"status": 200, "expiry": expiry}
    first = await service.pay(headers=claiming("ann"))
    webhook.decision = {"status": 401}
    for now, status in (expiry - 1, 200), (expiry, 401):
        clock.time = lambda now=now: now
        assert (await service.pay(after=first)).status == status


async def test_a_cached_approval_keeps_its_identity(signer, webhook):
    service = await signer(recorder := Recorder(), auth_webhook=webhook.url)
    webhook.decision = {"status": 200, "auth_id": "acct-1", "expiry": int(time.time()) + 600}
    first = await service.pay(headers=claiming("ann"))
    for headers in None, claiming("ann"), claiming("acct-1"):
        assert (await service.pay(after=first, headers=headers)).status == 200
    assert (await service.pay(after=first, headers=claiming("bob"))).status == 403
    assert {event["data"]["auth_id"] for event in recorder.events} == {"acct-1"}
    assert (len(webhook.calls), await service.metric("signer_auth_cache_hits_total")) == (1, 4)


async def test_an_approval_of_nobody_is_not_reused_for_a_name(signer, webhook):
    service = await signer(auth_webhook=webhook.url)
    webhook.decision = {"status": 200, "expiry": int(time.time()) + 600}
    first = await service.pay()
    webhook.decision = {"status": 401}
    assert (await service.pay(after=first)).status == 200
    assert (await service.pay(after=first, headers=claiming("ann"))).status == 401


async def test_the_webhooks_ceiling_holds_while_its_approval_is_cached(signer, webhook):
    service = await signer(auth_webhook=webhook.url)
    webhook.decision = {"status": 200, "maxPrice": ceiling(2000)}
    assert (await service.pay(challenge(2001))).status == 481
    first = await service.pay(challenge(2000))
    webhook.decision |= {"maxPrice": ceiling(1000.5), "expiry": int(time.time()) + 600}
    cached = await service.pay(challenge(1000), after=first)
    assert cached.state["AuthMaxPrice"] == "1000.5"
    later = [await service.pay(challenge(price, per=2), after=cached) for price in (2001, 2002)]
    assert ([answer.status for answer in later], len(webhook.calls)) == ([200, 481], 3)


async def test_another_webhook_url_or_header_ends_a_cached_approval(signer, webhook, tmp_path):
    settings = {
        "keystore_file": str(tmp_path / "key.json"),
        "auth_webhook": webhook.url,
        "auth_webhook_headers": "A: 1,B: 2",
    }
    webhook.decision = {"status": 200, "expiry": int(time.time()) + 600}
    first = await (await signer(**settings)).pay()
    webhook.decision = {"status": 401}
    for change, status in (
        ({"auth_webhook_headers": "b: 2,a: 1"}, 200),
        ({"auth_webhook_headers": "A: 1,B: 3"}, 401),
        ({"auth_webhook": webhook.url + "2"}, 401),
    ):
        assert (await (await signer(**settings | change)).pay(after=first)).status == status


async def test_an_established_auth_id_cannot_change(signer, webhook):
    plain = await signer()
    named = await plain.pay(after=await plain.pay(), headers=claiming("ann"))
    assert (await plain.pay(after=named)).state["AuthID"] == "ann"
    assert (await plain.pay(after=named, headers=claiming("bob"))).status == 403

    service = await signer(auth_webhook=webhook.url)
    webhook.decision = {"status": 200, "auth_id": "acct-1"}
    first = await service.pay(headers=claiming("ann"))
    assert (await service.pay(after=first, headers=claiming("bob"))).state["AuthID"] == "acct-1"
    webhook.decision = {"status": 200, "auth_id": "acct-2"}
    assert (await service.pay(after=first)).status == 403


@pytest.mark.parametrize(
    ("verdict", "status"),
    [
        (lambda: None, 200),
        (lambda: True, 200),
        (lambda: Approval("ann", max_price=1000), 200),
        (lambda: Approval(max_price=999), 481),
        (lambda: False, 403),
        (lambda: Refusal(429, "slow down"), 429),
        (lambda: "no", 500),
        (lambda: Approval(auth_id=7), 500),
        (lambda: 1 / 0, 500),
    ],
)
async def test_a_plugin_decides_beside_the_webhook(signer, webhook, verdict, status):
    class Policy:
        @hookimpl
        async def authorize_signing(self, state):
            if isinstance(answer := verdict(), Refusal):
                raise answer
            return answer

    service = await signer(Policy(), auth_webhook=webhook.url)
    assert ((await service.pay()).status, len(webhook.calls)) == (status, status == 200)


async def test_a_recorder_that_fails_withholds_the_payment(signer):
    class Broken:
        @hookimpl
        def record_payment(self):
            raise OSError("/secret/path")

    answer = await (await signer(Broken())).pay()
    assert answer.status == 500
    assert answer.body == {"error": {"message": "the payment could not be made"}}
