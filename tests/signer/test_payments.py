"""What the signer signs, and the state that carries a session."""

import asyncio
import base64
import json
import random
import re
import uuid
from datetime import UTC, datetime
from fractions import Fraction

import pytest

from ce_gateway_tickets.chain.network import network_of
from ce_gateway_tickets.keystore import write_keystore
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol.keys import Key, checksummed, parse_address, recover
from tests.support.programs import ROOT
from tests.support.signer import RECIPIENT, SIGNER, Recorder, challenge
from tests.tickets.prices import LIVE

VECTORS = json.loads((ROOT / "tests" / "tickets" / "protocol" / "vectors.json").read_text())[
    "vectors"
]


@pytest.fixture
def keystore(tmp_path):
    def keystore(key):
        path = tmp_path / f"{key.address.hex()}.json"
        write_keystore(path, key, "hunter2", light=True)
        return {"keystore_file": str(path), "keystore_password": "hunter2"}

    return keystore


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
async def test_its_bytes_are_those_of_the_vectors(signer, keystore, vector, monkeypatch):
    inputs, encoded = vector["inputs"], vector["protobuf_base64"]
    key = Key(bytes.fromhex(inputs["payer_private_key"][2:]))
    most = int(Fraction(vector["ev"]) * 600) + 1
    service = await signer(**keystore(key), max_fixed_price="1e30", max_batch_ev=most)
    identity = await service.http.post(f"{service.url}/sign-orchestrator-info")
    assert await identity.json() == {
        "address": vector["payer_address"],
        "signature": vector["identity_signature"]["legacy"],
    }

    # The vectors' times and amounts are not meant to pass policy, so policy is taken out.
    async def passes(*_):
        pass

    nonces = [ticket["nonce"] for ticket in vector["tickets"]]
    module = "ce_gateway_signer.signer"
    monkeypatch.setattr(f"{module}.utc_now", lambda: datetime.fromtimestamp(0, UTC))
    monkeypatch.setattr(f"{module}.Signer._precheck", passes)
    monkeypatch.setattr(f"{module}.fees.batch_size", lambda *_: max(nonces))
    answer = await service.pay(
        encoded.get("orchestrator_info_extra_fields", encoded["orchestrator_info"])
    )
    assert answer.body["segCreds"] == encoded["seg_data"]
    payment = answer.payment
    kept = [each for each in payment.ticket_sender_params if each.sender_nonce in nonces]
    del payment.ticket_sender_params[:]
    payment.ticket_sender_params.extend(kept)
    assert wire.encode(payment) == encoded["payment"]


async def test_a_live_session_opens_with_ten_seconds_and_then_pays_as_it_goes(signer, signer_clock):
    service, info = await signer(), challenge(price=1000, ev=3000)
    first = await service.pay(info, "live", app="echo")
    assert first.nonces == [1, 2, 3, 4]
    state = first.state
    assert re.fullmatch("[0-9a-f]{32}", state.pop("StateID"))
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z", state.pop("LastUpdate"))
    assert state == {
        "Version": 1,
        "PMSessionID": f"0x{info.ticket_params.recipient_rand_hash.hex()}",
        "OrchestratorAddress": f"0x{RECIPIENT.hex()}",
        "App": "echo",
        "Type": "live",
        "ManifestID": "manifest-1",
        "SenderNonce": 4,
        "Balance": "2000",
        "PrepaidMicros": 0,
        "InitialPricePerUnit": 1000,
        "InitialPixelsPerUnit": 1,
        "SequenceNumber": 0,
        "AuthID": "",
        "AuthExpiry": 0,
        "AuthPolicy": "",
        "AuthMaxPrice": "",
        "AuthClaim": "",
        "FeeWei": "10000",
        "FeeUSD": "0.00000000002",
    }
    signed = [base64.b64decode(first.body["state"][part]) for part in ("state", "sig")]
    assert recover(*signed) == parse_address(await service.address()) == first.payment.sender

    signer_clock(6)
    second = await service.pay(info, "live", first, app="echo")
    assert (second.nonces, second.state["Balance"]) == ([5, 6], "2000")
    assert (second.state["SequenceNumber"], second.state["FeeWei"]) == (1, "6000")
    assert await service.metric("signer_tickets_total", type="live") == 6
    assert await service.metric("signer_fees_wei_total") == 16_000
    assert await service.metric("signer_ticket_value_wei_total") == 18_000


async def test_a_cycle_that_credit_covers_is_skipped_and_billed_with_the_next(signer, signer_clock):
    recorder = Recorder()
    service = await signer(recorder)
    first = await service.pay(challenge(price=10, ev=1000), "live")
    smaller = challenge(price=10, ev=100)
    signer_clock(3)
    skipped = await service.pay(smaller, "live", first)
    assert (skipped.status, list(skipped.body), len(recorder.events)) == (482, ["error"], 1)
    signer_clock(97)
    assert (await service.pay(smaller, "live", first)).state["FeeWei"] == "1000"


