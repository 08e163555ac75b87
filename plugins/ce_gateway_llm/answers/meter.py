"""What one call costs."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial

from ce_gateway import Flow, Refusal, Response
from ce_gateway.money import PARTS_PER_USD
from ce_gateway.payments import Cost
from ce_gateway.routing import encode_json
from ce_gateway_llm.answers.errors import censored, openai_error
from ce_gateway_llm.answers.readers import (
    BodyReader,
    CountedEventReader,
    ErrorReader,
    EventReader,
    LineReader,
    Reader,
)
from ce_gateway_llm.answers.tallies import Tally
from ce_gateway_llm.guesses import SeenOutput
from ce_gateway_llm.orders import Order

NOTHING = Cost(Fraction(0), {})
#: The output that a stream holds at first.
FIRST_OUTPUT = 256


class Ceiling:
    """A meter that holds an amount and charges nothing: for what is free, and for a listing."""

    def __init__(self, ceiling: Fraction) -> None:
        self.ceiling = ceiling

    def read(self, response: Response) -> None:
        return None

    def cost(self) -> Cost:
        return NOTHING


class TokenMeter:
    """The meter of one call. `on_over_hold` is told the model's name, once."""

    app_failed = False
    first_hold: Fraction | None = None
    _is_abandoned = False
    _reader: Reader | None = None
    _settled: Cost | None = None
    _tally: Tally

    def __init__(self, order: Order, flow: Flow, on_over_hold: Callable[[str], None]) -> None:
        self._order, self._flow = order, flow
        self._on_over_hold: Callable[[str], None] | None = on_over_hold
        model = order.model
        self.ceiling = model.hold(order.max_input, order.max_output)
        # Only a key is known this early. A wallet is better asked for all, which it then pays.
        if flow.payer is not None and order.max_output:
            likely_input = min(order.max_input, model.max_input * order.choices)
            if order.is_stream:
                self.first_hold = model.hold(likely_input, min(order.max_output, FIRST_OUTPUT))
            elif likely_input < order.max_input:
                self.first_hold = model.hold(likely_input, order.max_output)

    def read(self, response: Response) -> Callable[[bytes], bytes]:
        order, flow, headers = self._order, self._flow, response.headers
        assert order.route.tally is not None
        self._tally = tally = order.route.tally(SeenOutput(order.server.sends_each_token))
        kind = headers.get("Content-Type", "").lower()
        if headers.get("Content-Encoding", "identity").lower() != "identity":
            self._reader = Reader(tally, flow.keep, bytes)
        elif kind.startswith(("text/event-stream", "application/x-ndjson")):
            self._reader = self._stream_reader(is_sse=kind.startswith("text"))
        else:
            self._reader = BodyReader(tally, flow.keep, partial(_in_body, flow, 200))
        return self._reader.feed

    def _stream_reader(self, is_sse: bool) -> Reader:
        order, flow = self._order, self._flow
        parts = self._tally, flow.keep, partial(censored, order.route.error_event, flow.id, 200)
        if is_sse and order.hidden_counts is not None:
            return CountedEventReader(*parts, order.hides_usage, order.hidden_counts)
        return (EventReader if is_sse else LineReader)(*parts, order.hides_usage)

    def read_error(self, response: Response) -> Callable[[bytes], bytes]:
        is_encoded = response.headers.popall("Content-Encoding", None) is not None
        status = 500 if is_encoded else response.status_code
        if status >= 500:
            response.headers["Content-Type"] = "application/json"
        return ErrorReader(partial(_in_body, self._flow, status)).feed

    def last_words(self, refusal: Refusal) -> bytes | None:
        return (
            self._order.route.error_event(refusal) if isinstance(self._reader, LineReader) else None
        )

    def client_left(self) -> None:
        self._is_abandoned = True

    def awaits_counts(self) -> bool:
        if (reader := self._reader) is None or reader.ended:
            return False
        reader.catch_up()
        is_done = self._tally.finishes >= self._order.choices or reader.size > 0
        return is_done and not self._tally.is_final

    def cost(self) -> Cost:
        if (reader := self._reader) is None:
            # No answer has begun. This is charged only if the seller charges abandoned calls.
            return self._priced(self._guessed_input(), None, 0, estimated=True)
        if self._settled is not None:
            return self._settled
        reader.catch_up()
        cost = self._counted() or self._guessed(reader)
        if reader.ended:
            self._settled = cost
        return cost

    def _counted(self) -> Cost | None:
        """The cost of a whole answer that the server has counted in full."""
        tally, order = self._tally, self._order
        if not (tally.is_final and tally.input) or tally.failed:
            return None
        if order.max_output and not (tally.output and tally.is_current):
            return None
        if self._may_undercount() or self._has_more_events():
            return None
        return self._priced(tally.input, tally.cached or 0, tally.output or 0, estimated=False)

    def _guessed(self, reader: Reader) -> Cost:
        """Whatever the server has counted still stands, and only the rest is guessed."""
        tally, order, server = self._tally, self._order, self._order.server
        is_over = tally.is_final or (reader.ended and not tally.failed)
        seen = reader.seen_tokens() if order.max_output else 0
        has_output = bool(seen or (tally.output and tally.is_final))
        self.app_failed = tally.failed
        if not has_output and (tally.failed or not self._is_owed_for_prompt(reader)):
            self.app_failed |= reader.ended and not tally.is_final
            return NOTHING

        output = tally.output or 0
        is_guess = False
        is_whole_count = tally.is_current and (is_over or order.choices == 1)
        if not (is_whole_count and output) or self._may_undercount() or self._has_more_events():
            is_guess = seen > output or not tally.is_current
            output = max(output, min(seen, order.max_output))

        prompt, cached = tally.input, tally.cached
        if prompt is None or not (is_over or server.counts_early):
            prompt = max(prompt or 0, self._guessed_input())
            cached = None
            is_guess = True
        elif cached is None and (is_over or server.counts_cache_early):
            cached = 0
        # The guess has a space between each two prompts, which may be a token.
        guess = self._guessed_input() - order.prompts + 1 if self._counts_one_prompt() else 0
        if (others := guess - prompt) > 0:
            prompt = prompt + others
            is_guess = True
            if cached is not None and order.model.cached < order.model.input:
                cached += others
        return self._priced(prompt, cached, output, is_guess)

    def _counts_one_prompt(self) -> bool:
        """llama.cpp counts each of a list only in a whole answer of its own API."""
        order = self._order
        counts_each = order.route.server is not None and not order.is_stream
        return order.prompts > 1 and order.server.counts_one_choice and not counts_each

    def _is_owed_for_prompt(self, reader: Reader) -> bool:
        """Of an answer with no output."""
        tally = self._tally
        if tally.input and (tally.is_final or (tally.finishes and reader.ended)):
            return True
        if self._is_abandoned:
            return tally.began or reader.size > 0
        is_opaque = not self._order.max_output or type(reader) is Reader
        return is_opaque and reader.ended and reader.has_result()

    def _may_undercount(self) -> bool:
        order, server = self._order, self._order.server
        return (order.has_format and server.runs_formats_twice) or (
            order.choices > 1 and server.counts_one_choice
        )

    def _has_more_events(self) -> bool:
        is_suspect = self._order.server.runs_formats_twice
        return is_suspect and self._tally.seen.events > (self._tally.output or 0)

    def _guessed_input(self) -> int:
        order = self._order
        return min(order.guessed_input(), order.max_input, order.cut_to or order.max_input)

    def _priced(self, prompt: int, cached: int | None, output: int, estimated: bool) -> Cost:
        order, model = self._order, self._order.model
        if cached is None:
            # Nobody has said what the cache had, and that doubt goes to the buyer.
            cached = prompt if model.cached < model.input else 0
            estimated |= model.cached != model.input
        plain = prompt - (cached := min(cached, prompt))
        parts = plain * model.input + cached * model.cached + output * model.output
        is_past_a_bound = prompt > order.max_input or output > order.max_output
        if is_past_a_bound and self._on_over_hold and parts > self.ceiling * PARTS_PER_USD:
            self._on_over_hold(model.name)
            self._on_over_hold = None
        usage = {"input_tokens": plain, "cached_input_tokens": cached, "output_tokens": output}
        return Cost(Fraction(parts, PARTS_PER_USD), usage, estimated)


def _in_body(flow: Flow, status: int, error: bytes) -> bytes:
    shape = flow.error_body or openai_error
    return censored(lambda refusal: encode_json(shape(refusal)), flow.id, status, error)
