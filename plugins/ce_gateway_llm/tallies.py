"""Each API's way of saying what a call has used, read into the same few counts."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Struct

Count = Annotated[int, msgspec.Meta(ge=0)] | None


class Tally:
    """The tokens that one answer has reported so far. `input` includes `cached`.

    A count is None until the app reports it: zero is a report.
    """

    __slots__ = ("cached", "deltas", "failed", "input", "is_final", "output")

    def __init__(self) -> None:
        self.input: int | None = None
        self.output: int | None = None
        self.cached = 0
        #: Events that carried output. Each has at least one token.
        self.deltas = 0
        self.is_final = self.failed = False

    def event(self, data: bytes) -> bool:
        """Says whether it holds nothing but usage. Raises `msgspec.DecodeError`."""
        raise NotImplementedError

    def skim(self, events: bytes) -> bool:
        """Count whole events without parsing them, if each is sure to be plain text."""
        return False

    def whole(self, body: bytes) -> None:
        self.event(body)
        self.is_final = self.input is not None


class _Details(Struct, gc=False):
    cached_tokens: Count = None


class _Delta(Struct, gc=False):
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    thinking: Any = None
    tool_calls: Any = None
    function_call: Any = None
    refusal: Any = None

    def has_output(self) -> bool:
        return any(msgspec.structs.astuple(self))


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: Any = None


class _OpenAIUsage(Struct, gc=False):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    prompt_tokens_details: _Details | None = None


class _Timings(Struct, gc=False):
    cache_n: Count = None
    prompt_n: Count = None
    predicted_n: Count = None


class _OpenAIEvent(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _OpenAIUsage | None = None
    timings: _Timings | None = None
    error: Any = None


_openai = msgspec.json.Decoder(_OpenAIEvent).decode
_TEXT_EVENT = re.compile(rb'"delta":\{"content":"[^"][^\n]*+\n\n')


class OpenAI(Tally):
    """Chat, completions and embeddings."""

    __slots__ = ()

    def event(self, data: bytes) -> bool:
        event = _openai(data)
        is_last = True
        for choice in event.choices or ():
            is_last = bool(choice.finish_reason)
            if choice.text or ((delta := choice.delta) and (delta.content or delta.has_output())):
                self.deltas += 1
                self.is_final = False
        if event.error:
            self.failed = True
        usage = event.usage
        # Ollama sends all zeros beside the text, before the real counts.
        if (usage and (usage.prompt_tokens or not event.choices)) or (event.timings and not usage):
            self._count(event)
            self.is_final = is_last and self.input is not None
        return not (usage is None or usage.prompt_tokens is None or event.choices or event.error)

    def skim(self, events: bytes) -> bool:
        if self.input is not None or b'"timings"' in events or b'"error"' in events:
            return False
        if (count := len(_TEXT_EVENT.findall(events))) * 2 != events.count(b"\n"):
            return False
        self.deltas += count
        return True

    def whole(self, body: bytes) -> None:
        event = _openai(body)
        self._count(event)
        self.failed, self.is_final = bool(event.error), self.input is not None

    def _count(self, event: _OpenAIEvent) -> None:
        if (timings := event.timings) and timings.prompt_n is not None:
            self.cached = timings.cache_n or 0
            self.input, self.output = timings.prompt_n + self.cached, timings.predicted_n
        if (usage := event.usage) and usage.prompt_tokens is not None:
            self.input, self.output = usage.prompt_tokens, usage.completion_tokens
            if details := usage.prompt_tokens_details:
                self.cached = details.cached_tokens or 0


class _Usage(Struct, gc=False):
    input_tokens: Count = None
    output_tokens: Count = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None


class _Answer(Struct, gc=False):
    usage: _Usage | None = None
    error: Any = None


class _TypedEvent(_Answer, gc=False):
    type: str = ""
    response: _Answer | None = None
    message: _Answer | str | None = None


_typed = msgspec.json.Decoder(_TypedEvent).decode


class Responses(Tally):
    __slots__ = ()

    def event(self, data: bytes) -> bool:
        event = _typed(data)
        answer = event.response or event
        if event.type.endswith(".delta"):
            self.deltas += 1
        elif answer.error or event.type in ("error", "response.failed"):
            self.failed = True
        is_early = event.type in ("response.created", "response.in_progress", "response.queued")
        if (usage := answer.usage) and usage.input_tokens is not None and not is_early:
            self.input, self.output, self.is_final = usage.input_tokens, usage.output_tokens, True
            if details := usage.input_tokens_details:
                self.cached = details.cached_tokens or 0
        return False


class Anthropic(Tally):
    """Its cached tokens are on top of `input_tokens`, and each field is a running total."""

    __slots__ = ("_plain", "_written")

    def __init__(self) -> None:
        super().__init__()
        self._plain: int | None = None
        self._written = 0

    def event(self, data: bytes) -> bool:
        event = _typed(data)
        if event.type == "content_block_delta":
            self.deltas += 1
        elif event.error or event.type == "error":
            self.failed = True
        elif usage := event.message.usage if isinstance(event.message, _Answer) else event.usage:
            if usage.input_tokens is not None:
                self._plain = usage.input_tokens
            if usage.cache_read_input_tokens is not None:
                self.cached = usage.cache_read_input_tokens
            if usage.cache_creation_input_tokens is not None:
                self._written = usage.cache_creation_input_tokens
            if usage.output_tokens is not None:
                self.output = usage.output_tokens
            if self._plain is not None:
                self.input = self._plain + self._written + self.cached
                self.is_final = event.type == "message_delta"
        return False


class _OllamaLine(Struct, gc=False):
    done: bool | None = None
    message: _Delta | None = None
    response: str | None = None
    thinking: str | None = None
    prompt_eval_count: Count = None
    prompt_eval_cached_count: Count = None
    eval_count: Count = None
    error: Any = None


_ollama = msgspec.json.Decoder(_OllamaLine).decode


class Ollama(Tally):
    __slots__ = ()

    def event(self, data: bytes) -> bool:
        line = _ollama(data)
        if line.response or line.thinking or (line.message and line.message.has_output()):
            self.deltas += 1
        if line.error:
            self.failed = True
        # It leaves a zero out, so no counts at all mean zero only if there was no output.
        elif line.prompt_eval_count or line.eval_count or (line.done and not self.deltas):
            self.input, self.output = line.prompt_eval_count or 0, line.eval_count or 0
            self.cached, self.is_final = line.prompt_eval_cached_count or 0, True
        return False


class _LlamaEvent(Struct, gc=False):
    content: str | None = None
    stop: bool | None = None
    tokens_evaluated: Count = None
    tokens_predicted: Count = None
    timings: _Timings | None = None
    error: Any = None


_llama = msgspec.json.Decoder(_LlamaEvent).decode


class LlamaCpp(Tally):
    __slots__ = ()

    def event(self, data: bytes) -> bool:
        event = _llama(data)
        if event.content:
            self.deltas += 1
        if event.error:
            self.failed = True
        elif event.tokens_evaluated is not None:
            self.input, self.output = event.tokens_evaluated, event.tokens_predicted
            self.is_final = bool(event.stop)
            if event.timings:
                self.cached = event.timings.cache_n or 0
        return False
