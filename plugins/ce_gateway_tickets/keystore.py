"""Keys on disk: geth keystores, and the dev chain's throwaway keys."""

import asyncio
import json
import logging
from pathlib import Path

from ce_gateway import ConfigError
from ce_gateway.gateway import Gateway
from ce_gateway.settings import read_text, write_secret
from ce_gateway_tickets.protocol.keys import Key, checksummed
from ce_gateway_tickets.settings import KeySettings, require_chain

log = logging.getLogger(__name__)

#: geth's standard and --lightkdf scrypt costs.
STANDARD_COST, LIGHT_COST = 1 << 18, 1 << 12


def read_keystore(path: Path, password: str) -> Key:
    """Raises ValueError."""
    from ce_gateway_tickets.protocol.accounts import Account

    text = read_text(path)
    try:
        return Key(bytes(Account.decrypt(text, password)))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        if "MAC mismatch" in str(error):
            raise ValueError(f"the password does not open {path}") from None
        raise ValueError(f"{path} is not a geth keystore; see ce-gateway key import") from None


def write_keystore(path: Path, key: Key, password: str, light: bool = False) -> None:
    """Raises `ConfigError`. It never replaces a file."""
    from ce_gateway_tickets.protocol.accounts import Account

    cost = LIGHT_COST if light else STANDARD_COST
    _create(path, json.dumps(Account.encrypt(key.secret, password, "scrypt", cost)))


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
    password = settings.keystore_password.get_secret_value() if settings.keystore_password else ""
    try:
        if make and not path.exists():
            key = Key.generate()
            if settings.keystore_file:
                write_keystore(path, key, password, light=True)
            else:
                _create(path, key.secret.hex())
            log.info("%s: made the play-money key %s", section, checksummed(key.address))
            return key
        return read_keystore(path, password) if settings.keystore_file else read_private_key(path)
    except ValueError as error:
        forgotten = settings.keystore_file and not password
        advice = f"; {section}.keystore_password_file is not set" if forgotten else ""
        raise ConfigError(f"{section}.keystore_file: {error}{advice}") from None


async def load_key(gateway: Gateway, settings: KeySettings, section: str) -> Key:
    chain = require_chain(gateway.config, section)
    settings.check_key(chain, section)
    return await asyncio.to_thread(open_key, settings, section, gateway.data_dir, chain.is_dev)


def _create(path: Path, text: str) -> None:
    write_secret(path, f"{text}\n".encode(), replace=False)
