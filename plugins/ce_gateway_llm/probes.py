"""Asks a server what kind it is, and which models it has."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec

from ce_gateway import Refusal
from ce_gateway_llm.servers import BY_OWNER, OLLAMA, OTHER, ServerKind
from ce_gateway_pricing.reading.fields import UNREADABLE

Fetch = Callable[[str], Awaitable[tuple[int, bytes]]]

MAX_CONTEXT = 10**8


class ListedModel(msgspec.Struct):
    """An entry of a server's `/v1/models`."""

    id: str
    #: llama.cpp answers to these too.
    aliases: list[str] = []
    owned_by: Any = None
    max_model_len: Any = None
    meta: Any = None

    @property
    def context(self) -> int | None:
        size = self.max_model_len or (isinstance(self.meta, dict) and self.meta.get("n_ctx"))
        return size if type(size) is int and 0 < size <= MAX_CONTEXT else None


class _Listing(msgspec.Struct):
    data: list[ListedModel]


class _Loaded(msgspec.Struct):
    name: str
    context_length: int = 0


class _Running(msgspec.Struct):
    models: list[_Loaded]


_listing = msgspec.json.Decoder(_Listing).decode


async def ask_models(fetch: Fetch) -> tuple[int, list[ListedModel] | None]:
    """The status of `/v1/models`, and its list if it has one."""
    status, body = await fetch("/v1/models")
    if status in (429, 502, 503, 504):
        raise Refusal(503, f"it answers {status} for /v1/models, so it may still be loading")
    with suppress(*UNREADABLE):
        if status == 200:
            return status, _listing(body).data
    return status, None


async def ask_kind(listed: list[ListedModel], fetch: Fetch) -> ServerKind:
    if listed and (server := BY_OWNER.get(str(listed[0].owned_by))):
        return server
    return OLLAMA if (await fetch("/"))[1] == b"Ollama is running" else OTHER


async def ask_loaded(fetch: Fetch) -> dict[str, int]:
    with suppress(*UNREADABLE):
        models = msgspec.json.decode((await fetch("/api/ps"))[1], type=_Running).models
        return {each.name: each.context_length for each in models if each.context_length > 0}
    return {}
