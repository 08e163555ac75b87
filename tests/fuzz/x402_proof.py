"""Fuzzes the reading of x402 proofs. It needs atheris, which is not installed by default.

python tests/fuzz/x402_proof.py -max_total_time=30
"""

import base64
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ce_gateway_x402"]):
    from ce_gateway import Refusal
    from ce_gateway_x402.protocol import wire
    from ce_gateway_x402.protocol.authorization import Authorization
    from ce_gateway_x402.selling.offers import Offers
    from ce_gateway_x402.settings import X402Settings

SETTINGS = X402Settings(network="dev")
OFFERS = Offers(SETTINGS)
NOW, PRICE = 1_800_000_000, 10_000


def envelopes(payload):
    accepted = {"scheme": "exact", **OFFERS.money}
    yield {"x402Version": 2, "accepted": accepted, "payload": payload}
    yield {"x402Version": 1, "scheme": "exact", "network": "base-sepolia", "payload": payload}


def read(data):
    """Any input is a 400, or a proof that means the same once it is written out again."""
    for text in (base64.b64encode(data).decode(), data.decode(errors="surrogateescape")):
        try:
            proof = wire.read_proof(text)
        except Refusal as refusal:
            assert refusal.status == 400
            continue
        OFFERS.fault(proof, PRICE, NOW)
        assert not proof.authorization.is_signed(SETTINGS.token, proof.signature)
        again = next(envelopes(proof.authorization.payload(proof.signature)))
        assert wire.read_proof(wire.encode_header(again))[-2:] == proof[-2:]


with tempfile.TemporaryDirectory() as corpus:
    signed = Authorization(b"\x11" * 20, SETTINGS.payee, PRICE, 0, NOW + 300, b"\x22" * 32)
    for number, envelope in enumerate(envelopes(signed.payload(b"\x1b" * 65))):
        Path(corpus, str(number)).write_text(json.dumps(envelope))
    atheris.Setup([*sys.argv, corpus], read)
    atheris.Fuzz()
