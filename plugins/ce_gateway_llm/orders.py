"""Reads a request, bounds what it can use, and rewrites it so that the app keeps to that."""

import re
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from ce_gateway_llm.catalog import Catalog, Model
from ce_gateway_llm.fields import Fields
from ce_gateway_llm.routes import CHAT, Route

#: What a chat template may add to the bytes of a request, in tokens.
TEMPLATE_TOKENS = 512
#: Hardly any text has longer tokens, so more bytes than this allows cannot fit the model.
MAX_TOKEN_BYTES = 16
BYTES_PER_TOKEN = 4
TOKENS_PER_ATTACHMENT = 1000
MAX_LIMIT = 2**31 - 1
MAX_PROMPTS = 128

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
_CHOICES = ("n", "n_cmpl", "best_of")
#: Names of what the request's bytes do not bound: media, stored prompts, templates and searches.
_UNBOUNDED = re.compile(
    rb'"(?<!\\")(?:(?:input_)?(?:image|audio|video|file)(?:s|_url|_data|_embeds|_id)?|document'
    rb"|multimodal_data|prompt_embeds|previous_response_id|conversation|item_reference"
    rb'|(?:chat_)?template|mcp(?:_servers)?|(?:web|file)_search\w{0,30})"',
    re.IGNORECASE,
)
#: An escaped letter could hide one of those names.
_ESCAPED_LETTER = re.compile(rb"\\u00[4-7]")
#: Where an attachment starts. Under any other key, the same characters are text to the model.
_BASE64 = rb'\s*+"(?:data:[\w/\\.+-]{1,80};base64,)?[\w+/=\\]{1000}'
_ATTACHMENT = re.compile(
    rb'"(?<!\\")(?:(images)"\s*+:\s*+\[|(?:(?:image_|audio_|video_)?url|(?:file_)?data)"\s*+:)'
    + _BASE64
)
_NEXT_IN_LIST = re.compile(rb'"\s*+,' + _BASE64)
_ONE_PROMPT = re.compile(rb"[^\[]|\[[\d\s,]*+\]")
#: Counts a list's items up to a limit, and passes over the rest without building them.
_first_items = msgspec.json.Decoder(
    msgspec.defstruct(
        "Items", [(f"item{n}", Raw, Raw()) for n in range(MAX_PROMPTS + 1)], array_like=True
    )
).decode


class Order(NamedTuple):
    """A request that has been checked."""

    route: Route
    model: Model
    #: The most tokens that the call can use, and a guess at its input.
    max_input: int
    max_output: int
    estimated_input: int
    #: Whether the request for usage is ours, so that the client must not get its answer.
    hides_usage: bool


