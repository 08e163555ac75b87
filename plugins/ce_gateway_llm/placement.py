"""Which runners serve each model, and which of them has a conversation in its cache."""

from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import suppress

import msgspec
from msgspec import Raw

from ce_gateway import Refusal, ServerView, hookimpl
from ce_gateway_llm.catalog import Catalog, spellings
from ce_gateway_llm.fields import Fields

Fetch = Callable[[str], Awaitable[tuple[int, bytes]]]

#: The fact that has a server's own names for its models, or None if it publishes none.
MODELS = "models"
#: So much of a message tells conversations apart, and so much of a plain prompt does.
MESSAGE_BYTES, PROMPT_BYTES = 16 << 10, 256


class _Listed(msgspec.Struct):
    id: str
    #: llama.cpp answers to these too.
    aliases: list[str] = []


class _Listing(msgspec.Struct):
    data: list[_Listed]


class _Opening(msgspec.Struct, array_like=True):
    first: Raw = Raw()
    second: Raw = Raw()


class _Message(msgspec.Struct):
    role: str = ""


_listing = msgspec.json.Decoder(_Listing).decode
_opening = msgspec.json.Decoder(_Opening).decode
_message = msgspec.json.Decoder(_Message).decode


class Placement:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @hookimpl
    async def inspect_runner(self, runner: ServerView, fetch: Fetch) -> Mapping[str, object] | None:
        if not (self._catalog.needs_lists and self._catalog.covers(runner.app)):
            return None
        status, body = await fetch("/v1/models")
        if status in (429, 502, 503, 504):
            raise Refusal(503, f"it answers {status} for /v1/models, so it may still be loading")
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            if status == 200:
                listed = _listing(body).data
                return {MODELS: sorted({n for each in listed for n in (each.id, *each.aliases)})}
        return {MODELS: None}

    @hookimpl
    def runners_of_model(self, model: str, runners: list[ServerView]) -> list[ServerView] | None:
        """A server with one model answers to any name, so a cheap one must not reach a dear one."""
        if (sold := self._catalog.get(model)) is None:
            return None
        runners = [each for each in runners if self._catalog.goes_to(sold, each.app)]
        if len(self._catalog) == 1:
            return runners
        names = set(spellings(sold.upstream_name))
        listing = {each.id for each in runners if not names.isdisjoint(published(each))}
        # The operator's word stands for an app in which no runner knows the model by this name.
        trusted = set(sold.settings.apps) - {each.app for each in runners if each.id in listing}
        return [
            each
            for each in runners
            if each.id in listing or each.app in trusted or each.facts.get(MODELS, ()) is None
        ]


def published(runner: object) -> list[str]:
    names: list[str] | None = getattr(runner, "facts", {}).get(MODELS)
    return names or []


def conversation(fields: Fields) -> Hashable:
    """The same for every turn of one: its start, up to the first message that is its own."""
    values = fields.values
    if (turns := values.get("messages") or values.get("input")) is None:
        prompt = values.get("prompt")
        return None if prompt is None else hash(bytes(memoryview(prompt)[:PROMPT_BYTES]))
    try:
        opening = _opening(turns)
        is_shared = _message(opening.first).role in ("system", "developer")
    except (msgspec.DecodeError, UnicodeError):
        return None
    own = opening.second if is_shared else opening.first
    return hash((bytes(memoryview(opening.first)[:256]), bytes(memoryview(own)[:MESSAGE_BYTES])))
