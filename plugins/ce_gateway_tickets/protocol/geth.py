"""Reads geth's keystores, version 3."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from ce_gateway.settings import read_text
from ce_gateway_tickets.protocol.keys import Key

#: Four times geth's standard cost, and 1 GiB of memory.
MAX_SCRYPT_WORK = 1 << 23
MAX_PBKDF2_ROUNDS = 10_000_000
_Cost = Annotated[int, msgspec.Meta(ge=1)]


class _Derivation(msgspec.Struct):
    dklen: Annotated[int, msgspec.Meta(ge=32, le=1024)]
    n: _Cost = 1
    r: _Cost = 1
    p: _Cost = 1
    c: _Cost = 1


class _Crypto(msgspec.Struct):
    cipher: Literal["aes-128-ctr"]
    kdf: Literal["scrypt", "pbkdf2"]
    kdfparams: _Derivation


class _Keystore(msgspec.Struct):
    """The fields that say how much work it is to open."""

    version: Literal[3]
    crypto: _Crypto


def read_keystore(path: Path, password: str) -> Key:
    """Raises ValueError."""
    text = read_text(path)
    try:
        return _decrypt(text, password)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path} is not a geth keystore of version 3: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        if "MAC mismatch" in str(error):
            raise ValueError(f"the password does not open {path}") from None
        raise ValueError(f"{path} is not a geth keystore; see ce-gateway key import") from None


# It takes a second by design, and the check of the settings and the start both need it.
@lru_cache(8)
def _decrypt(text: str, password: str) -> Key:
    from ce_gateway_tickets.protocol.accounts import Account

    # Some wallets write "Crypto".
    fields = {name.lower(): value for name, value in json.loads(text).items()}
    costs = msgspec.convert(fields, _Keystore).crypto.kdfparams
    if costs.n * costs.r * costs.p > MAX_SCRYPT_WORK or costs.c > MAX_PBKDF2_ROUNDS:
        raise msgspec.ValidationError("its kdfparams ask for too much work")
    if not (secret := bytes(Account.decrypt(fields, password))):
        raise ValueError("it holds no key")
    # Old geth dropped a key's leading zeros.
    return Key(secret.rjust(32, b"\0"))
