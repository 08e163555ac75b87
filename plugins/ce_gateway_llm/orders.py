"""Reads a request, and bounds what it can use on any server."""

import re
from typing import Any

import msgspec
from msgspec import Raw

from ce_gateway_llm.answers.readers import RunningCounts
from ce_gateway_llm.catalog import Catalog, Model
from ce_gateway_llm.prompts import MAX_PARTS, Prompt, hosted_type, is_plain
from ce_gateway_llm.routes import COMPACT, RERANK, SHOW, Route
from ce_gateway_llm.servers import OLLAMA_OPTIONS, OTHER, ServerKind
from ce_gateway_pricing.reading.fields import Fields, bad_field, decoded, is_empty

#: What a chat template may add to the bytes of a request, and a reranker's to each pair, in tokens.
TEMPLATE_TOKENS, PAIR_TOKENS = 512, 128
#: Hardly any text has longer tokens, so more bytes than this allows cannot fit the model.
MAX_TOKEN_BYTES = 16
MAX_LIMIT = 2**31 - 1
MAX_TOOLS = 4096
#: OpenAI's own limits: for each token of the output, and for each of the prompt too.
MAX_LOGPROBS, MAX_ECHOED_LOGPROBS = 20, 5
MIN_THINKING = 1024
#: A body up to this size is kept, so that it can be read when a guess is needed.
MAX_KEPT = 8 << 10

_LIMITS = frozenset({"max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"})
_CHOICES = ("n", "n_cmpl", "best_of")
_LOGPROBS = ("logprobs", "top_logprobs", "n_probs")
#: These make the server read more than the request has.
_STORED = ("previous_response_id", "conversation")
#: The answer would not be the one that was asked for if these were dropped, as others are.
_NOT_OFFERED = {
    **dict.fromkeys(("lora", "lora_path"), "it picks another model"),
    **dict.fromkeys(("template", "chat_template"), "a template can multiply the prompt"),
    **dict.fromkeys(("padding", "prompt_embeds", "input_ids"), "its tokens cannot be foreseen"),
    "mcp_servers": "the server would call them",
    "background": "its usage is reported too late",
    "response_fields": "it can hide the usage",
}
_FORMATS = ("format", "response_format", "text", "output_config")
#: Nearly every request has none of these, and so skips their checks.
_CHECKED = frozenset(
    {*_CHOICES, *_LOGPROBS, *_STORED, *_NOT_OFFERED, *_FORMATS}
    | {"options", "tools", "context_management", "min_tokens", "thinking", "prompt"}
)
_ONE_PROMPT = re.compile(rb"[^\[]|\[[\d\s,]*+\]")
_items = msgspec.json.Decoder(list[Raw]).decode


class Order(msgspec.Struct, eq=False):
    """A request that has been checked."""

    route: Route
    model: Model
    #: Its fields but for the limits. Large ones are left out once the app's request has them.
    values: dict[str, Any]
    size: int
    large_keys: list[str] | None = None
    is_stream: bool = False
    #: The longest that one answer may be, and how many answers there are.
    limit: int = 0
    choices: int = 1
    #: How many different prompts those answer.
    prompts: int = 1
    #: The most tokens that the call can use.
    max_input: int = 0
    max_output: int = 0
    #: Whether its input is more than its bytes can tell.
    is_unbounded: bool = False
    #: Whether its hold covers an answer that fills the context, so that it needs no limit.
    may_fill_context: bool = False
    has_format: bool = False
    #: The names of what the app does not get.
    dropped: tuple[str, ...] = ()
    #: A small, plain request is not read as one until a guess is needed.
    prompt: Prompt | None = None
    _guess: int = 0
    #: The rest is set by `fit`, for the server that gets it.
    server: ServerKind = OTHER
    #: The size to which the server cuts a longer prompt, if it does and has said so.
    cut_to: int | None = None
    #: The counts that the server is asked for, and that the client has not asked for.
    hides_usage: bool = False
    hidden_counts: RunningCounts | None = None

    def guessed_input(self) -> int:
        if not self._guess:
            self._guess = (self.prompt or Prompt(self.values, self.model.allowed)).tokens()
        return self._guess


