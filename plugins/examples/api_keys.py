"""Let in only callers whose X-Api-Key is a line of the file in `[api_keys] keys_file`."""

import hashlib

from pydantic import SecretStr

from ce_gateway import ConfigError, Flow, Response, hookimpl
from ce_gateway.gateway import Config, Gateway
from ce_gateway.settings import Section


class Settings(Section):
    keys: SecretStr


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def read_keys(config: Config) -> set[bytes]:
    if (settings := config.section(Settings)) is None:
        raise ConfigError("api_keys: add an [api_keys] section with keys_file")
    known = set()
    for number, line in enumerate(settings.keys.get_secret_value().splitlines(), 1):
        if (words := line.split()) and not words[0].startswith("#"):
            if len(words) != 1:
                raise ConfigError(f"api_keys.keys_file: line {number} needs one key alone")
            known.add(digest(words[0]))
    return known


class ApiKeys:
    """The keys that are let in. A reload replaces this object, but keeps the module's globals."""

    def __init__(self, known: set[bytes]) -> None:
        self._known = known

    @hookimpl
    def requestheaders(self, flow: Flow) -> None:
        # Runners use trickle too and have no key; a channel's URL is its own credential.
        # A relay goes from our edge to our orchestrator, where this hook sees it again.
        if flow.kind in ("trickle", "relay"):
            return
        if digest(flow.request.headers.pop("X-Api-Key", "")) not in self._known:
            flow.response = Response.make(401, "send a valid X-Api-Key\n")


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"api_keys": Settings}


@hookimpl
def check_settings(config: Config) -> None:
    read_keys(config)


@hookimpl
def startup(gateway: Gateway) -> None:
    gateway.register(ApiKeys(read_keys(gateway.config)))
