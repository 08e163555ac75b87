"""Encodings, against values that other implementations produced."""

import json
import random
from fractions import Fraction
from math import ceil
from pathlib import Path

import pytest

from ce_gateway_tickets.chain.contracts import redeem_calldata
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol import wire_pb2 as pb
from ce_gateway_tickets.protocol.keys import Key, checksummed, recover
from ce_gateway_tickets.protocol.ticket import (
    M,
    Ticket,
    identity_message,
    segment_message,
    win_prob_for,
)

VECTORS = json.loads(Path(__file__).with_name("vectors.json").read_text())["vectors"]
each_vector = pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"][:30])


def raw(text):
    return bytes.fromhex(text[2:])


def parts(vector):
    info = wire.decode(pb.OrchestratorInfo, vector["protobuf_base64"]["orchestrator_info"])
    key = Key(raw(vector["inputs"]["payer_private_key"]))
    return info, wire.read_params(info.ticket_params), key


@each_vector
def test_tickets_hash_sign_and_draw_as_the_contract_has_it(vector):
    _, params, key = parts(vector)
    rand = raw(vector["recipient_rand"])
    assert checksummed(key.address) == vector["payer_address"]
    assert params.ev == Fraction(vector["ev"])
    for expected in vector["tickets"]:
        ticket = Ticket(params, key.address, expected["nonce"], raw(expected["signature"]), rand)
        assert ticket.hash == raw(expected["hash"])
        assert key.sign(ticket.hash) == ticket.signature
        assert recover(ticket.hash, ticket.signature) == key.address
        assert params.wins(ticket.signature, rand) == expected["winning"]
        if vector["redeem"] and vector["redeem"]["nonce"] == ticket.nonce:
            assert redeem_calldata(ticket) == raw(vector["redeem"]["calldata"])


@each_vector
def test_other_encodings_of_a_signature_are_refused(vector):
    ticket_hash = raw(vector["tickets"][0]["hash"])
    for signature in (*map(raw, vector["rejected_signatures"].values()), bytes(64) + b"\x1b"):
        assert recover(ticket_hash, signature) is None


@each_vector
def test_headers_are_the_sdks_byte_for_byte(vector):
    info, params, key = parts(vector)
    expected = vector["protobuf_base64"]
    tickets = [(each["nonce"], raw(each["signature"])) for each in vector["tickets"]]
    signature = key.sign(segment_message(vector["inputs"]["manifest_id"]))
    assert wire.write_params(params) == info.ticket_params
    assert wire.payment_header(info, key.address, tickets) == expected["payment"]
    assert wire.segment_header(info, signature) == expected["seg_data"]
    assert key.sign(identity_message(key.address)) == raw(vector["identity_signature"]["legacy"])


def test_fields_of_older_peers_are_skipped():
    encoded = VECTORS[0]["protobuf_base64"]
    for name, shape in (("orchestrator_info", pb.OrchestratorInfo), ("seg_data", pb.SegData)):
        extended = wire.decode(shape, encoded[f"{name}_extra_fields"])
        extended.DiscardUnknownFields()
        assert wire.encode(extended) == encoded[name]


def test_tickets_fit_any_price():
    rng = random.Random(3)
    for _ in range(3000):
        face_value = rng.randrange(1, 10 ** rng.randrange(1, 30) + 1)
        ceiling = rng.choice([face_value, rng.randint(1, face_value)])
        price = rng.choice([ceiling, 3 * ceiling, rng.randint(1, 10 ** rng.randrange(19))])
        live, fixed = (win_prob_for(face_value, ceiling, price, u) for u in ("seconds", "fixed"))
        assert 0 < live < M and 0 < fixed < M
        ev = Fraction(face_value * live, M)
        assert ev <= ceiling and abs(round(2 * price / ev) * ev - 2 * price) < Fraction(1, 10**20)
        ev = Fraction(face_value * fixed, M)
        count = ceil(price / ev)
        assert ev <= ceiling and count * ev - price < Fraction(1, 10**20)
        assert count <= price // ceiling + 1
