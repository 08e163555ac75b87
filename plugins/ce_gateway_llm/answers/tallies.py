"""Each API's way of saying what a call has used, read into the same few counts."""

import re
from enum import Enum
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Struct

from ce_gateway_llm.guesses import LONGEST_TOKEN, SeenOutput

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)] | None
#: The keys under which the APIs give what the model wrote.
OUTPUT_KEYS = (
    *("content", "text", "response", "refusal", "thinking", "reasoning", "reasoning_content"),
    *("name", "arguments", "input", "partial_json"),
)
_HOLDERS = ("tool_calls", "function_call", "function", "custom", "summary")
_TEXT = rb'"((?:[^"\\]++|\\.)++)"'
_string = msgspec.json.Decoder(str).decode


class EventKind(Enum):
    """What an event was, as far as that decides whether the client gets it."""

    PART = "part"
    #: It ends an answer.
    LAST = "last"
    ONLY_USAGE = "only usage"
    ERROR = "error"


class Tally:
    """The tokens that one answer has reported so far. `input` includes `cached`.

    A count is None until the app reports it. No prompt is empty, so an input of 0 is no report.
    """

    __slots__ = (
        *("began", "cached", "failed", "finishes", "input", "is_current", "is_final", "output"),
        "seen",
    )
    #: What an event that is not an answer's last has, if running counts can be asked for.
    ongoing = b""
    #: Finds the text of an event that has nothing else.
    _plain_event: re.Pattern[bytes] | None = None

    def __init__(self, seen: SeenOutput) -> None:
        self.input: int | None = None
        self.output: int | None = None
        self.cached: int | None = None
        self.seen = seen
        #: How many answers have had their last word.
        self.finishes = 0
        #: Whether the counts cover all that was seen, and whether no others will follow.
        self.is_current = self.is_final = self.began = self.failed = False

    @property
    def has_counts(self) -> bool:
        return bool(self.input or self.output)

    def event(self, data: bytes) -> EventKind:
        """Raises one of `UNREADABLE`."""
        raise NotImplementedError

    def skim(self, events: bytes, count: int) -> bool:
        """Count whole events without parsing them, if each is sure to be plain text."""
        if self._plain_event is None or self.input is not None or not count:
            return False
        if len(texts := self._plain_event.findall(events)) != count:
            return False
        if not self.seen.by_event:
            self.seen.add(_string(b'"%b"' % b"".join(texts)), count)
        elif max(map(len, texts)) <= LONGEST_TOKEN:
            self.seen.add_tokens(count)
        else:
            return False
        self.is_current = self.is_final = False
        return True

    def whole(self, body: bytes) -> None:
        """Read the counts of an answer that is not streamed, and leave its text."""
        raise NotImplementedError

    def _saw(self, text: str, logprobs: list[Any] | None = None) -> None:
        """A parser may hold the text back, while `logprobs` still show each token."""
        if text:
            self.seen.add(text)
        elif logprobs:
            self.seen.add_tokens(len(logprobs))
        else:
            return
        self.is_current = self.is_final = False

    def _report(self, prompt: int | None, output: int | None, cached: int | None) -> None:
        if prompt:
            self.input = prompt
        if cached is not None and (prompt or self.input):
            self.cached = cached
        if output or (prompt and output is not None):
            self.output, self.is_current = output, bool(output) or not self.seen.events


def _decoder(kind: type[T]) -> msgspec.json.Decoder[T]:
    return msgspec.json.Decoder(kind, strict=False)  # Some servers write a count as 12.0.


def _written(value: object) -> str:
    """What the model wrote in a delta, a tool call or a block."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "".join(map(_written, value))
    text = ""
    for key, each in value.items() if isinstance(value, dict) else ():
        if each and key in ("arguments", "input") and not isinstance(each, str):
            text += msgspec.json.encode(each).decode()
        elif each and (key in OUTPUT_KEYS or key in _HOLDERS):
            text += _written(each)
    return text


class _Details(Struct, gc=False):
    cached_tokens: Count = None


class _Usage(Struct, gc=False):
    """With every vendor's spelling."""

    prompt_tokens: Count = None
    input_tokens: Count = None
    completion_tokens: Count = None
    output_tokens: Count = None
    total_tokens: Count = None
    prompt_tokens_details: _Details | None = None
    prompt_token_details: _Details | None = None
    input_tokens_details: _Details | None = None
    cached_tokens: Count = None
    num_cached_tokens: Count = None
    prompt_cache_hit_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    iterations: "list[_Usage] | None" = None

    def counts(self) -> tuple[int | None, int | None, int | None]:
        """The prompt, the output and the cache's part of the prompt, as OpenAI means them."""
        prompt = self.prompt_tokens or self.input_tokens
        output = self.completion_tokens
        if not output and self.output_tokens is not None:
            output = self.output_tokens
        cached = self.cached_tokens or self.num_cached_tokens or self.prompt_cache_hit_tokens
        cached = cached or self.cache_read_input_tokens
        details = self.prompt_tokens_details or self.input_tokens_details
        if details := details or self.prompt_token_details:
            cached = details.cached_tokens or cached or details.cached_tokens
        if (rest := (self.total_tokens or 0) - (prompt or 0) - (output or 0)) <= 0:
            return prompt, output, cached
        if not prompt or rest == (cached or 0) + (self.cache_creation_input_tokens or 0):
            return (prompt or 0) + rest, output, cached
        return prompt, (output or 0) + rest, cached  # Reasoning, which some count apart.


