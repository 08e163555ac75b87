"""geth's keystores, version 3.

Not by eth-keyfile, which works out a key's address in Python, in a time that depends on the key.
"""

import hashlib
import hmac
import json
import os
import uuid
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal, cast

import msgspec
from Crypto.Cipher import AES
from Crypto.Protocol.KDF import scrypt

from ce_gateway.settings import read_text
from ce_gateway_tickets.protocol.keys import Key, keccak

#: Four times geth's standard cost, and 1 GiB of memory.
MAX_SCRYPT_WORK = 1 << 23
MAX_PBKDF2_ROUNDS = 10_000_000
_Cost = Annotated[int, msgspec.Meta(ge=1)]


class _WrongPassword(ValueError):
    pass


class _Derivation(msgspec.Struct, omit_defaults=True):
    dklen: Annotated[int, msgspec.Meta(ge=32, le=1024)]
    salt: str
    n: _Cost | None = None
    r: _Cost | None = None
    p: _Cost | None = None
    c: _Cost | None = None
    prf: str = "hmac-sha256"


class _Counter(msgspec.Struct):
    iv: str


class _Crypto(msgspec.Struct):
    cipher: Literal["aes-128-ctr"]
    cipherparams: _Counter
    ciphertext: str
    kdf: Literal["scrypt", "pbkdf2"]
    kdfparams: _Derivation
    mac: str


class _Keystore(msgspec.Struct):
    version: Literal[3]
    crypto: _Crypto


def encrypt(key: Key, password: str, cost: int) -> str:
    """A keystore's text. `cost` is scrypt's n."""
    derivation = _Derivation(32, os.urandom(32).hex(), n=cost, r=8, p=1)
    derived = _derive("scrypt", derivation, password)
    counter = _Counter(os.urandom(16).hex())
    sealed = _aes(derived, counter, key.secret)
    mac = _mac(derived, sealed).hex()
    crypto = _Crypto("aes-128-ctr", counter, sealed.hex(), "scrypt", derivation, mac)
    fields = {"address": key.address.hex(), "crypto": crypto, "id": uuid.uuid4(), "version": 3}
    return msgspec.json.encode(fields).decode()


def read_keystore(path: Path, password: str) -> Key:
    """Raises ValueError."""
    text = read_text(path)
    try:
        return _decrypt(text, password)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path} is not a geth keystore of version 3: {error}") from None
    except _WrongPassword:
        raise ValueError(f"the password does not open {path}") from None
    except (ValueError, AttributeError, OverflowError, RecursionError):
        raise ValueError(f"{path} is not a geth keystore; see ce-gateway key import") from None


# Decrypting takes a second by design, and both the settings' check and the start need it.
@lru_cache(8)
def _decrypt(text: str, password: str) -> Key:
    # Some wallets write "Crypto".
    fields = {name.lower(): value for name, value in json.loads(text).items()}
    crypto = msgspec.convert(fields, _Keystore).crypto
    derived = _derive(crypto.kdf, crypto.kdfparams, password)
    sealed = _from_hex(crypto.ciphertext)
    if not hmac.compare_digest(_mac(derived, sealed), _from_hex(crypto.mac)):
        raise _WrongPassword
    # Old geth dropped a key's leading zeros.
    return Key(_aes(derived, crypto.cipherparams, sealed).rjust(32, b"\0"))


def _derive(kdf: str, given: _Derivation, password: str) -> bytes:
    secret = password.encode()
    salt = _from_hex(given.salt)
    if kdf == "scrypt" and given.n and given.r and given.p:
        _limit(given.n * given.r * given.p, MAX_SCRYPT_WORK)
        # Not hashlib's, which refuses the r = 1 that some wallets use.
        return cast(bytes, scrypt(secret, salt, given.dklen, given.n, given.r, given.p))  # type: ignore[arg-type]
    if kdf == "pbkdf2" and given.c:
        _limit(given.c, MAX_PBKDF2_ROUNDS)
        digest = given.prf.removeprefix("hmac-")
        return hashlib.pbkdf2_hmac(digest, secret, salt, given.c, given.dklen)
    raise msgspec.ValidationError(f"its kdfparams lack the costs of {kdf}")


def _limit(work: int, most: int) -> None:
    if work > most:
        raise msgspec.ValidationError("its kdfparams ask for too much work")


def _aes(derived: bytes, counter: _Counter, data: bytes) -> bytes:
    """Encrypts and decrypts alike."""
    start = int(counter.iv, 16).to_bytes(16)
    return AES.new(derived[:16], AES.MODE_CTR, nonce=b"", initial_value=start).encrypt(data)


def _mac(derived: bytes, sealed: bytes) -> bytes:
    return keccak(derived[16:32] + sealed)


def _from_hex(text: str) -> bytes:
    return bytes.fromhex(text.lower().removeprefix("0x"))
