"""Malformed requests get a 400 that names the fault, and nothing is signed."""

import base64
import json
import random

from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol.ticket import M
from tests.support.signer import Recorder, challenge


def edited(edit):
    info = challenge()
    edit(info)
    return wire.encode(info)


def body(**fields):
    return json.dumps({"orchestrator": wire.encode(challenge()), "type": "fixed"} | fields).encode()


def with_ceiling(number, currency="wei", unit="fixed"):
    text = body(maxPrice={"price": "?", "currency": currency, "unit": unit})
    return text.replace(b'"?"', number.encode())


async def test_each_malformed_body_is_a_400(signer):
    service = await signer(recorder := Recorder())
    numbers = ("1e999999", "1e-999999", "1e" + "9" * 30, "9" * 5000, "NaN", '"NaN"', '"Infinity"')
    bodies = [
        *(b"", b"{", b"[]", b"null", b"7", b"\xff\xfe", b"[" * 100_000, b'{"app":"\\ud800"}'),
        body(padding="x" * (1 << 20)),
        *(b'{"type":"fixed"}', json.dumps({"orchestrator": wire.encode(challenge())}).encode()),
        *(body(type=kind) for kind in ("lv2v", "", None, 1, ["live"], {})),
        *(body(orchestrator=text) for text in ("", None, 5, "!!!", "é", "AAAA", "/////w==")),
        *(body(app=5), body(ManifestID=[]), body(ManifestID="other"), body(capabilities="CAE=")),
        *(body(state=state) for state in ("x", [], {"state": "!"}, {"sig": 1}, {"sig": "AAAA"})),
        body(state={"state": "e30=", "sig": base64.b64encode(bytes(64) + b"\x1b").decode()}),
        *map(with_ceiling, (*numbers, "-1", "0", "-0.0", "true", "null", "[]", '""')),
        *(with_ceiling("5000", "usd"), with_ceiling("5000", unit="seconds"), body(maxPrice=5)),
        *(body(maxPrice={}), body(maxPrice={"price": 5000})),
    ]
    challenges = [
        *(challenge(price=0), challenge(price=-1), challenge(per=0), challenge(manifest="")),
        *(challenge(recipient=bytes(20)), challenge(recipient=b"short"), challenge(face_value=0)),
        *(challenge(win_prob=0), challenge(win_prob=M), challenge(face_value=1 << 256)),
        *(challenge(rand_hash=b"short"), challenge(round_hash=bytes(32))),
        *(challenge(creation_round=0), challenge(expiration_block=0), challenge(win_prob=1)),
        *(challenge(recipient=b"r" * 21), challenge(round_hash=b"short")),
    ]
    bodies += [body(orchestrator=wire.encode(info)) for info in challenges]
    edits = [
        lambda info: info.auth_token.ClearField("token"),
        lambda info: info.ClearField("ticket_params"),
        lambda info: info.ticket_params.ClearField("expiration_params"),
    ]
    bodies += [body(orchestrator=edited(edit)) for edit in edits]
    for data in bodies:
        answer = await service.post(data=iter_once(data))
        assert answer.status == 400 and answer.message, data[:300]
    assert not recorder.events


async def iter_once(data):
    yield data


async def test_unknown_keys_nulls_and_any_letter_case_are_accepted(signer):
    fields = {"ORCHESTRATOR": wire.encode(challenge()), "Type": "fixed", "manifestid": ""}
    fields |= {"state": None, "maxPrice": None, "capabilities": "", "inPixels": [1]}
    assert (await (await signer()).post(json=fields)).state["ManifestID"] == "manifest-1"


async def test_a_challenge_is_read_by_protobufs_rules(signer):
    service, whole = await signer(), challenge(price=1000).SerializeToString()

    async def paid(data):
        return await service.pay(base64.b64encode(data).decode())

    # A second price_info with only a price in it; then field 3 as a number, and field 99.
    merged = await paid(whole + bytes.fromhex("1a 02 08 07"))
    skipped = await paid(whole + bytes.fromhex("18 07 9a06 01 00"))
    assert (merged.state["FeeWei"], skipped.state["FeeWei"]) == ("7", "1000")
    not_utf8, past_the_end = bytes.fromhex("0a 01 ff"), bytes.fromhex("0a 05 61")
    assert [(await paid(whole + tail)).status for tail in (not_utf8, past_the_end)] == [400, 400]


async def test_state_is_bound_to_its_session_and_cannot_be_edited(signer):
    service = await signer()
    first = await service.pay(app="echo")
    rich = json.dumps(first.state | {"Balance": "999"}).encode()
    forged = first.body["state"] | {"state": base64.b64encode(rich).decode()}
    misuses = [
        {"info": challenge(recipient=b"o" * 20)},
        {"info": challenge(manifest="manifest-2")},
        {"app": "other"},
        {"app": ""},
        {"type": "live"},
        {"state": forged},
        {"state": {"state": first.body["state"]["state"]}},
    ]
    for misuse in misuses:
        answer = await service.pay(**{"after": first, "app": "echo"} | misuse)
        assert answer.status == 400 and "state" in answer.message, misuse
    for _ in range(2):
        assert (await service.pay(after=first, app="echo")).state["SequenceNumber"] == 1


async def test_damaged_challenges_never_fail_the_signer(signer):
    service, draw, seen = await signer(), random.Random(3), set()
    whole = challenge(rand_hash=b"r" * 32, seed=b"s" * 32).SerializeToString()
    for _ in range(300):
        damaged = bytearray(whole)
        for _ in range(draw.randint(1, 3)):
            damaged[draw.randrange(len(damaged))] = draw.randrange(256)
        seen.add((await service.pay(base64.b64encode(damaged).decode())).status)
    assert {200, 400} <= seen <= {200, 400, 480, 481}


async def test_ever_new_price_divisors_cannot_grow_the_state_without_limit(signer):
    service = await signer()
    answer = await service.pay()
    for divisor in range(2**50, 2**50 + 300):
        answer = await service.pay(challenge(2**50 * 999, per=divisor), after=answer)
        if answer.status != 200:
            break
    assert answer.status == 400 and "divisor" in answer.message
