"""What each runner is and serves, and which of them has a conversation in its cache."""

import logging
from collections.abc import Hashable, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from ce_gateway import ServerView, hookimpl
from ce_gateway_llm.catalog import Catalog, Model, spellings
from ce_gateway_llm.probes import Fetch, ListedModel, ask_kind, ask_loaded, ask_models
from ce_gateway_llm.servers import OLLAMA
from ce_gateway_pricing.reading.fields import Fields

log = logging.getLogger(__name__)

#: The fact that has a server's own names for its models, or None if it publishes none.
MODELS = "models"
#: The facts that have its kind, and the size of its context if it tells that.
KIND, CONTEXT = "server", "context"
#: The fact that has the context of each model that Ollama has loaded. It cuts prompts to that.
LOADED = "loaded"
_NO_SUCH_ROUTE = (404, 405, 501)
_NOTHING_ON_SALE = (
    'runner "%s" lists no model that is on sale; '
    "give one the upstream_name of what it lists: %.500s"
)
#: So much of a message tells conversations apart, and so much of a plain prompt does.
MESSAGE_BYTES, PROMPT_BYTES = 16 << 10, 256


class _Opening(msgspec.Struct, array_like=True):
    first: Raw = Raw()
    second: Raw = Raw()


class _Message(msgspec.Struct):
    role: str = ""


_opening = msgspec.json.Decoder(_Opening).decode
_message = msgspec.json.Decoder(_Message).decode


class ModelRouter:
    """The hooks that learn each runner's models, and choose the runners for a model."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @hookimpl
    async def inspect_runner(self, runner: ServerView, fetch: Fetch) -> Mapping[str, object] | None:
        if not self._catalog.covers(runner.app):
            return None
        status, listing = await ask_models(fetch)
        # A fault must not pass for "it has no list", which would let every model in.
        listed = listing or []
        known = published(runner)
        names = None if status in _NO_SUCH_ROUTE or (status == 200 and not known) else known
        if listing is not None:
            names = sorted({name for each in listed for name in (each.id, *each.aliases)})
        server = await ask_kind(listed, fetch)
        has_work = False
        for model in self._catalog.of(runner.app):
            own = set(spellings(model.upstream_name))
            found = [each for each in listed if not own.isdisjoint((each.id, *each.aliases))]
            if found or names is None or len(self._catalog) == 1 or model.settings.apps:
                model.runs_on(runner.id, server, _context(found or listed))
                has_work = True
        if names and not has_work and set(names) != set(known):
            log.warning(_NOTHING_ON_SALE, runner.id, ", ".join(names[:5]))
        loaded = await ask_loaded(fetch) if server is OLLAMA else {}
        return {MODELS: names, KIND: server.name, CONTEXT: _context(listed), LOADED: loaded}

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
        named = set(sold.settings.apps) - {each.app for each in runners if each.id in listing}

        def is_vouched_for(runner: ServerView) -> bool:
            """Among several runners, one that lists another model on sale is that model's."""
            is_anothers = not self._catalog.upstream_names.isdisjoint(published(runner))
            return runner.app in named and (
                runner.app in self._catalog.lone_apps or not is_anothers
            )

        return [
            each
            for each in runners
            if each.id in listing or is_vouched_for(each) or each.facts.get(MODELS, ()) is None
        ]


def cut_to(facts: Mapping[str, Any], model: Model) -> int | None:
    loaded: dict[str, int] = facts.get(LOADED, {})
    return next(filter(None, map(loaded.get, spellings(model.upstream_name))), None)


def _context(listed: list[ListedModel]) -> int | None:
    return max((each.context or 0 for each in listed), default=0) or None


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
