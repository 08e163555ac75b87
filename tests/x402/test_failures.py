"""What each of a facilitator's failures proves, in the words of real ones."""

import asyncio

import pytest
from aiohttp import web

from ce_gateway.payments import record_credit
from ce_gateway_x402.selling import pause
from tests.support.admin import Operator
from tests.support.orchestrator import metric
from tests.x402.parties import OUT_OF_GAS, PRICE, Payer, answering, refusal

HASH = "0x" + "ab" * 32
UNPAID_BILL = answering(402, errorType="payment_method_required", errorMessage="Add a card.")


def failing(reason, status=200, **fields):
    return answering(
        status, **{"success": False, "errorReason": reason, "transaction": ""} | fields
    )


async def unknown(gateway, http):
    return (await Operator.of(gateway, http).get("x402/unknown"))["unknown"]


async def test_a_failure_that_proves_nothing_is_unknown_and_bars_nobody(
    seller, facilitator, payer, http, no_pause
):
    reasons = [
        *("invalid_exact_evm_failed_to_get_receipt", "invalid_exact_evm_transaction_failed"),
        *("settle_exact_node_failure", "settle_exact_failed_onchain", "node_failure"),
        *("duplicate_settlement", "unknown_error", "unexpected_error", "transaction_failed"),
        *("invalid_exact_evm_failed_to_execute_transfer", "invalid_exact_evm_nonce_already_used"),
        *("invalid_payload", "transaction_simulation", "signature_service_down", "", None, [1]),
    ]
    faults = [failing(reason, status) for reason in reasons for status in (200, 400, 429, 500)]
    faults += [
        failing("insufficient_funds", transaction=HASH),
        failing("invalid_payment_expired", txHash=HASH),
        failing("insufficient funds for gas", transaction=HASH),
        answering(429, transaction=HASH),
        answering(402, error="settlement failed"),
        answering(400),
        answering(500, success=True, transaction=HASH),
        answering(success="true", transaction=HASH),
    ]
    gateway = await seller(failures_to_bar=1)
    for facilitator.settle in faults:
        answer = await http.get(gateway.url, headers=payer.headers())
        assert refusal(answer) == (503, "collection_unknown")
    assert len(await unknown(gateway, http)) == len(faults)


async def test_a_facilitator_that_has_sent_nothing_leaves_the_proof_good(
    seller, facilitator, payer, http, no_pause
):
    faults = [
        UNPAID_BILL,
        OUT_OF_GAS,
        failing("unexpected_error", 500, errorReasonDetails="gas required exceeds allowance (0)"),
        failing("invalid_payment_expired", 400),
        failing("invalid_payment_early", 400),
        failing("invalid_exact_evm_failed_to_verify_signature"),
        failing("invalid_exact_evm_failed_to_get_balance", 400),
        answering(400, errorType="invalid_request"),
        *map(answering, (401, 403, 404, 429)),
    ]
    gateway, headers = await seller(failures_to_bar=1), payer.headers()
    for facilitator.settle in faults:
        assert refusal(await http.get(gateway.url, headers=headers)) == (503, "facilitator_down")
    facilitator.settle = facilitator.settled
    assert (await http.get(gateway.url, headers=headers)).status == 200
    assert await unknown(gateway, http) == []


@pytest.mark.parametrize(
    "said", ["invalid_payment_expired", "invalid_exact_evm_payload_authorization_valid_before"]
)
async def test_a_proof_that_runs_out_while_the_app_works_is_no_strike(
    seller, facilitator, payer, http, said
):
    facilitator.settle = failing(said, 400)
    gateway = await seller(failures_to_bar=1, proof_lifetime="20s")
    for _ in range(2):
        answer = await http.get(gateway.url, headers=payer.headers(seconds=14))
        assert refusal(answer) == (402, "settlement_refused")


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("node_failure", (503, "facilitator_down")),
        ("unknown_error", (503, "facilitator_down")),
        ("invalid_payment_expired", (503, "facilitator_down")),
        ("invalid_payment_early", (503, "facilitator_down")),
        ("invalid_exact_evm_failed_to_verify_signature", (503, "facilitator_down")),
        ("invalid_exact_evm_failed_to_get_balance", (503, "facilitator_down")),
        ("invalid_exact_evm_token_name_mismatch", (503, "facilitator_down")),
        ("invalid_exact_evm_payload_authorization_to_address_kyt", (503, "facilitator_down")),
        ("invalid_exact_evm_payload_authorization_from_address_kyt", (402, "proof_refused")),
        ("invalid_payload", (402, "proof_refused")),
        ("invalid_signature", (402, "bad_signature")),
        ("invalid_exact_evm_insufficient_funds", (402, "insufficient_funds")),
        ("invalid_exact_evm_nonce_already_used", (402, "authorization_used")),
    ],
)
async def test_verifying_blames_the_payer_only_for_a_fault_of_its_proof(
    seller, facilitator, app, payer, http, said, expected
):
    approves, gateway, headers = facilitator.verify, await seller(), payer.headers()
    for status in (200, 400):
        facilitator.verify = answering(status, isValid=False, invalidReason=said)
        answer = await http.get(gateway.url, headers=headers)
        assert (refusal(answer), said in await answer.text(), app.requests) == (expected, True, [])
    facilitator.verify = approves
    assert (await http.get(gateway.url, headers=headers)).status == 200