class _Timings(Struct, gc=False):
    cache_n: Count = None
    prompt_n: Count = None
    predicted_n: Count = None


class _Answer(Struct, gc=False):
    usage: _Usage | None = None
    error: Any = None


class _Logprobs(Struct, gc=False):
    content: list[msgspec.Raw] | None = None
    tokens: list[msgspec.Raw] | None = None


class _Choice(Struct, gc=False):
    delta: Any = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[msgspec.Raw] | None = None
    finish_reason: Any = None
    usage: _Usage | None = None


class _OpenAIAnswer(_Answer, gc=False):
    timings: _Timings | None = None
    x_groq: _Answer | None = None


class _OpenAIEvent(_OpenAIAnswer, gc=False):
    choices: list[_Choice] | None = None
    object: Any = None


class _Scored(Struct, gc=False):
    """SGLang answers a reranking with a list of these."""

    meta_info: _Usage | None = None


_openai_event = _decoder(_OpenAIEvent).decode
_openai_answer = msgspec.json.Decoder(_OpenAIAnswer | list[_Scored], strict=False).decode


class OpenAI(Tally):
    """The tally of OpenAI's chat, completions, embeddings and reranking."""

    __slots__ = ()
    ongoing = b'"finish_reason":null'
    _plain_event = re.compile(rb'"delta":\{(?:"role":"assistant",)?+"content":%b\}[^\n]*+' % _TEXT)

    def event(self, data: bytes) -> EventKind:
        event = _openai_event(data)
        kind = EventKind.PART
        if event.error or event.object == "error":
            return EventKind.ERROR
        self.began = True
        for choice in event.choices or ():
            listed = choice.logprobs and (choice.logprobs.content or choice.logprobs.tokens)
            self._saw(choice.text or _written(choice.delta), listed or choice.token_ids)
            event.usage = event.usage or choice.usage
            if choice.finish_reason:
                self.finishes, kind = self.finishes + 1, EventKind.LAST
        self._count(event)
        if event.choices or not (event.usage and event.usage.prompt_tokens is not None):
            return kind
        self.is_final = self.has_counts
        return EventKind.ONLY_USAGE

    def whole(self, body: bytes) -> None:
        if isinstance(answer := _openai_answer(body), list):
            counts = (each.meta_info.prompt_tokens or 0 for each in answer if each.meta_info)
            self._report(sum(counts), 0, None)
        else:
            self._count(answer)
            self.failed = bool(answer.error)

    def _count(self, answer: _OpenAIAnswer) -> None:
        if (timings := answer.timings) and timings.prompt_n is not None:
            cached = timings.cache_n or 0
            self._report(timings.prompt_n + cached, timings.predicted_n, cached)
        if usage := answer.usage or (answer.x_groq and answer.x_groq.usage):
            self._report(*usage.counts())


class _TypedEvent(_Answer, gc=False):
    type: str = ""
    response: _Answer | None = None
    message: _Answer | str | None = None
    delta: Any = None
    logprobs: list[msgspec.Raw] | None = None
    item: Any = None
    content_block: Any = None


_typed, _answer = _decoder(_TypedEvent).decode, _decoder(_Answer).decode


class Responses(Tally):
    """The tally of OpenAI's Responses API."""

    __slots__ = ("_events_before_item",)

    def __init__(self, seen: SeenOutput) -> None:
        super().__init__(seen)
        self._events_before_item = 0

    def event(self, data: bytes) -> EventKind:
        event = _typed(data)
        answer = event.response or event
        kind = event.type.removeprefix("response.")
        if event.error or answer.error or kind in ("error", "failed"):
            if answer.usage:
                self._report(*answer.usage.counts())
            return EventKind.ERROR
        self.began = True
        if kind.endswith(".delta"):
            self._saw(_written(event.delta), event.logprobs)
        elif kind == "output_item.done":
            if self.seen.events == self._events_before_item:  # It has come whole, with no deltas.
                self._saw(_written(event.item))
            self._events_before_item = self.seen.events
        elif answer.usage and kind not in ("created", "in_progress", "queued"):
            self._report(*answer.usage.counts())
            self.is_final = self.has_counts
        if kind.endswith((".done", ".delta")):
            self.finishes = int(kind.endswith(".done"))
        return EventKind.PART

    def whole(self, body: bytes) -> None:
        if (answer := _answer(body)).usage:
            self._report(*answer.usage.counts())
        self.failed = bool(answer.error)