def read_order(
    body: bytes, route: Route, catalog: Catalog, app: str, fields: Fields | None = None
) -> tuple[Order, bytes]:
    """Also returns the body that the app gets. Raises a `Refusal` that names the field."""
    fields = fields or Fields(body)
    model = model_of(fields, route, catalog, app)
    fields.values["model"] = model.upstream_name
    if fields.get("background", bool):
        raise fields.bad("background", "is not offered, since its usage is reported too late")
    if "response_fields" in fields.values:
        raise fields.bad("response_fields", "is not offered, since it can hide the usage")
    prompts, max_output, hides_usage = _prompts(fields, route), 0, False
    if route.limit:
        choices = _choices(fields, model, prompts)
        max_output = _clamp(fields, route, model) * choices
        # Some servers count the prompt again for each choice.
        max_input = _input_bound(fields, body, model) * choices
        if fields.get("stream", bool) and route.asks_for_usage:
            # A free call has no meter to take the event out again.
            hides_usage = bool(model.largest_hold) and _ask_for_usage(fields)
    elif prompts == 1:
        max_input = _input_bound(fields, body, model)
    elif len(body) <= model.max_batch:
        # The quotes and the comma around each text pay for its special tokens.
        unbounded = _has_unbounded(body, len(body))
        max_input = (
            model.max_batch if unbounded else min(len(body) + TEMPLATE_TOKENS, model.max_batch)
        )
    else:
        raise fields.bad("input", f"a batch may have {model.max_batch} bytes at most; split it")
    body = fields.encoded()
    # A request that may have attachments holds all of the model's input.
    is_text = max_input < model.max_input
    estimate = -(-len(body) // BYTES_PER_TOKEN) if is_text else _estimated_input(body, max_input)
    return Order(route, model, max_input, max_output, estimate, hides_usage), body


def _estimated_input(body: bytes, max_input: int) -> int:
    # `weight` is in bytes of text. Attachments are skipped, and the search stops at the most.
    at, weight, in_list, most = 0, 0, False, max_input * BYTES_PER_TOKEN
    while weight < most and len(body) - at > 1000:
        found = _NEXT_IN_LIST.match(body, at) if in_list else None
        if found is None:
            if not (found := _ATTACHMENT.search(body, at, at + most - weight + 2000)):
                break
            in_list = bool(found[1])
        end = body.find(b'"', found.end())
        start = body.rfind(b'"', at, found.end())
        is_text = any(body.find(sign, start, end) >= 0 for sign in (b" ", b"\\u"))
        weight += end - at if is_text else start - at + TOKENS_PER_ATTACHMENT * BYTES_PER_TOKEN
        at = end
    return min(-(-(weight + len(body) - at) // BYTES_PER_TOKEN), max_input)


def model_of(fields: Fields, route: Route, catalog: Catalog, app: str) -> Model:
    if name := fields.get("model", str):
        model = catalog.find(app, name)
    elif route.needs_model or len(models := catalog.of(app)) != 1:
        raise fields.bad("model", "is required; /v1/models lists those that are for sale")
    else:
        (model,) = models
    if route.limit and not model.generates:
        raise fields.bad("model", f'"{model.name}" is sold only for embeddings')
    return model


def _prompts(fields: Fields, route: Route) -> int:
    count = 1
    for name in route.batches:
        if (raw := fields.raw(name)) is not None and not _ONE_PROMPT.match(memoryview(raw)):
            items: Any = _first_items(raw)
            count = max(count, sum(map(bool, msgspec.structs.astuple(items))))
    return count


def _choices(fields: Fields, model: Model, prompts: int) -> int:
    most, choices = model.settings.max_choices, 1
    if prompts > most:
        raise fields.bad("prompt", f"may be a list of {most} at most")
    for name in _CHOICES:
        if name in fields.values and (count := fields.get(name, int)) is not None:
            if not 1 <= count * prompts <= most:
                raise fields.bad(name, f"must be from 1 to {most // prompts}")
            choices = max(choices, count)
    return choices * prompts


def _clamp(fields: Fields, route: Route, model: Model) -> int:
    """Set every name of the output limit to the lowest, since servers differ on which one wins."""
    places = [(fields, name) for name in _LIMITS if name in fields.values]
    if route.limit == "num_predict":
        places.append((fields.inner("options"), route.limit))
    limit = model.max_output
    for holder, name in places:
        # -1 and -2 are how llama.cpp and Ollama say "no limit".
        if (asked := holder.get(name, int)) is not None and asked not in (-1, -2):
            if not 1 <= asked <= MAX_LIMIT:
                raise holder.bad(name, f"must be from 1 to {model.max_output}")
            limit = min(limit, asked)
    for holder, name in places:
        holder.values[name] = limit
    if route is CHAT:
        fields.values.pop("max_tokens", None)
        fields.values[model.settings.chat_limit_name] = limit
    elif route.limit != "num_predict":
        fields.values[route.limit] = limit
    return limit


def _input_bound(fields: Fields, body: bytes, model: Model) -> int:
    """A token is at least one byte."""
    most_bytes = (model.max_input + TEMPLATE_TOKENS) * MAX_TOKEN_BYTES
    # In Responses, `prompt` names one that the app has stored.
    is_stored = (prompt := fields.raw("prompt")) is not None and memoryview(prompt)[0] == ord("{")
    if is_stored or _has_unbounded(body, most_bytes):
        return model.max_input
    if len(body) > most_bytes:
        raise fields.bad("body", f"has far more text than the model's {model.max_input} tokens")
    return min(len(body) + TEMPLATE_TOKENS, model.max_input)


def _has_unbounded(body: bytes, within: int) -> bool:
    escape = body.find(b"\\u00", 0, within)
    has_escaped_letter = escape >= 0 and _ESCAPED_LETTER.search(body, escape, within)
    return bool(has_escaped_letter or _UNBOUNDED.search(body, 0, within))


def _ask_for_usage(fields: Fields) -> bool:
    """Says whether the client had not."""
    options = fields.inner("stream_options")
    if options.get("include_usage", bool):
        return False
    options.values.pop("continuous_usage_stats", None)
    options.values["include_usage"] = True
    return True
