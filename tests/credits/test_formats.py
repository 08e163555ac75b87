import json
from pathlib import Path

import pytest

from ce_gateway_credits import bincode
from ce_gateway_credits.identity import Identity, receipt_message, settlement_message, verify
from ce_gateway_credits.values import parse_amount, parse_hex

FILE = json.loads(Path(__file__).with_name("vectors.json").read_text())
MESSAGES = {"channel_receipt": receipt_message, "job_settle": settlement_message}


@pytest.mark.parametrize("vector", [v for v in FILE["vectors"] if v["kind"] in MESSAGES])
def test_receipts_and_settlements_match_the_vectors(vector):
    subject, host, amount = vector["inputs"].values()
    message = MESSAGES[vector["kind"]](parse_hex(subject), parse_hex(host), parse_amount(amount))
    key = Identity(parse_hex(vector["seed_hex"], 32))
    assert (key.id.hex(), message.hex()) == (vector["node_id"], vector["signed_bytes_hex"])
    signature = key.sign(message)
    assert signature.hex() == vector["signature_hex"]
    assert verify(key.id, message, signature)
    assert not verify(key.id, message + b"x", signature)
    assert not verify(key.id, message[1:], signature + message[:1])


def test_the_default_api_token_matches_the_vector():
    vector = FILE["api_token"]
    assert Identity(parse_hex(vector["seed_hex"])).api_token() == vector["token"]


def test_a_signal_is_read_and_written_back_byte_for_byte():
    data = parse_hex(next(v for v in FILE["vectors"] if v["kind"] == "signal")["signed_bytes_hex"])
    reader = bincode.Reader(data)
    head = reader.raw(37)
    abilities = reader.sequence(lambda: (reader.text(), reader.uint(32)))
    payload, proof, nonce = reader.blob(), reader.option(lambda: reader.raw(88)), reader.uint(64)
    reader.finish()
    assert (abilities, payload.hex(), nonce) == ([("compute", 1)], "deadbeef", 3)
    listed = bincode.sequence(abilities, lambda a: bincode.text(a[0]) + bincode.uint(a[1], 32))
    tail = bincode.blob(payload) + bincode.option(proof, bytes) + bincode.uint(nonce, 64)
    assert head + listed + tail == data


def test_a_count_larger_than_the_input_is_refused():
    with pytest.raises(ValueError, match="too early"):
        bincode.Reader(b"\xff" * 9).sequence(lambda: 0)


@pytest.mark.parametrize("text", ["", "-1", "1.0", "1e3", "1_0", "\u0661", str(2**127), "9" * 5000])
def test_an_amount_is_plain_decimal_below_two_to_the_127(text):
    with pytest.raises(ValueError, match="must be"):
        parse_amount(text)


@pytest.mark.parametrize("text", ["0xab", "ab  ", "abc", "\u00e9abc", "abcdef"])
def test_hex_has_no_prefix_no_spaces_and_the_stated_size(text):
    assert parse_hex("aBCd", 2) == b"\xab\xcd"
    with pytest.raises(ValueError, match="4 hex digits"):
        parse_hex(text, 2)
