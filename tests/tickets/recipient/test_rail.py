"""Which payments are credited, and which are refused."""

import asyncio
import base64
import random
import time

import pytest

from ce_gateway_tickets.chain.interface import Funds
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol import wire_pb2 as pb
from ce_gateway_tickets.protocol.keys import Key
from ce_gateway_tickets.protocol.ticket import M, minimal
from tests.support.anvil import BY_HAND
from tests.support.books import all_balances, exactly_paid_in
from tests.support.programs import free_port
from tests.support.proofs import lifetimes
from tests.support.tickets import Payer
from tests.tickets.prices import CERTAIN, FEE, FIXED, PER_SECOND


def edited(headers, name, edit):
    message = wire.decode(pb.Payment if name == wire.PAYMENT else pb.SegData, headers[name])
    edit(message)
    return headers | {name: wire.encode(message)}


async def credited(orch):
    return sum(map(exactly_paid_in, (await all_balances(orch.gateway.store)).values()))


async def test_one_ticket_buys_one_fixed_call_and_the_app_sees_no_payment(world, app):
    orch = await world.open(FIXED, "single-shot")
    challenge = await world.challenge()
    head, info = world.chain.head(), challenge.info
    assert challenge.payment_url == f"{orch.url}/apps/r1/session/{challenge.manifest_id}/payment"
    assert challenge.body["orchestrator"] == info.transcoder == orch.url
    assert info.address == challenge.params.recipient == world.key.address
    assert (challenge.price, info.price_info.pixelsPerUnit) == (FEE, 1)
    assert 0 < challenge.params.expiration_block - head.block <= 40
    assert info.auth_token.expiration == pytest.approx(time.time() + 3600, abs=60)

    headers = challenge.pay(1)
    assert [(await world.ask(headers)).status for _ in range(2)] == [200, 403]
    assert (await world.ask(challenge.pay(1))).status == 402
    (request,) = app.requests
    assert not any(name in request.headers for name in headers)
    assert await credited(orch) == challenge.params.ev
    assert await orch.metric("tickets_accepted_total") == 1


async def test_payment_headers_reach_no_app_by_a_session_a_proxy_or_a_free_call(dev, app, http):
    orch = await dev.open()
    await orch.register(runner_id="free", mode="single-shot", proxy=True)
    challenge = await dev.session()
    headers = challenge.pay()
    for path in (f"apps/r1/session/{challenge.manifest_id}/app", "apps/free/app", "run/free"):
        assert (await http.get(f"{orch.url}/{path}", headers=headers)).status == 200
    assert [name for request in app.requests for name in headers if name in request.headers] == []


async def test_of_racing_first_payments_for_one_manifest_one_buys_a_call(dev, app):
    orch = await dev.open(FIXED, "single-shot")
    challenge = await dev.challenge()
    answers = await asyncio.gather(*map(dev.ask, [challenge.pay(), challenge.pay()] * 5))
    assert sorted(answer.status for answer in answers) == [200] + [402] * 5 + [403] * 4
    assert (len(app.requests), await credited(orch)) == (1, challenge.params.ev)


async def test_of_racing_copies_of_a_payment_one_is_credited(dev):
    orch = await dev.open()
    challenge = await dev.session()
    headers = challenge.pay(30)
    answers = await asyncio.gather(*(dev.top_up(challenge, headers) for _ in range(10)))
    assert sorted(answer.status for answer in answers) == [200] + [403] * 9
    assert await credited(orch) == 31 * challenge.params.ev


async def test_a_batch_counts_whole_or_not_at_all_in_any_order(dev):
    orch = await dev.open()
    challenge = await dev.session()
    for nonces, status in (
        ([599, 7], 200),
        ([8, 7], 403),
        ([8, 8], 403),
        ([8, 0], 403),
        ([8, 600], 403),
        ([8, 2**32 + 9], 403),
        ([], 403),
        (range(8, 109), 403),
        (range(8, 108), 200),
    ):
        assert (await dev.top_up(challenge, challenge.pay(nonces=nonces))).status == status, nonces
    assert await credited(orch) == 103 * challenge.params.ev


