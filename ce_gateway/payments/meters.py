"""A meter reports what one call has used, and rates price that."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from math import lcm
from typing import NamedTuple, Protocol

from ce_gateway.flow import Response
from ce_gateway.money import Exact, fraction


class Cost(NamedTuple):
    """What a call has used, as `{"input_tokens": 12}`, and what that comes to."""

    usd: Exact
    usage: Mapping[str, int]
    estimated: bool = False


class Usage(Protocol):
    """What every meter has. One may also have these members:

    - `count_bytes(uploaded, downloaded)` is told the bodies' sizes before each `cost()`. It costs
      nothing, and large bodies are still spliced.
    - `read_upload(chunk)` sees the request's body as it goes to the app.
    - `read_trailers(trailers)` sees the answer's trailers, in gRPC-Web too.
    - `read_message(message)` sees each WebSocket message, in both directions.
    - `read_error(response)` is like `read`, for an answer of 400 or more that is not charged. Use
      it to keep work out of a free error.
    - `client_left()` is called before the last `cost()` if the client ended the call.
    - `awaits_counts()` is asked after that. Return True if the answer's counts are about to come,
      and it is read for up to 0.5 s more.
    - `app_failed`, set to True by the last `cost()`, says that a good status brought no good
      answer. The outcome is then `app_error`.
    - `first_hold` is all that is held at first, if a balance of less than 20 ceilings pays. The
      hold grows by as much when half of it is used. No chunk of the answer is sent until the hold
      covers it, and the call ends if the balance cannot. Uploads and WebSocket messages are checked
      four times a second.
    - `last_words(refusal)` returns the bytes that end an answer whose balance has run out, such as
      an error event. Without them the answer breaks off.
    - `is_exact`, set to True, says that a call that works costs the `ceiling`. It is then quoted
      and charged as a fixed price, and `cost()` may still give zero.

    A reservation keeps its runner's price, or costs the `ceiling` if that has none.
    """

    @property
    def ceiling(self) -> Exact:
        """The most that the call can cost, in USD."""

    def read(self, response: Response) -> Callable[[bytes], bytes] | None:
        """The app has answered well. The function maps each chunk, and gets b"" at the end."""

    def cost(self) -> Cost:
        """So far. It is asked each second while the answer streams, and at the end."""


class Rates:
    """USD for one of each count. A count that has no rate is recorded, and costs nothing."""

    def __init__(self, usd: Mapping[str, Exact]) -> None:
        exact = {name: fraction(each) for name, each in usd.items()}
        # Over one denominator, so that pricing a call is a sum of integers.
        self._per_usd = lcm(*(each.denominator for each in exact.values()))
        self._parts = {name: int(each * self._per_usd) for name, each in exact.items()}

    def of(self, counts: Mapping[str, int]) -> Fraction:
        parts = 0
        for name, rate in self._parts.items():
            parts += rate * counts.get(name, 0)
        return Fraction(parts, self._per_usd)


class Meter:
    """A `Usage` that only has to count. `most` are the counts that the call cannot pass."""

    estimated = False

    def __init__(self, rates: Rates, most: Mapping[str, int]) -> None:
        self.rates = rates
        self.ceiling = rates.of(most)
        self.counts: dict[str, int] = dict.fromkeys(most, 0)

    def read(self, response: Response) -> Callable[[bytes], bytes] | None:
        return None

    def cost(self) -> Cost:
        return Cost(self.rates.of(self.counts), self.counts, self.estimated)
