"""`ce-gateway key`."""

import json

import pytest

from ce_gateway import ConfigError
from ce_gateway_tickets.commands.key import key
from ce_gateway_tickets.keystore import read_keystore
from tests.support.process import run_command
from tests.tickets.terminal import run

#: The PBKDF2 example of the Web3 Secret Storage definition, whose password is "testpassword".
PUBLISHED = {
    "crypto": {
        "cipher": "aes-128-ctr",
        "cipherparams": {"iv": "6087dab2f9fdbbfaddc31a909735c1e6"},
        "ciphertext": "5318b4d5bcd28de64ee5559e671353e16f075ecae9f99c7a79a38af5f869aa46",
        "kdf": "pbkdf2",
        "kdfparams": {
            "c": 262144,
            "dklen": 32,
            "prf": "hmac-sha256",
            "salt": "ae3cd4e7013836a3df6bd7241b12db061dbe2c6785853cce422d148a624ce0bd",
        },
        "mac": "517ead924a9d0dc3124507e3393d175ce3ff7c1e96529c6c555ce9e51205e9b2",
    },
    "id": "3198bc9c-6672-5ab3-d995-4942343ae5b6",
    "version": 3,
}


@pytest.fixture
def password(tmp_path):
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbfs\xc3\xa9same\r\n")
    return "--password-file", tmp_path / "password"


async def test_a_new_key_is_private_never_replaced_and_opens_in_a_gateway(
    tmp_path, password, orchestrator, caplog
):
    path = tmp_path / "key.json"
    status, address, _ = await run_command("key", "new", path, *password, "--light")
    saved = path.read_text()
    assert (status, path.stat().st_mode & 0o777) == (0, 0o600)
    assert json.loads(saved)["crypto"]["kdf"] == "scrypt"
    assert "never replaced" in run(key, "new", path, *password)[1]
    assert path.read_text() == saved
    assert run(key, "show", path, typed="s\u00e9same\n")[1].endswith(address)

    tickets = {"keystore_file": str(path), "keystore_password_file": str(password[1])}
    sections = {"chain": {"network": "dev"}, "tickets": tickets}
    with caplog.at_level("INFO"):
        await orchestrator(sections=sections)
    assert f"payable to {address.strip()}" in caplog.text
    with pytest.raises(ConfigError, match="the password does not open"):
        await orchestrator(sections=sections | {"tickets": {"keystore_file": str(path)}})


def test_a_key_is_imported_from_hex_or_from_another_keystore(tmp_path, password):
    secret = "7a28b5ba57c53603b0b07b56bba752f7784bf506fa95edc395f5cf6c7514fe9d"
    (tmp_path / "hex").write_text(f"\ufeff0X{secret.upper()}\r\n")
    (tmp_path / "geth").write_text(json.dumps(PUBLISHED))
    for name in ("hex", "geth"):
        path, source = tmp_path / f"{name}.json", ("--from", tmp_path / name)
        status, out = run(
            key, "import", path, *source, *password, "--light", typed="testpassword\n"
        )
        assert status == 0 and secret not in out
        assert read_keystore(path, "s\u00e9same").secret.hex() == secret


@pytest.mark.parametrize(
    "text", ["", "00" * 32, "ff" * 32, "ab" * 31, "{}", "{", '{"version": 3}', '{"version": 4}']
)
def test_a_file_that_is_no_key_is_refused_and_nothing_is_written(tmp_path, password, text):
    (tmp_path / "source").write_text(text)
    source = "--from", tmp_path / "source", "--from-password-file", password[1]
    status, out = run(key, "import", tmp_path / "key.json", *source, *password)
    assert status == 2 and str(tmp_path / "source") in out
    assert not (tmp_path / "key.json").exists()


async def test_on_dev_a_named_keystore_is_made_once(tmp_path, orchestrator):
    path = tmp_path / "keys" / "new.json"
    sections = {"chain": {"network": "dev"}, "tickets": {"keystore_file": str(path)}}
    await orchestrator(sections=sections)
    made = read_keystore(path, "")
    await orchestrator(sections=sections)
    assert read_keystore(path, "").secret == made.secret
