"""Proofs that are refused before the facilitator or the app hears of them."""

import asyncio
import base64
import time

from ce_gateway import Refusal
from ce_gateway_x402.selling.verifications import MAX_QUEUED_PER_CLIENT, VerificationQueue
from tests.support.waiting import eventually
from tests.x402.parties import PRICE, answering, decoded, encoded, paying


def bad_proofs(payer):
    def edited(part, **changes):
        proof = payer.proof()
        parts = {"top": proof, **proof, **proof["payload"]}
        parts[part].update(changes)
        return paying(proof)

    for text in ("", "!!", "é", encoded([]), encoded({}), base64.b64encode(b"[" * 5000).decode()):
        yield {"PAYMENT-SIGNATURE": text}, 400, "malformed_proof"
    for value in ("-1", "1e4", "0x2710", " 10000", "١", str(2**256), 1.5, True, None):  # noqa: RUF001
        yield edited("authorization", value=value), 400, "malformed_proof"
    for nonce in ("0x12", "12" * 32, "0x" + "zz" * 32, "0x" + "12 " * 32, 5):
        yield edited("authorization", nonce=nonce), 400, "malformed_proof"
    yield edited("payload", signature="0x"), 400, "malformed_proof"
    yield edited("top", x402Version=3), 400, "malformed_proof"
    yield payer.headers() | {"X-PAYMENT": encoded(payer.proof())}, 400, "malformed_proof"
    yield edited("top", padding="x" * 5000), 400, "proof_too_large"
    yield edited("accepted", scheme="upto"), 402, "wrong_scheme"
    yield edited("accepted", network="eip155:8453"), 402, "wrong_network"
    yield edited("accepted", asset=payer.address), 402, "wrong_asset"
    yield payer.headers(to=payer.address), 402, "wrong_recipient"
    yield payer.headers(value=PRICE - 1), 402, "amount_too_low"
    yield payer.headers(value=PRICE + 1), 402, "amount_too_high"
    yield payer.headers(seconds=-1), 402, "proof_expired"
    yield payer.headers(seconds=5), 402, "proof_expired"
    yield payer.headers(seconds=86400), 402, "proof_too_long"
    yield payer.headers(validAfter=int(time.time()) + 200), 402, "proof_too_early"


async def test_a_bad_proof_gets_a_4xx_that_names_the_cause(seller, facilitator, app, payer, http):
    gateway = await seller()
    for headers, status, reason in bad_proofs(payer):
        response = await http.get(gateway.url, headers=headers)
        assert (response.status, response.headers["Gateway-Refusal"]) == (status, reason), headers
        if status == 402:
            required = decoded(response.headers["PAYMENT-REQUIRED"])
            assert required["error"] == (await response.json())["error"] != "payment required"
    assert facilitator.asked["verify"] == app.requests == []


async def test_a_flood_of_false_proofs_makes_few_facilitator_calls_at_once(
    seller, facilitator, app, payer, http
):
    at_once, seen, go = [], [], asyncio.Event()

    async def refuses(request):
        at_once.append(request)
        seen.append(len(at_once))
        await go.wait()
        await asyncio.sleep(0.002)
        at_once.pop()
        return await answering(400, isValid=False, invalidReason="invalid_signature")(request)

    facilitator.verify, gateway, flood = refuses, await seller(max_verifications=4), []
    proof = payer.proof()
    for number in range(100):
        proof["payload"]["authorization"]["nonce"] = f"0x{number:064x}"
        flood.append(asyncio.ensure_future(http.get(gateway.url, headers=paying(proof))))
    await eventually(lambda: len(at_once) >= 4)
    go.set()
    assert {each.status for each in await asyncio.gather(*flood)} == {402}
    assert (max(seen), len(seen), app.requests) == (4, 100, [])


async def test_one_client_can_neither_fill_the_queue_nor_keep_another_waiting():
    gate, order = VerificationQueue(1), []

    async def verify(client):
        await gate.enter(client)
        order.append(client)
        gate.leave(client)

    await gate.enter("flood")
    clients = ["flood"] * MAX_QUEUED_PER_CLIENT + ["honest"]
    tasks = [asyncio.create_task(verify(client)) for client in clients]
    await asyncio.sleep(0)
    tasks[5].cancel()
    gate.leave("flood")
    tasks[0].cancel()  # It has just been given its turn.
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert [each.reason for each in results if isinstance(each, Refusal)] == ["facilitator_busy"]
    assert (order[0], len(order)) == ("honest", MAX_QUEUED_PER_CLIENT - 2)
    await asyncio.wait_for(verify("later"), 5)