class Anthropic(Tally):
    """The tally of Anthropic's Messages API.

    Its cached tokens are on top of `input_tokens`, and each field is a running total.
    """

    __slots__ = ("_plain", "_written")

    def __init__(self, seen: SeenOutput) -> None:
        super().__init__(seen)
        self._plain = self._written = 0

    def event(self, data: bytes) -> EventKind:
        event = _typed(data)
        if event.error or event.type == "error":
            return EventKind.ERROR
        self.began = True
        if event.type in ("content_block_start", "content_block_delta"):
            self._saw(_written(event.delta or event.content_block))
            self.finishes = 0
        elif event.type == "content_block_stop":
            self.finishes = 1
        elif usage := event.message.usage if isinstance(event.message, _Answer) else event.usage:
            self._count(usage)
            self.is_final = event.type == "message_delta" and self.is_current
        return EventKind.PART

    def whole(self, body: bytes) -> None:
        if (answer := _answer(body)).usage:
            self._count(answer.usage)
        self.failed = bool(answer.error)

    def _count(self, usage: _Usage) -> None:
        steps = usage.iterations or [usage]
        read = sum(step.cache_read_input_tokens or 0 for step in steps)
        written = sum(step.cache_creation_input_tokens or 0 for step in steps)
        self._written = written or self._written
        # A later count may move tokens to the cache's part, and so leave none here.
        if (plain := sum(step.input_tokens or 0 for step in steps)) or read + written > (
            self.cached or 0
        ):
            self._plain = plain
        cached = read or self.cached or usage.cache_read_input_tokens
        output = sum(step.output_tokens or 0 for step in steps)
        self._report(self._plain + self._written + (cached or 0), output, cached)


class _OllamaAnswer(Struct, gc=False):
    done: bool | None = None
    prompt_eval_count: Count = None
    prompt_eval_cached_count: Count = None
    eval_count: Count = None
    error: Any = None


class _OllamaLine(_OllamaAnswer, gc=False):
    message: Any = None
    response: str | None = None
    thinking: str | None = None
    logprobs: list[msgspec.Raw] | None = None


_ollama_line, _ollama_answer = _decoder(_OllamaLine).decode, _decoder(_OllamaAnswer).decode


class Ollama(Tally):
    """The tally of Ollama's own API."""

    __slots__ = ()
    _plain_event = re.compile(rb'"(?:content|response|thinking)":%b\}?,"done":false\}\n' % _TEXT)

    def event(self, data: bytes) -> EventKind:
        if (line := _ollama_line(data)).error:
            return EventKind.ERROR
        self.began = True
        self._saw((line.thinking or "") + (line.response or _written(line.message)), line.logprobs)
        self._count(line)
        return EventKind.PART

    def whole(self, body: bytes) -> None:
        self._count(answer := _ollama_answer(body))
        self.failed = bool(answer.error)

    def _count(self, line: _OllamaAnswer) -> None:
        self._report(line.prompt_eval_count, line.eval_count, line.prompt_eval_cached_count)
        self.is_final = bool(line.done)


class _LlamaEvent(Struct, gc=False):
    content: str | None = None
    stop: bool | None = None
    tokens_evaluated: Count = None
    tokens_predicted: Count = None
    timings: _Timings | None = None
    error: Any = None


_llama = _decoder(_LlamaEvent).decode
_llama_answers = msgspec.json.Decoder(_LlamaEvent | list[_LlamaEvent], strict=False).decode


class LlamaCpp(Tally):
    """The tally of llama.cpp's own API."""

    __slots__ = ()
    ongoing = b'"stop":false'

    def event(self, data: bytes) -> EventKind:
        if (event := _llama(data)).error:
            return EventKind.ERROR
        self.began = True
        self._saw(event.content or "")
        cached = event.timings.cache_n if event.timings else None
        self._report(event.tokens_evaluated, event.tokens_predicted, cached)
        self.is_final = bool(event.stop)
        return EventKind.LAST if event.stop else EventKind.PART

    def whole(self, body: bytes) -> None:
        each = found if isinstance(found := _llama_answers(body), list) else [found]
        self._report(
            sum(one.tokens_evaluated or 0 for one in each),
            sum(one.tokens_predicted or 0 for one in each),
            sum(one.timings.cache_n or 0 for one in each if one.timings),
        )
        self.failed = any(one.error for one in each)
