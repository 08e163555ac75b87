"""The node's key and API token on disk, and CE's signatures over ids as the ledger writes them."""

import os
from pathlib import Path

from ce_gateway import ConfigError
from ce_gateway.settings import read_text, write_secret
from ce_gateway_credits import identity as raw
from ce_gateway_credits.settings import TOKEN_FILE, TOKEN_VARIABLE

KEY_FILE = Path("identity", "node.key")


class Identity:
    """A node's key, with its id in hex."""

    def __init__(self, seed: bytes) -> None:
        self.key = raw.Identity(seed)
        self.id = self.key.id.hex()
        self.sign = self.key.sign


def signed_by(signer: str, message: bytes, signature: bytes) -> bool:
    return raw.verify(bytes.fromhex(signer), message, signature)


def receipt_message(channel: str, host: str, cumulative: int) -> bytes:
    return raw.receipt_message(bytes.fromhex(channel), bytes.fromhex(host), cumulative)


def settlement_message(job: str, host: str, cost: int) -> bytes:
    return raw.settlement_message(bytes.fromhex(job), bytes.fromhex(host), cost)


def read_identity(data_dir: Path) -> Identity:
    path = data_dir / KEY_FILE
    try:
        seed = path.read_bytes()
    except OSError as error:
        raise ConfigError(
            f"cannot read {path}: {error.strerror}; a node makes its key when it first runs"
        ) from None
    if len(seed) != 32:
        raise ConfigError(
            f"{path} must be the key's 32 raw bytes, and has {len(seed)}; "
            "move it away, and run `ce-gateway node key restore`"
        )
    return Identity(seed)


def ensure_identity(data_dir: Path) -> Identity:
    if not (data_dir / KEY_FILE).exists():
        write_secret(data_dir / KEY_FILE, os.urandom(32))
    return read_identity(data_dir)


def api_token(data_dir: Path, identity: Identity) -> str:
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return token
    path = data_dir / TOKEN_FILE
    try:
        if path.exists() and (token := read_text(path).strip()):
            return token
    except ValueError as error:
        raise ConfigError(str(error)) from None
    write_secret(path, (token := identity.key.api_token()).encode())
    return token