async def test_credit_is_topped_up_to_one_tickets_value_though_it_covers_the_fee(signer):
    service, info = await signer(), challenge(price=100, ev=1000)
    first = await service.pay(info)
    second = await service.pay(info, after=first)
    assert (first.nonces, first.state["Balance"]) == ([1], "900")
    assert (second.nonces, second.state["Balance"]) == ([2], "1800")
    assert (await service.pay(info, after=second)).status == 482


@pytest.mark.parametrize("seed", range(3))
async def test_ten_minutes_cost_ten_minutes_and_the_opening_credit(signer, signer_clock, seed):
    draw, recorder = random.Random(seed), Recorder()
    service, offer = await signer(recorder), {"price": 7000, "per": 3, "ev": 997}
    answer, elapsed = await service.pay(challenge(**offer), "live"), 0
    tickets = len(answer.nonces)
    while elapsed < 600:
        step = Fraction(draw.choice([3001, 3040, draw.randrange(1000, 9000)]), 1000)
        elapsed += step
        signer_clock(float(step))
        answer = await service.pay(challenge(**offer), "live", answer)
        tickets += len(answer.nonces)
    seconds_paid = (tickets * 997 - Fraction(answer.state["Balance"])) / Fraction(7000, 3)
    assert 0 <= seconds_paid - 10 - elapsed < 1
    assert sum(event["data"]["billable_secs"] for event in recorder.events) == 10 + elapsed


@pytest.mark.parametrize("gap", [60, 600, 3599.5])
@pytest.mark.parametrize(
    ("offer", "tickets", "seconds"),
    [
        ({"price": 5 * 10**11, "ev": 10**12}, 20, 40),
        ({"price": 1000, "ev": 300}, 100, 30),
        ({"price": 10**13, "per": 7, "ev": 3 * 10**12}, 6, 13),
    ],
    ids=["max_batch_ev", "a hundred tickets", "with credit"],
)
async def test_after_an_outage_a_session_catches_up_by_one_batch_and_no_more(
    signer, signer_clock, gap, offer, tickets, seconds
):
    service = await signer(recorder := Recorder())
    first = await service.pay(challenge(**offer), "live")
    signer_clock(gap)
    renewed = challenge(**offer, auth_lasts=7200)
    caught_up = await service.pay(renewed, "live", first)
    assert len(caught_up.nonces) == tickets
    signer_clock(3)
    await service.pay(renewed, "live", caught_up)
    events, price = [each["data"] for each in recorder.events], Fraction(offer["price"])
    assert [each["billable_secs"] for each in events] == [10, seconds, 3]
    fees = [round(count * price / offer.get("per", 1)) for count in (10, seconds, 3)]
    assert [int(each["computed_fee"]) for each in events] == fees


async def test_a_gap_of_over_an_hour_is_not_billed(signer, signer_clock):
    service, info = await signer(), challenge(price=1, ev=100, auth_lasts=10_000)
    first = await service.pay(info, "live")
    signer_clock(3600)
    assert (await service.pay(info, "live", first)).state["FeeWei"] == "3600"
    signer_clock(0.001)
    assert (await service.pay(info, "live", first)).status == 400


async def test_a_replica_with_the_key_continues_a_session_even_if_its_clock_is_behind(
    signer, keystore, signer_clock
):
    shared, info = keystore(Key.generate()), challenge()
    one, two, stranger = await signer(**shared), await signer(**shared), await signer()
    first = await one.pay(info, "live")
    signer_clock(-30)
    second = await two.pay(info, "live", first)
    assert (second.nonces, second.state["StateID"]) == ([11], first.state["StateID"])
    assert second.state["LastUpdate"] == first.state["LastUpdate"]
    assert (await stranger.pay(info, "live", first)).status == 400


async def test_tickets_signed_again_from_old_state_are_recorded_but_not_credited(
    signer, orchestrator, http
):
    tickets = {"params_lifetime_blocks": 1000}
    orch = await orchestrator(sections={"chain": SIGNER["chain"], "tickets": tickets})
    orch.gateway.clock.now = lambda: 1
    await orch.register(price_info=LIVE)
    service = await signer(recorder := Recorder())
    asked = await orch.try_reserve(headers={wire.PAYER: await service.address()})
    offer = await asked.json()
    info, named = offer["payment_params"], {"ManifestID": offer["manifest_id"]}
    first = await service.pay(info, "live", **named)
    await orch.reserve(headers=first.payment_headers)

    once, again = [await service.pay(info, "live", first, **named) for _ in range(2)]
    assert once.nonces[0] == again.nonces[0] == first.nonces[-1] + 1
    assert len({event["id"] for event in recorder.events}) == 3
    for answer, status in (once, 200), (again, 403):
        top_up = await http.post(offer["payment_url"], headers=answer.payment_headers)
        assert top_up.status == status