def read_order(
    body: bytes, route: Route, catalog: Catalog, app: str, fields: Fields | None = None
) -> Order:
    """Raises a `Refusal` that names the field."""
    fields = fields or Fields(body)
    model = model_of(fields, route, catalog, app)
    values = fields.values
    order = Order(route, model, values, len(body))
    needs_checks = not _CHECKED.isdisjoint(values)
    asked = _asked_limit(fields, order) if route.limit else None
    if needs_checks:
        _check_steering(fields, order, asked)
    if order.size > MAX_KEPT or not is_plain(values):
        order.prompt = Prompt(values, model.allowed)
        order.is_unbounded |= order.prompt.attachments > 0
    prompts = _count_prompts(fields, route) if route.batches else 1
    if not route.limit:
        order.max_input = _input_bound(order) if prompts == 1 else _batch_bound(order, prompts)
        return order
    if needs_checks or prompts > 1:
        order.prompts = prompts
        order.choices = _choices(fields, model, prompts)
    stream = fields.get("stream", bool)
    bound = _input_bound(order)
    order.is_stream = route.limit == "num_predict" if stream is None else stream
    if "stream_options" in values:
        values["stream_options"] = fields.inner("stream_options").values
    # Some servers count the prompt again for each choice.
    order.max_input, order.max_output = bound * order.choices, (order.limit or 1) * order.choices
    if asked is None and model.strict_contexts and route is not COMPACT:
        _leave_room(order, bound)
    if order.has_format and (route.limit == "num_predict" or model.runs_formats_twice):
        order.max_input += order.max_output  # The second pass reads the first.
        order.max_output *= 2
    return order


def model_of(fields: Fields, route: Route, catalog: Catalog, app: str) -> Model:
    if name := fields.get("model", str) or (route is SHOW and fields.get("name", str)):
        model = catalog.find(app, name)
    elif route.needs_model or len(models := catalog.of(app)) != 1:
        raise fields.bad("model", "is required; /v1/models lists those that are for sale")
    else:
        (model,) = models
    if route.limit and not model.generates:
        raise fields.bad("model", f'"{model.name}" is sold only for embeddings')
    return model


# The output.


def _asked_limit(fields: Fields, order: Order) -> int | None:
    """Sets the order's limit. Of several names the lowest wins, since servers differ on that."""
    route = order.route
    places = [(fields, name) for name in _LIMITS.intersection(fields.values)]
    if route.limit == "num_predict":
        places.append((fields.inner("options"), route.limit))
    limits = []
    for holder, name in places:
        limit = holder.get(name, int)
        holder.values.pop(name, None)
        if limit is not None and not -2 <= limit <= MAX_LIMIT:
            raise holder.bad(name, f"must be from 1 to {order.model.max_output}")
        if limit is not None:
            # -1 and -2 are how llama.cpp and Ollama say "no limit", and so is Ollama's 0.
            limits.append(limit if limit >= (name == "num_predict") else MAX_LIMIT)
    asked = min(limits) if limits else route.default_limit
    order.limit = order.model.max_output if asked is None else min(asked, order.model.max_output)
    return asked


def _choices(fields: Fields, model: Model, prompts: int) -> int:
    most, choices = model.settings.max_choices, 1
    if prompts > most:
        raise fields.bad("prompt", f"may be a list of {most} at most")
    for name in _CHOICES:
        if (count := fields.get(name, int)) is not None:
            if not 1 <= count * prompts <= most:
                raise fields.bad(name, f"must be from 1 to {most // prompts}")
            choices = max(choices, count)
    return choices * prompts


def _leave_room(order: Order, bound: int) -> None:
    """A limit that only we have added must not be what makes a server refuse the prompt."""
    room = min(contexts := order.model.strict_contexts) - order.limit
    if bound > room and (order.is_unbounded or 2 * order.guessed_input() + TEMPLATE_TOKENS > room):
        order.may_fill_context = True
        order.max_output = max(*contexts, order.limit) * order.choices


# What would steer the server.