async def test_a_top_up_answers_with_its_challenge(dev):
    await dev.open()
    challenge = await dev.session()
    reply = await (await dev.top_up(challenge, challenge.pay())).json()
    assert len(reply) == 4 and reply.items() <= challenge.body.items()


async def test_a_payment_cannot_move_to_another_runner_session_or_payer(dev):
    orch = await dev.open()
    await orch.register(runner_id="r2", **dev.runner)
    first, second, unopened = await dev.session(), await dev.session(), await dev.challenge()
    assert (await dev.ask(unopened.pay(), "r2")).status == 403
    assert (await dev.top_up(second, first.pay())).status == 403
    moved = first.pay() | {wire.SEGMENT: second.pay()[wire.SEGMENT]}
    assert (await dev.top_up(second, moved)).status == 403
    unopened.payer = first.payer = Payer()
    assert (await dev.ask(unopened.pay())).status == 403
    assert (await dev.top_up(first, first.pay())).status == 403
    assert await credited(orch) == 2 * first.params.ev


async def test_parameters_that_the_payer_has_changed_are_refused(dev):
    await dev.open()

    def shift_a_byte(info):
        params = info.ticket_params
        params.face_value, params.win_prob = (
            params.face_value + params.win_prob[:1],
            params.win_prob[1:],
        )

    for edit in (
        shift_a_byte,
        lambda info: setattr(info.ticket_params, "face_value", minimal(10**16)),
        lambda info: setattr(info.ticket_params, "win_prob", minimal(M - 1)),
        lambda info: setattr(info.ticket_params, "expiration_block", minimal(2**40)),
        lambda info: setattr(info.ticket_params, "recipient", Key.generate().address),
        lambda info: setattr(info.ticket_params, "recipient_rand_hash", bytes(32)),
        lambda info: setattr(info.ticket_params, "seed", b"\1"),
        lambda info: setattr(info.ticket_params.expiration_params, "creation_round", 1),
        lambda info: setattr(info.price_info, "pricePerUnit", 1),
        lambda info: setattr(info.price_info, "pixelsPerUnit", 2),
        lambda info: setattr(info.auth_token, "expiration", 2**40),
    ):
        challenge = await dev.challenge()
        edit(challenge.info)
        assert (await dev.ask(challenge.pay())).status == 403


async def test_malformed_headers_get_their_status_and_spend_nothing(dev):
    await dev.open()
    challenge = await dev.session()
    good = challenge.pay(2)
    for junk in ("!!!", "QUJD=", "\u00e9", base64.b64encode(b"\xff" * 40).decode(), "CgA="):
        assert (await dev.top_up(challenge, good | {wire.PAYMENT: junk})).status == 403
        assert (await dev.top_up(challenge, good | {wire.SEGMENT: junk})).status == 402
        assert (await dev.ask(good | {wire.SEGMENT: junk})).status == 403
    for name, edit in (
        (wire.PAYMENT, lambda m: setattr(m, "sender", m.sender[1:])),
        (wire.PAYMENT, lambda m: setattr(m.ticket_params, "face_value", bytes([1] * 33))),
        (wire.PAYMENT, lambda m: setattr(m.ticket_params, "win_prob", b"")),
        (wire.PAYMENT, lambda m: setattr(m.expiration_params, "creation_round", -1)),
        (wire.PAYMENT, lambda m: setattr(m.ticket_sender_params[1], "sig", bytes(65))),
        (wire.PAYMENT, lambda m: setattr(m.ticket_sender_params[1], "sender_nonce", 99)),
        (wire.SEGMENT, lambda m: setattr(m, "hash", b"")),
        (wire.SEGMENT, lambda m: setattr(m, "sig", Key.generate().sign(b"other"))),
    ):
        assert (await dev.top_up(challenge, edited(good, name, edit))).status == 403
    assert (await dev.top_up(challenge, {})).status == 402
    assert (await dev.top_up(challenge, good)).status == 200