@pytest.mark.parametrize(
    ("fault", "unpaid_calls", "why"),
    [
        (UNPAID_BILL, 1, "payment_method_required"),
        (OUT_OF_GAS, 1, "no gas"),
        (answering(401), 1, "401"),
        (answering(429), 3, "429"),
        (answering(502), 3, "502"),
        (failing("settle_exact_node_failure", 400), 3, "settle_exact_node_failure"),
    ],
)
async def test_sales_stop_when_the_facilitator_approves_and_does_not_settle(
    seller, facilitator, app, http, caplog, fault, unpaid_calls, why
):
    facilitator.settle, gateway = fault, await seller()
    answers = [await http.get(gateway.url, headers=Payer().headers()) for _ in range(6)]
    assert len(app.requests) == unpaid_calls
    assert list(map(refusal, answers[unpaid_calls:])) == [(503, "x402_paused")] * (6 - unpaid_calls)
    assert 1 <= int(answers[-1].headers["Retry-After"]) <= pause.FIRST_SECONDS
    status = await (await http.get(f"{gateway.urls['admin']}/status")).json()
    assert all(
        why in each for each in (await answers[-1].text(), caplog.text, status["x402_paused"])
    )
    assert await metric(http, gateway.urls["admin"], "x402_paused") == 1
    concerns = [each for found in await gateway.hooks.needs_attention.each() for each in found]
    assert [why in each["what"] for each in concerns if each["kind"] == "rail"] == [True]


async def test_a_pause_doubles_after_a_failed_trial_and_ends_with_a_settlement(
    seller, facilitator, app, payer, http, monkeypatch
):
    async def slow(request):
        await asyncio.sleep(0.1)
        return web.Response()

    async def four_calls():
        calls = (http.get(gateway.url, headers=payer.headers()) for _ in range(4))
        return sorted(map(refusal, await asyncio.gather(*calls)))

    now, paused = 1000.0, [(503, "x402_paused")]
    monkeypatch.setattr(pause, "monotonic", lambda: now)
    app.handlers["/"], facilitator.settle, gateway = slow, UNPAID_BILL, await seller()
    await four_calls()
    now += 5
    assert await four_calls() == [(503, "facilitator_down"), *paused * 3]
    facilitator.settle = facilitator.settled
    now += 9
    assert await four_calls() == paused * 4
    now += 1
    assert (200, None) in await four_calls()
    assert await four_calls() == [(200, None)] * 4
    assert await metric(http, gateway.urls["admin"], "x402_paused") == 0


async def test_a_balance_can_be_spent_during_a_pause(seller, facilitator, payer, http):
    facilitator.settle, gateway = UNPAID_BILL, await seller()
    await http.get(gateway.url, headers=payer.headers())
    who = "x402", payer.address.lower()
    await gateway.store.transact(lambda tx: record_credit(tx, *who, PRICE, 1))
    for expected in (200, None), (503, "x402_paused"):
        assert refusal(await http.get(gateway.url, headers=payer.headers())) == expected


@pytest.mark.parametrize("said", ["insufficient_funds", "invalid_exact_evm_nonce_already_used"])
async def test_payers_who_spoil_their_proofs_pause_nobody_else(seller, facilitator, http, said):
    async def reverts(request):
        facilitator.verify = answering(isValid=False, invalidReason=said)
        return await failing("transaction_failed", transaction=HASH)(request)

    approves, facilitator.settle, gateway = facilitator.verify, reverts, await seller()
    for _ in range(pause.FAILURES_TO_PAUSE + 1):
        facilitator.verify = approves
        answer = await http.get(gateway.url, headers=Payer().headers())
        assert refusal(answer) == (503, "collection_unknown")
