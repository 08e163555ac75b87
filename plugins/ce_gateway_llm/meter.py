"""What one call costs."""

from collections.abc import Callable
from fractions import Fraction

from ce_gateway import Response
from ce_gateway.payments import Cost
from ce_gateway_llm.catalog import PARTS_PER_USD
from ce_gateway_llm.orders import BYTES_PER_TOKEN, Order
from ce_gateway_llm.readers import Events, Keep, Lines, Reader, Whole

NOTHING = Cost(Fraction(0), {})


class Ceiling:
    """For what is free, and for a discovery listing: neither has an answer to read."""

    def __init__(self, ceiling: Fraction) -> None:
        self.ceiling = ceiling

    def read(self, response: Response) -> None:
        return None

    def cost(self) -> Cost:
        return NOTHING


class Meter:
    """`keep` counts the bytes that it holds, and `on_over_hold` is told the model's name, once."""

    def __init__(self, order: Order, keep: Keep, on_over_hold: Callable[[str], None]) -> None:
        self.order = order
        self.ceiling = order.model.hold(order.max_input, order.max_output)
        self._keep = keep
        self._on_over_hold: Callable[[str], None] | None = on_over_hold
        self._is_abandoned = False
        self._tally = order.route.tally()
        self._reader: Reader | None = None
        self._settled: Cost | None = None

    def read(self, response: Response) -> Callable[[bytes], bytes]:
        kind = response.headers.get("Content-Type", "").lower()
        if response.headers.get("Content-Encoding", "identity").lower() != "identity":
            self._reader = Reader(self._tally, self._keep)
        elif kind.startswith("text/event-stream"):
            self._reader = Events(self._tally, self._keep, self.order.hides_usage)
        elif kind.startswith("application/x-ndjson"):
            self._reader = Lines(self._tally, self._keep)
        else:
            self._reader = Whole(self._tally, self._keep)
        return self._reader.feed

    def client_left(self) -> None:
        self._is_abandoned = True

    def cost(self) -> Cost:
        cost = self._settled or self._so_far()
        if self._reader is not None and self._reader.ended:
            self._settled = cost
        return cost

    def _so_far(self) -> Cost:
        tally, order, reader = self._tally, self.order, self._reader
        if reader is not None:
            reader.catch_up()
        if tally.failed and not tally.deltas:
            return NOTHING
        if (
            tally.is_final
            and tally.input is not None
            and (tally.output is not None or not order.max_output)
        ):
            return self._priced(tally.input, tally.output or 0, False)
        if reader is not None and not (
            tally.deltas or self._is_abandoned or self._has_output(reader)
        ):
            return NOTHING
        output = max(tally.output or 0, tally.deltas)
        if reader is not None:
            output = max(output, -(-reader.text_bytes() // BYTES_PER_TOKEN))
        prompt = order.estimated_input if tally.input is None else tally.input
        return self._priced(prompt, min(output, order.max_output), True)

    def _has_output(self, reader: Reader) -> bool:
        """Of an answer in which no event had any."""
        if not (reader.ended and reader.size):
            return False
        is_text = self.order.max_output and type(reader) is not Reader
        return not is_text or bool(self._tally.output or reader.text_bytes())

    def _priced(self, prompt: int, output: int, estimated: bool) -> Cost:
        model, cached = self.order.model, min(self._tally.cached, prompt)
        plain = prompt - cached
        parts = plain * model.input + cached * model.cached + output * model.output
        is_past_a_bound = prompt > self.order.max_input or output > self.order.max_output
        if is_past_a_bound and self._on_over_hold and parts > self.ceiling * PARTS_PER_USD:
            self._on_over_hold(model.name)
            self._on_over_hold = None
        usage = {"input_tokens": plain, "cached_input_tokens": cached, "output_tokens": output}
        return Cost(Fraction(parts, PARTS_PER_USD), usage, estimated)
