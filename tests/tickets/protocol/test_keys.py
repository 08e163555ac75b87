"""Keys and signatures, against eth-account."""

import random
import subprocess
import sys

import pytest

from ce_gateway_tickets.protocol.curve import MAX_S
from ce_gateway_tickets.protocol.keys import (
    Key,
    checksummed,
    keccak,
    recover,
    recover_transaction,
)
from tests.support.ethereum_accounts import Account, encode_defunct

ORDER = 2 * MAX_S + 1
KEY = Key(bytes(range(32)))
TRANSACTION = {
    "type": 2,
    "chainId": 42161,
    "nonce": 0,
    "to": bytes(19) + b"\1",
    "data": b"",
    "value": 0,
    "gas": 21000,
    "maxFeePerGas": 10**9,
    "maxPriorityFeePerGas": 0,
}


def test_keccak_is_ethereums_and_not_sha3():
    assert keccak(b"").hex() == "c5d2460186f7233c927e7db2dcc703c0e500b653ca82273b7bfad8045d85a470"


def test_the_curve_loads_where_warnings_are_errors():
    command = [sys.executable, "-W", "error", "-c", "import ce_gateway_tickets.protocol.curve"]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT) == b""


def test_addresses_and_signatures_are_eth_accounts():
    rng = random.Random(1)
    for number in (1, 2, ORDER - 1, *(rng.randrange(1, ORDER) for _ in range(20))):
        key = Key(number.to_bytes(32))
        message = rng.randbytes(rng.randrange(300))
        theirs = Account.from_key(key.secret)
        signature = bytes(theirs.sign_message(encode_defunct(message)).signature)
        assert checksummed(key.address) == theirs.address
        assert key.sign(message) == signature
        assert recover(message, signature) == key.address
        assert recover(message + b"!", signature) != key.address


@pytest.mark.parametrize("secret", [b"", b"\1" * 31, b"\1" * 33, bytes(32), ORDER.to_bytes(32)])
def test_what_is_no_private_key_is_refused(secret):
    with pytest.raises(ValueError, match="a private key is 32 bytes"):
        Key(secret)


@pytest.mark.parametrize(("r", "s"), [(0, 1), (1, 0), (5, 1), (ORDER, 1), (1, MAX_S + 1)])
def test_a_signature_out_of_range_or_off_the_curve_names_nobody(r, s):
    assert recover(b"", r.to_bytes(32) + s.to_bytes(32) + b"\x1b") is None


async def test_transactions_are_eth_accounts_even_where_r_or_s_starts_with_a_zero():
    short = set()
    for nonce in range(2000):
        fields = TRANSACTION | {"nonce": nonce, "data": bytes(nonce % 70), "value": nonce**7}
        raw = await KEY.sign_transaction(fields)
        lengths = raw[-33] == 0xA0, raw[-66] == 0xA0
        if nonce < 5 or not all(lengths):
            theirs = Account.sign_transaction(fields, KEY.secret)
            assert raw == theirs.raw_transaction
            assert recover_transaction(theirs.raw_transaction) == KEY.address
            short |= {name for name in "rs" if getattr(theirs, name) < 1 << 248}
    assert short == {"r", "s"}


async def test_what_is_no_signed_transaction_is_refused():
    raw = await KEY.sign_transaction(TRANSACTION)
    lists = b"\2\xc3\xc0\xc0\xc0"
    for wrong in (None, raw.hex(), b"", raw[1:], raw[:-1], raw + b"\0", b"\2\xc0", lists):
        with pytest.raises(ValueError, match="transaction"):
            recover_transaction(wrong)
    with pytest.raises(ValueError, match="signature is not valid"):
        recover_transaction(raw[:-32] + b"\xff" * 32)