async def test_new_randomness_resets_the_nonce_and_keeps_the_sequence_and_balance(signer):
    service = await signer()
    first = await service.pay(challenge(price=2500))
    second = await service.pay(challenge(price=2500), after=first)
    assert (first.nonces, second.nonces) == ([1, 2, 3], [1, 2])
    assert (second.state["SequenceNumber"], second.state["Balance"]) == (1, "0")


async def test_a_carried_nonce_of_500_needs_a_refresh_and_599_is_the_last(signer):
    service, same = await signer(), {"rand_hash": b"r" * 32}
    full, answer = challenge(price=100_000, **same), None
    for _ in range(4):
        answer = await service.pay(full, after=answer)
    at_499 = await service.pay(challenge(price=99_000, **same), after=answer)
    assert (await service.pay(full, after=at_499)).nonces[-1] == 599
    at_500 = await service.pay(full, after=answer)
    refused = await service.pay(challenge(**same), after=at_500)
    assert (at_500.nonces[-1], refused.status) == (500, 480)
    assert (await service.pay(challenge(), after=at_500)).nonces == [1]


async def test_what_is_about_to_expire_needs_a_refresh(signer, signer_clock, monkeypatch):
    service = await signer()
    chain = (await network_of(service.gateway)).chain
    head = chain.head()
    monkeypatch.setattr(chain, "head", lambda: head)
    stale, fresh = challenge(), challenge()
    stale.auth_token.expiration = int(signer_clock(0)) + 180
    fresh.auth_token.expiration = stale.auth_token.expiration + 1
    for info in stale, challenge(expiration_block=head.block + 1):
        answer = await service.pay(info)
        assert answer.status == 480
        assert answer.headers["Livepeer-Orchestrator-URL"] == "https://orch.example.com:8935"
    for info in fresh, challenge(expiration_block=head.block + 2):
        assert (await service.pay(info)).status == 200

    hostile = challenge(auth_lasts=0)
    hostile.transcoder = "https://é/\r\nSet-Cookie: a"
    headers = (await service.pay(hostile)).headers
    assert headers["Livepeer-Orchestrator-URL"] == "https://%C3%A9/%0D%0ASet-Cookie:%20a"


async def test_an_event_describes_each_payment(signer, signer_clock):
    recorder = Recorder()
    service, info = await signer(recorder), challenge(price=1001, per=2, ev=3000)
    first = await service.pay(info, "live", app="echo", headers={"Signer-Auth-Id": "ann"})
    signer_clock(2.25)
    second = await service.pay(info, "live", first, app="echo")
    await service.pay()
    opening, event, fixed = recorder.events

    times = [answer.state["LastUpdate"] for answer in (first, second)]
    then = int(Fraction(str(datetime.fromisoformat(times[0]).timestamp())) * 1000)
    assert uuid.UUID(event.pop("id")).version == 4
    assert re.fullmatch("[0-9a-f]{32}", event["data"].pop("request_id"))
    assert event == {
        "type": "create_signed_ticket",
        "timestamp": str(then + 2250),
        "gateway": "",
        "data": {
            "session_id": first.state["StateID"],
            "session_status": "continuing",
            "app": "echo",
            "manifest_id": "manifest-1",
            "pm_session_id": first.state["PMSessionID"],
            "auth_id": "ann",
            "pipeline": "live",
            "payer_address": await service.address(),
            "orch_address": checksummed(RECIPIENT),
            "orch_url": "https://orch.example.com:8935",
            "current_time": times[1],
            "current_time_unix": then + 2250,
            "previous_time": times[0],
            "previous_time_unix": then,
            "billable_secs": 2.25,
            "pixels": 0,
            "session_balance": "2494",
            "computed_fee": "1502",
            "computed_fee_usd": "0.000000000003003",
            "cost": "500.5000000000",
            "sequence_number": 1,
            "num_tickets": 1,
        },
    }
    assert (opening["data"]["session_status"], opening["data"]["billable_secs"]) == ("new", 10)
    assert opening["data"]["previous_time"] == opening["data"]["current_time"]
    assert (fixed["data"]["pipeline"], fixed["data"]["billable_secs"]) == ("fixed", 0)


async def test_other_work_runs_while_a_hundred_tickets_are_signed(signer, monkeypatch):
    service, signed, sign = await signer(), [], Key.sign
    monkeypatch.setattr(Key, "sign", lambda key, message: signed.append(1) or sign(key, message))
    paying = asyncio.gather(*(service.pay(challenge(price=100_000)) for _ in range(6)))
    longest = 0
    while not paying.done():
        before = len(signed)
        await asyncio.sleep(0)
        longest = max(longest, len(signed) - before)
    assert [len(answer.nonces) for answer in await paying] == [100] * 6
    assert 0 < longest <= 16