async def test_one_copy_of_the_creation_round_is_enough(dev):
    await dev.open()
    challenge = await dev.session()
    for holder in (lambda m: m, lambda m: m.ticket_params):
        headers = edited(
            challenge.pay(), wire.PAYMENT, lambda m, h=holder: h(m).ClearField("expiration_params")
        )
        assert (await dev.top_up(challenge, headers)).status == 200


async def test_parameters_end_at_their_expiration_block(world):
    await world.open()
    challenge = await world.session(50)
    await world.blocks(challenge.params.expiration_block - world.chain.head().block)
    response = await world.top_up(challenge, challenge.pay())
    assert response.status == 503
    assert "parameters have expired" in await response.text()


async def test_tickets_may_wait_only_until_their_parameters_expire(dev):
    seen = lifetimes(await dev.open(FIXED, "single-shot", tickets={"params_lifetime_blocks": 500}))
    early, late = await dev.challenge(), await dev.challenge()
    await dev.ask(early.pay())
    await dev.blocks(400)
    await dev.ask(late.pay())
    assert 490 < seen[0] <= 500 and 90 < seen[1] <= 100


@pytest.mark.parametrize(("is_arbitrum", "seconds"), [(True, 420), (False, 35)])
async def test_the_time_that_tickets_have_left_allows_for_a_step_of_blocks(
    ethereum, is_arbitrum, seconds
):
    async def with_l1_number(call, forward):
        reply = await forward()
        reply["result"]["l1BlockNumber"] = reply["result"]["number"]
        return reply

    if is_arbitrum:
        ethereum.relay.intercept["eth_getBlockByNumber"] = with_l1_number
    seen = lifetimes(await ethereum.open(FIXED, "single-shot", chain=BY_HAND))
    await ethereum.look()
    early, late = await ethereum.challenge(), await ethereum.challenge()
    await ethereum.ask(early.pay())
    await ethereum.blocks(38)
    assert (await ethereum.ask(late.pay())).status == 200
    assert seconds - 10 < seen[0] <= seconds and -5 < seen[1] <= 0


async def test_an_auth_token_lasts_an_hour_though_the_chain_stands_still(ethereum, monkeypatch):
    await ethereum.open(chain={"wei_per_usd": 5 * 10**14})
    challenge = await ethereum.session(50)
    monkeypatch.setattr(time, "time", lambda: challenge.info.auth_token.expiration + 1)
    response = await ethereum.top_up(challenge, challenge.pay())
    assert response.status == 403
    assert "auth token has expired" in await response.text()


async def test_a_fee_for_a_call_that_never_reached_the_app_is_good_once_more(dev, app):
    orch = await dev.open(FIXED, "single-shot", tickets={"params_lifetime_blocks": 1000})
    await orch.register(
        secret=dev.secret, runner_url=f"http://127.0.0.1:{free_port()}", **dev.runner
    )
    challenge, late = await dev.challenge(), (await dev.challenge()).pay()
    headers = challenge.pay()
    assert [(await dev.ask(each)).status for each in (headers, late)] == [502, 502]
    await orch.register(secret=dev.secret, **dev.runner)
    assert [(await dev.ask(headers)).status for _ in range(2)] == [200, 403]
    await dev.blocks(1000)
    assert (await dev.ask(late)).status == 403
    assert len(app.requests) == 1
    assert await credited(orch) == 2 * challenge.params.ev