def _check_steering(fields: Fields, order: Order, asked: int | None) -> None:
    values, allowed = fields.values, order.model.allowed
    given = {name for name in _CHECKED.intersection(values) if not is_empty(values[name])}
    for name in given.intersection(_NOT_OFFERED):
        if name not in allowed:
            raise fields.bad(name, f"is not offered, since {_NOT_OFFERED[name]}")
        order.is_unbounded |= not name.startswith("lora")
    for name in given.intersection(_LOGPROBS) - allowed:
        most = MAX_LOGPROBS if is_empty(values.get("echo", Raw(b"null"))) else MAX_ECHOED_LOGPROBS
        if values[name] != Raw(b"true") and not 0 <= (fields.get(name, int) or 0) <= most:
            values[name] = most
    if "min_tokens" in given:
        values["min_tokens"] = min(fields.get("min_tokens", int) or 0, order.limit)
    if "thinking" in given and asked is not None and asked > order.limit:
        _shrink_thinking(fields, order.limit, asked)
    if "options" in values:
        _keep_sampling_options(fields, order)
    if "tools" in given:
        _keep_clients_tools(fields, order)
    order.has_format = any(name in given and _is_format(name, values[name]) for name in _FORMATS)
    # In Responses, `prompt` names one that the app has stored.
    order.is_unbounded |= (
        not given.isdisjoint(_STORED)
        or ("prompt" in given and memoryview(values["prompt"])[0] == ord("{"))
        or ("context_management" in given and b"compact" in bytes(values["context_management"]))
    )


def _is_format(name: str, raw: Raw) -> bool:
    return name == "format" or b"json" in bytes(raw)


def _shrink_thinking(fields: Fields, limit: int, asked: int) -> None:
    """Its budget must stay below the limit, so it keeps its share of that."""
    if memoryview(fields.values["thinking"])[0] != ord("{"):
        return
    thinking = fields.inner("thinking")
    if (budget := thinking.get("budget_tokens", int) or 0) >= limit:
        thinking.values["budget_tokens"] = max(
            min(budget * limit // asked, limit - 1), MIN_THINKING
        )
        fields.values["thinking"] = (
            thinking.values if limit > MIN_THINKING else {"type": "disabled"}
        )


def _keep_sampling_options(fields: Fields, order: Order) -> None:
    options = fields.inner("options").values
    options.pop("num_predict", None)
    for name in options.keys() - OLLAMA_OPTIONS - order.model.allowed:
        if not is_empty(options.pop(name)):
            order.dropped += (f"options.{name}",)
    fields.values["options"] = options


def _keep_clients_tools(fields: Fields, order: Order) -> None:
    """Hosted ones are dropped and not refused, since Codex always offers one."""
    values = fields.values
    tools = decoded(values["tools"], "tools")
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise fields.bad("tools", f"must be a list of {MAX_TOOLS} at most")
    kinds = list(map(hosted_type, tools))
    hosted = set(filter(None, kinds))
    order.is_unbounded |= not hosted.isdisjoint(order.model.allowed)
    if dropped := hosted - order.model.allowed:
        order.dropped += tuple(f"tools.{kind}" for kind in dropped)
        pairs = zip(_items(values["tools"]), kinds, strict=True)
        if kept := [tool for tool, kind in pairs if kind not in dropped]:
            values["tools"] = Raw(msgspec.json.encode(kept))
        else:
            del values["tools"]
            values.pop("tool_choice", None)


# The input.


def _count_prompts(fields: Fields, route: Route) -> int:
    count = 1
    for name in route.batches:
        if (raw := fields.values.get(name)) is not None and not _ONE_PROMPT.match(raw):
            if len(items := _items(raw)) > MAX_PARTS:
                raise fields.bad(name, f"may be a list of {MAX_PARTS} at most")
            # llama.cpp takes token ids with texts between them for one prompt.
            kinds = bytes(memoryview(each)[0] for each in items)
            if not (kinds.strip(b'"') and not kinds.translate(None, b'"0123456789')):
                count = max(count, len(items))
    return count


def _input_bound(order: Order) -> int:
    """A token is at least one byte."""
    model = order.model
    if order.is_unbounded:
        return model.max_input
    if order.size > (model.max_input + TEMPLATE_TOKENS) * MAX_TOKEN_BYTES:
        raise bad_field("body", f"has far more text than the model's {model.max_input} tokens")
    bound = order.size + TEMPLATE_TOKENS
    return min(bound, model.max_input) if model.knows_context else bound


def _batch_bound(order: Order, prompts: int) -> int:
    """The quotes and the comma around each text pay for its special tokens."""
    if order.is_unbounded:
        return prompts * order.model.max_input
    repeated = ("query", "instruction", "instruct", "chat_template_kwargs")
    for_each = sum(len(order.values.get(name, b"")) for name in repeated)
    if order.route is RERANK:
        for_each += PAIR_TOKENS
    return order.size + TEMPLATE_TOKENS + prompts * for_each
