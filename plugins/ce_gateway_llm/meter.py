"""What one call costs."""

from collections.abc import Callable
from fractions import Fraction
from functools import cached_property

from ce_gateway import Response
from ce_gateway.payments import Cost
from ce_gateway_llm.catalog import PARTS_PER_USD
from ce_gateway_llm.orders import BYTES_PER_TOKEN, Order
from ce_gateway_llm.readers import Events, Lines, Reader, Whole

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
    def __init__(self, order: Order) -> None:
        self.order = order
        self.ceiling = order.model.hold(order.max_input, order.max_output)
        self._is_abandoned = False
        self._tally = order.route.tally()
        self._reader: Reader | None = None
        self._settled: Cost | None = None

    @property
    def was_answered(self) -> bool:
        return self._reader is not None

    def read(self, response: Response) -> Callable[[bytes], bytes]:
        kind = response.headers.get("Content-Type", "").lower()
        if response.headers.get("Content-Encoding", "identity").lower() != "identity":
            self._reader = Reader(self._tally)
        elif kind.startswith("text/event-stream"):
            self._reader = Events(self._tally, self.order.hides_usage)
        elif kind.startswith("application/x-ndjson"):
            self._reader = Lines(self._tally)
        else:
            self._reader = Whole(self._tally)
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
        # With no answer at all, we are asked only if the client left while the app was at work.
        if reader is not None and not (tally.deltas or reader.ended or self._is_abandoned):
            return NOTHING
        output = max(tally.output or 0, tally.deltas)
        if reader is not None:
            output = max(output, -(-reader.text_bytes() // BYTES_PER_TOKEN))
        prompt = self._estimated_input if tally.input is None else tally.input
        return self._priced(prompt, min(output, order.max_output), True)

    @cached_property
    def _estimated_input(self) -> int:
        return self.order.estimated_input()

    def _priced(self, prompt: int, output: int, estimated: bool) -> Cost:
        model, cached = self.order.model, min(self._tally.cached, prompt)
        plain = prompt - cached
        parts = plain * model.input + cached * model.cached + output * model.output
        usage = {"input_tokens": plain, "cached_input_tokens": cached, "output_tokens": output}
        return Cost(Fraction(parts, PARTS_PER_USD), usage, estimated)