async def test_a_disk_fault_answers_503_and_the_same_payment_then_counts(dev):
    orch = await dev.open(tickets=CERTAIN)
    challenge = await dev.session(20)
    database, headers = await orch.gateway.store.open(), challenge.pay(2)
    full = "CREATE TRIGGER full BEFORE INSERT ON entries BEGIN SELECT RAISE(FAIL, 'full'); END"
    await database.run(lambda db: db.execute(full))
    assert (await dev.top_up(challenge, headers)).status == 503
    await database.run(lambda db: db.execute("DROP TRIGGER full"))
    assert len(await dev.winners()) == 20
    assert (await dev.top_up(challenge, headers)).status == 200
    assert await orch.metric("ticket_winners_total") == len(await dev.winners()) == 22


async def test_no_ticket_is_taken_while_there_is_no_room_for_a_winner(dev):
    await dev.open(tickets=CERTAIN | {"max_winners": 20})
    challenge = await dev.session(20)
    assert (await dev.top_up(challenge, challenge.pay())).status == 503
    assert "max_winners" in await dev.readiness()


@pytest.mark.parametrize("seed", range(3))
async def test_credit_is_exactly_the_value_of_distinct_verified_tickets(dev, seed):
    rng = random.Random(seed)
    orch = await dev.open(tickets={"face_value": 10**12, "params_lifetime_blocks": 3000})
    challenges = [await dev.session(50) for _ in range(3)]
    spent = {(challenge, nonce) for challenge in challenges for nonce in range(1, 51)}
    stopped = set()
    for step in range(120):
        challenge = rng.choice(challenges)
        if step in (80, 100):
            await orch.http.post(challenge.payment_url.replace("/payment", "/stop"))
            stopped.add(challenge)
        nonces = [rng.randrange(45, 110) for _ in range(rng.randint(1, 3))]
        headers, damaged = challenge.pay(nonces=nonces), rng.random() < 0.4
        if damaged:
            name = rng.choice([wire.PAYMENT, wire.SEGMENT])
            data = bytearray(base64.b64decode(headers[name]))
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            headers[name] = base64.b64encode(data).decode()
        before = await credited(orch)
        status = (await dev.top_up(challenge, headers)).status
        gained = (await credited(orch) - before) / challenge.params.ev
        tickets = {(challenge, nonce) for nonce in nonces}
        fresh = len(tickets - spent) == len(nonces) and challenge not in stopped
        if damaged and status == 200:
            # A changed tag can turn a whole field into an unknown one, which is skipped.
            kept = wire.decode(pb.Payment, headers[wire.PAYMENT]).ticket_sender_params
            tickets = {(challenge, each.sender_nonce) for each in kept} & tickets - spent
        elif not damaged:
            assert (status == 200) == fresh
        assert status in (200, 402, 403, 404)
        assert gained == (len(tickets) if status == 200 else 0)
        spent |= tickets if status == 200 else set()
    assert await credited(orch) == len(spent) * challenges[0].params.ev


async def test_no_answer_tells_a_payer_how_its_tickets_would_draw(dev):
    await dev.open(tickets=CERTAIN | {"face_value": 8 * PER_SECOND, "params_lifetime_blocks": 1000})
    challenge = await dev.session(40)
    # Four tickets at odds of one in four: about every fourth batch has more than one winner.
    room = (len(await dev.winners()) + 1) * challenge.params.face_value

    async def room_for_one_winner(*_):
        face_value = challenge.params.face_value
        return Funds(max(room - face_value, face_value), 0, face_value, 0)

    dev.chain.funds = room_for_one_winner
    # The manifest is spent, so these tries cost the payer nothing.
    assert {(await dev.ask(challenge.pay(4))).status for _ in range(60)} == {402}


async def test_strangers_whose_funds_are_being_read_do_not_crowd_out_a_session(dev, monkeypatch):
    await dev.open(tickets={"params_lifetime_blocks": 1000})
    challenge, newcomer = await dev.session(), await dev.challenge(Payer())
    monkeypatch.setattr("ce_gateway_tickets.chain.interface.MAX_FUNDS_READS", 0)
    dev.chain.forget_funds()
    assert (await dev.ask(newcomer.pay())).status == 503
    assert (await dev.top_up(challenge, challenge.pay())).status == 200
