"""Keys on disk: geth keystores, and the dev chain's throwaway keys."""

import asyncio
import logging
from pathlib import Path

from ce_gateway import ConfigError
from ce_gateway.gateway import Gateway
from ce_gateway.settings import read_text, write_secret
from ce_gateway_tickets.protocol.geth import encrypt, read_keystore
from ce_gateway_tickets.protocol.keys import Key, checksummed
from ce_gateway_tickets.settings import KeySettings, require_chain

__all__ = [
    "key_path",
    "load_key",
    "open_key",
    "read_keystore",
    "read_private_key",
    "write_keystore",
]

log = logging.getLogger(__name__)

#: geth's standard and --lightkdf scrypt costs.
STANDARD_COST, LIGHT_COST = 1 << 18, 1 << 12


def write_keystore(path: Path, key: Key, password: str, light: bool = False) -> None:
    """Raises `ConfigError`. It never replaces a file."""
    _create(path, encrypt(key, password, LIGHT_COST if light else STANDARD_COST))


def read_private_key(path: Path) -> Key:
    """A file of 64 hex digits. Raises ValueError."""
    text = read_text(path)
    try:
        return Key(bytes.fromhex(text.strip().lower().removeprefix("0x")))
    except ValueError:
        raise ValueError(f"{path} does not hold a private key of 64 hex digits") from None


def key_path(settings: KeySettings, section: str, data_dir: Path) -> Path:
    return settings.keystore_file or data_dir / f"{section}.dev.key"


def open_key(settings: KeySettings, section: str, data_dir: Path, make: bool) -> Key:
    """A section's key. With `make`, a missing one is made."""
    path = key_path(settings, section, data_dir)
    if make and not path.exists():
        key = Key.generate()
        if settings.keystore_file:
            write_keystore(path, key, settings.password, light=True)
        else:
            _create(path, key.secret.hex())
        log.info("%s: made the play-money key %s", section, checksummed(key.address))
        return key
    try:
        return settings.unlock(section) if settings.keystore_file else read_private_key(path)
    except ValueError as error:
        raise ConfigError(f"{section}.keystore_file: {error}") from None


async def load_key(gateway: Gateway, settings: KeySettings, section: str) -> Key:
    chain = require_chain(gateway.config, section)
    await asyncio.to_thread(settings.check_key, chain, section)
    return await asyncio.to_thread(open_key, settings, section, gateway.data_dir, chain.is_dev)


def _create(path: Path, text: str) -> None:
    write_secret(path, f"{text}\n".encode(), replace=False)
