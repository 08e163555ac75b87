"""At the edge, turn an X-Api-Key into the Signer-Auth-Id that payments are accounted to.

Each line of the file in `[signer_auth] keys_file` is an auth ID, a space and its key.
"""

import hashlib
from collections.abc import Mapping

from pydantic import SecretStr

from ce_gateway import ConfigError, Flow, Refusal, hookimpl
from ce_gateway.gateway import Config, Gateway
from ce_gateway.settings import Section
from ce_gateway_signer import AUTH_ID, SignerSettings


class Settings(Section):
    keys: SecretStr


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def read_owners(config: Config) -> dict[bytes, str]:
    if (settings := config.section(Settings)) is None:
        raise ConfigError("signer_auth: add a [signer_auth] section with keys_file")
    owners: dict[bytes, str] = {}
    for number, line in enumerate(settings.keys.get_secret_value().splitlines(), 1):
        if (words := line.split()) and not words[0].startswith("#"):
            if len(words) != 2 or digest(words[1]) in owners:
                raise ConfigError(f"signer_auth.keys_file: line {number} needs an ID and a new key")
            owners[digest(words[1])] = words[0]
    return owners


class AuthIds:
    """Each key's auth ID. A reload replaces this object, but keeps the module's globals."""

    def __init__(self, owners: dict[bytes, str]) -> None:
        self._owners = owners

    @hookimpl
    def requestheaders(self, flow: Flow) -> None:
        # The edge has already removed any Signer-Auth-Id that the client sent.
        headers = flow.request.headers
        owner = self._owners.get(digest(headers.get("X-Api-Key", "")))
        if flow.kind == "edge" and owner:
            del headers["X-Api-Key"]
            headers[AUTH_ID] = owner


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"signer_auth": Settings}


@hookimpl
def check_settings(config: Config) -> None:
    read_owners(config)
    if (signer := config.section(SignerSettings)) and not signer.listen.is_loopback:
        raise ConfigError("signer.listen: use loopback, or callers could name their own auth ID")


@hookimpl
def startup(gateway: Gateway) -> None:
    gateway.register(AuthIds(read_owners(gateway.config)))


@hookimpl
def authorize_signing(headers: Mapping[str, str]) -> None:
    if AUTH_ID not in headers:
        raise Refusal(401, "send a valid X-Api-Key", reason="unknown_api_key")
