"""Keystores as people have them. `load_config` is what `check` runs."""

import hashlib
import json
import math

import pytest

from ce_gateway import ConfigError
from ce_gateway.gateway import load_config
from ce_gateway_tickets.keystore import read_keystore, write_keystore
from ce_gateway_tickets.protocol.keys import Key, checksummed, keccak
from tests.support.ethereum_accounts import Account, keyfile
from tests.support.signer import SIGNER


@pytest.fixture
def path(tmp_path):
    write_keystore(tmp_path / "key.json", Key.generate(), "sesame", light=True)
    return tmp_path / "key.json"


def check(section, path, password):
    keys = {"keystore_file": str(path), "keystore_password": password}
    load_config(None, {"chain": SIGNER["chain"], section: keys})


@pytest.mark.parametrize("section", ["tickets", "signer"])
def test_check_refuses_a_wrong_password_or_a_file_that_is_no_keystore(path, section):
    check(section, path, "sesame")
    with pytest.raises(ConfigError, match=f"{section}.keystore_file: the password does not open"):
        check(section, path, "barley")
    for text in ("", "[]", "ab" * 32):
        path.write_text(text)
        with pytest.raises(ConfigError, match=f"{section}.keystore_file: .* not a geth keystore"):
            check(section, path, "sesame")


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("version", 1, "version"),
        ("dklen", math.inf, "dklen"),
        ("dklen", 10**12, "dklen"),
        ("n", 2**40, "too much work"),
        ("n", 3, "not a geth keystore"),
        ("p", 10**9, "too much work"),
        ("salt", 5, "not a geth keystore"),
        ("salt", "salt", "not a geth keystore"),
        ("r", None, "lack the costs of scrypt"),
    ],
)
def test_a_keystore_with_an_odd_field_is_refused_at_once(path, name, value, says):
    fields = json.loads(path.read_text())
    (fields if name in fields else fields["crypto"]["kdfparams"])[name] = value
    path.write_text(json.dumps(fields))
    with pytest.raises(ConfigError, match=says):
        check("tickets", path, "sesame")


def test_eth_account_opens_our_keystore(tmp_path):
    key = Key.generate()
    write_keystore(path := tmp_path / "key.json", key, "sésame", light=True)
    fields = json.loads(path.read_text())
    assert Account.decrypt(fields, "sésame") == key.secret
    assert fields["address"] == Account.from_key(key.secret).address[2:].lower()
    assert set(fields["crypto"]["kdfparams"]) == {"dklen", "salt", "n", "r", "p"}


@pytest.mark.parametrize("kdf", ["scrypt", "pbkdf2"])
def test_eth_accounts_keystore_opens(tmp_path, kdf):
    secret = Key.generate().secret
    (path := tmp_path / "key.json").write_text(
        json.dumps(Account.encrypt(secret, "sésame", kdf, 4))
    )
    assert read_keystore(path, "sésame").secret == secret


def test_a_keystore_with_the_scrypt_costs_that_openssl_refuses_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(keyfile, "SCRYPT_R", 1)
    fields = Account.encrypt(secret := Key.generate().secret, "sesame", "scrypt", 1 << 16)
    assert fields["crypto"]["kdfparams"]["r"] == 1
    (path := tmp_path / "key.json").write_text(json.dumps(fields))
    assert read_keystore(path, "sesame").secret == secret


async def test_old_geths_short_key_opens_once_with_an_empty_password_file(
    signer, tmp_path, monkeypatch
):
    secret, opened, derive = bytes(range(1, 32)), [], hashlib.pbkdf2_hmac
    fields = keyfile.create_keyfile_json(b"\1" * 32, b"", kdf="pbkdf2", iterations=2)
    crypto = fields["crypto"]
    salt, counter = (
        bytes.fromhex(crypto["kdfparams"]["salt"]),
        int(crypto["cipherparams"]["iv"], 16),
    )
    derived = hashlib.pbkdf2_hmac("sha256", b"", salt, 2)
    sealed = keyfile.encrypt_aes_ctr(secret, derived[:16], counter)
    crypto |= {"ciphertext": sealed.hex(), "mac": keccak(derived[16:] + sealed).hex()}
    (tmp_path / "old.json").write_text(json.dumps(fields))
    (tmp_path / "password").write_text("\n")
    monkeypatch.setattr(hashlib, "pbkdf2_hmac", lambda *given: opened.append(1) or derive(*given))
    service = await signer(
        keystore_file=str(tmp_path / "old.json"), keystore_password_file=str(tmp_path / "password")
    )
    assert await service.address() == checksummed(Key(b"\0" + secret).address)
    assert len(opened) == 1
