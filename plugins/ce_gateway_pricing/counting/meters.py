"""What a call under a rule with a `count` costs."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from math import ceil, isfinite
from typing import Any

import msgspec
from multidict import MultiMapping

from ce_gateway import Response
from ce_gateway.forwarding import Exchange
from ce_gateway.payments import Cost
from ce_gateway_pricing.counting.bodies import Values
from ce_gateway_pricing.expressions import ExpressionFailed, kind_of
from ce_gateway_pricing.failures import Failures
from ce_gateway_pricing.reading.answers import is_in_pieces, json_texts
from ce_gateway_pricing.reading.fields import UNREADABLE
from ce_gateway_pricing.rules import Matcher

USAGE = "Gateway-Usage"
NOTHING = Cost(0, {})
#: Where OpenAI's form has the seconds of a transcript's audio.
_TELLS_SECONDS = frozenset({"usage", "duration"})
_NUMBER = re.compile(r"\d{1,30}(?:\.\d{0,30})?(?:[eE][-+]?\d{1,2})?", re.ASCII).fullmatch
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def whole_count(value: object, may_be_text: bool = False) -> int:
    """Each unit that has begun. Raises `ExpressionFailed`."""
    if may_be_text and isinstance(value, str) and _NUMBER(value.strip()):
        value = float(value)
    if type(value) is not int and not (type(value) is float and isfinite(value)):
        raise ExpressionFailed(f"it gives {kind_of(value)}, and not a count")
    assert isinstance(value, int | float)
    if value < 0:
        raise ExpressionFailed("it gives less than zero")
    return ceil(value)


class RequestMeter:
    """The meter of a count that the request gives. It is charged as a fixed price is."""

    __slots__ = ("_usage", "ceiling")
    is_exact = True

    def __init__(self, rule: Matcher, count: int) -> None:
        self.ceiling = rule.each * count
        self._usage = {rule.unit: count}

    def read(self, response: Response) -> None:
        return None

    def cost(self) -> Cost:
        return Cost(self.ceiling, self._usage)


class AnswerMeter:
    """The meter of a count that the answer gives. If there is none, the call pays the most."""

    def __init__(
        self, rule: Matcher, flow: Exchange, values: Values, most: int, failures: Failures
    ) -> None:
        """`most` is `max_count`, or what the request is known to ask for."""
        assert rule.count is not None
        self.ceiling = rule.price.usd
        self._rule, self._count = rule, rule.count
        self._flow, self._values = flow, values
        self._most = most
        self._failures: Failures | None = failures
        self._hears_audio = rule.count.uses("upload", "audio_seconds")
        self._keys = rule.count.keys.get("response", set()) | (
            _TELLS_SECONDS if self._hears_audio else set()
        )
        self._reports: list[str] = []
        self._trailers: MultiMapping[str] | None = None
        self._has_left = self._is_reading = self._has_count = False

    def read(self, response: Response) -> Callable[[bytes], bytes] | None:
        self._reports = response.headers.getall(USAGE, [])
        tap = json_texts(response, self._flow.keep, self._take) if self._keys else None
        self._is_reading = tap is not None
        return tap

    def read_trailers(self, trailers: MultiMapping[str]) -> None:
        self._trailers = trailers

    def client_left(self) -> None:
        self._has_left = True

    def awaits_counts(self) -> bool:
        return self._is_reading and not self._has_count

    def cost(self) -> Cost:
        if not (self._has_left or self._flow.client.ended):
            return NOTHING
        rule = self._rule
        trailers = self._trailers or self._flow.trailers
        try:
            count = whole_count(self._count.of(self._with_reports(trailers)))
            is_estimated = False
        except ExpressionFailed as failure:
            if not self._has_left and trailers and trailers.get("grpc-status", "0") != "0":
                return NOTHING
            is_partial = self._has_left or self._is_streamed
            count = self._most if is_partial else rule.max_count
            is_estimated = True
            if not self._has_left:
                self._note(f"{failure}, so the call was charged for {count}")
        if count > rule.max_count:
            self._note(f"it gives {count}, and only max_count was charged")
            count = rule.max_count
        return Cost(rule.each * count, {rule.unit: count}, is_estimated)

    def _take(self, text: bytes) -> None:
        """The whole answer, or an event. Of several, the last that gives a count stands."""
        if (answer := _selected(text, self._keys)) is None:
            return
        if self._hears_audio and isinstance(answer, dict):
            usage = answer.get("usage")
            self._hear(answer.get("duration"))
            self._hear(usage.get("seconds") if isinstance(usage, dict) else None)
        before = self._values.get("response")
        self._values["response"] = answer
        if self._is_streamed:
            try:
                whole_count(self._count.of(self._with_reports(None)))
                self._has_count = True
            except ExpressionFailed:
                self._values["response"] = before if self._has_count else answer

    @property
    def _is_streamed(self) -> bool:
        response = self._flow.response
        return response is not None and is_in_pieces(response)

    def _with_reports(self, trailers: MultiMapping[str] | None) -> Values:
        if self._reports or trailers:
            reported = _reported(self._reports)
            reported |= _reported(trailers.getall(USAGE, ()) if trailers else ())
            self._values["reported"] = reported
            if self._hears_audio:
                self._hear(reported.get("audio_seconds"))
        return self._values

    def _hear(self, seconds: object) -> None:
        """The app's own count stands if it is higher than the file's length."""
        upload = self._values["upload"]
        with suppress(ExpressionFailed):
            upload["audio_seconds"] = max(upload["audio_seconds"], whole_count(seconds, True))

    def _note(self, fault: str) -> None:
        failures = self._failures
        self._failures = None
        if failures is not None:
            failures.note(self._rule.name, self._flow, f'count = "{self._count.text}": {fault}')


def _selected(text: bytes, keys: Collection[str | None]) -> Any:
    """The JSON, with only these keys decoded. None if it is no JSON."""
    try:
        if None in keys:
            return msgspec.json.decode(text)
        return {key: msgspec.json.decode(raw) for key, raw in _split(text).items() if key in keys}
    except UNREADABLE:
        return None


def _reported(lines: Iterable[str]) -> dict[str, float]:
    """From lines such as `frames=240, seconds=8.5`."""
    counts: dict[str, float] = {}
    for item in ",".join(lines).replace(";", ",").split(","):
        name, _, number = map(str.strip, item.partition("="))
        if _NUMBER(number):
            value = int(number) if number.isdecimal() else float(number)
            counts[name] = max(value, counts.get(name, 0))
    return counts
