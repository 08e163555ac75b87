"""Prices a call by its body: chooses among rules with `when`, and gives those with `count` a meter.

Whatever could be read in two ways is refused before the app has it, or pays the dearer price.
"""

from collections.abc import Awaitable, Sequence
from functools import lru_cache
from typing import cast

from ce_gateway import Flow, Price, Refusal, hookimpl
from ce_gateway.forwarding import Exchange
from ce_gateway.money import Units
from ce_gateway_pricing.counting.bodies import Bodies, BodyNeeds, Values
from ce_gateway_pricing.counting.meters import AnswerMeter, RequestMeter, whole_count
from ce_gateway_pricing.expressions import Expression, ExpressionFailed
from ce_gateway_pricing.failures import Failures
from ce_gateway_pricing.policies import NotForSale
from ce_gateway_pricing.reading.fields import said_by
from ce_gateway_pricing.reading.strict import JSON, media_type
from ce_gateway_pricing.rules import Matcher, Matches, Rules, Runner, ambiguous, has_other_meters
from ce_gateway_pricing.settings import PricingSettings

_Asked = Price | RequestMeter | AnswerMeter | None


class CountingRules(Rules):
    """The `Rules`, when some of them read bodies."""

    def __init__(self, settings: PricingSettings, failures: Failures) -> None:
        super().__init__(settings.rules)
        self._failures = failures
        self._bodies = Bodies(settings.max_upload)
        self._wanted = lru_cache(1024)(_wanted_by)

    # Last, since another plugin may rewrite the path.
    @hookimpl(trylast=True)
    def requestheaders(self, flow: Flow) -> None:
        if flow.kind != "call" or flow.session or flow.runner is None:
            return
        if not (found := self.find(flow.request, flow.runner.app)).is_by_body:
            return
        if flow.error_body is None and flow.request.path.startswith("/v1/"):
            flow.error_body = _openai_error
        if not found.is_plain:
            raise ambiguous("a price that depends on the body")
        first = found.rules[0]
        # A price that is the same for any body can be asked before a stranger uploads one.
        is_the_same = first and first.price.usd and not (first.when or first.is_exact)
        seconds = cast(Exchange, flow).proxy.settings.buffered_body_timeout
        self._bodies.ask_for(flow, self._wanted(found.rules), not is_the_same, seconds)

    # First, since `[llm]` refuses each route that is not its own.
    @hookimpl(tryfirst=True)
    def meter_usage(self, flow: Flow, runner: Runner) -> _Asked | Awaitable[_Asked]:
        if (meter := flow.notes.pop(AnswerMeter, None)) is not None:
            return cast(_Asked, meter)
        if (found := flow.notes.pop(Matches, None)) is not None:
            return self._read(flow, runner, found)
        return None

    def _of_call(self, flow: Flow, runner: Runner) -> Price | Awaitable[Price | None] | None:
        found = self.find(flow.request, runner.app)
        if not found.is_by_body:
            return self._plain_price(flow, runner, found.rules)
        if not found.is_plain:
            raise ambiguous("a price that depends on the body")
        if (earlier := flow.notes.get(Price)) is not None and earlier[0] == found:
            return cast(Price | None, earlier[1])  # The core compares the apps of one model.
        if getattr(flow, "is_partly_read", False):
            rule = found.rules[0]
            assert rule is not None
            flow.notes[Matches] = found  # `meter_usage` is asked again once the body is in.
            return _quoted(flow, found, self._counted(flow, rule, {}, rule.max_count))
        asked = self._read(flow, runner, found)
        if isinstance(asked, RequestMeter | AnswerMeter | Price | None):
            return _quoted(flow, found, asked)
        return _quoted_later(flow, found, asked)

    def _read(self, flow: Flow, runner: Runner, found: Matches) -> _Asked | Awaitable[_Asked]:
        if not isinstance(flow, Exchange):
            return runner.price  # A check that the app has any price at all.
        values = self._bodies.read(flow, self._wanted(found.rules))
        if isinstance(values, dict):
            return self._choose(flow, runner, found, values)
        return self._choose_later(flow, runner, found, values)

    async def _choose_later(
        self, flow: Flow, runner: Runner, found: Matches, values: Awaitable[Values]
    ) -> _Asked:
        return self._choose(flow, runner, found, await values)

    def _choose(self, flow: Flow, runner: Runner, found: Matches, values: Values) -> _Asked:
        possible = _possible(found.rules, values)
        if possible[-1] is None and any(rule and rule.price.usd for rule in found.rules):
            flow.notes[NotForSale] = "no price rule covers what this request asks for"
        rule = possible[0] if len(possible) == 1 else self._dearest(flow, runner, possible, values)
        if rule is None:
            return None
        flow.notes.pop(NotForSale, None)
        return self._asked(flow, rule, values)

    def _dearest(
        self, flow: Flow, runner: Runner, possible: Sequence[Matcher | None], values: Values
    ) -> Matcher | None:
        rules = [rule for rule in possible if rule is not None]
        prices = [rule.price if rule else runner.price for rule in possible]
        is_unknown = possible[-1] is None and (has_other_meters(flow) or not runner.price.usd)
        if is_unknown or len({price.unit for price in prices if price.usd}) > 1:
            text = f"the price depends on {rules[0].when.text if rules[0].when else 'the body'}"
            raise Refusal(400, f"{text}; give each field there, plainly", reason="ambiguous_price")
        if len({rule.count and rule.count.text for rule in rules}) == 1:
            dearest = max(rules, key=lambda rule: rule.each)
        else:
            dearest = max(rules, key=lambda rule: _most(self._asked(flow, rule, values)))
        is_dearer = possible[-1] or _most(self._asked(flow, dearest, values)) > runner.price.usd
        return dearest if is_dearer else None

    def _asked(
        self, flow: Flow, rule: Matcher, values: Values
    ) -> Price | RequestMeter | AnswerMeter:
        if rule.count is None:
            return rule.price
        most = rule.max_count
        if rule.count.keys.keys() <= {"request", "upload"}:
            count = _of_request(flow, rule, rule.count, values)
            if rule.is_exact:
                return RequestMeter(rule, count)
        if rule.asks_for is not None and _value(rule.asks_for, values) is not None:
            most = _of_request(flow, rule, rule.asks_for, values)
        return self._counted(flow, rule, values, most)

    def _counted(self, flow: Flow, rule: Matcher, values: Values, most: int) -> AnswerMeter:
        return AnswerMeter(rule, cast(Exchange, flow), values, most, self._failures)


def _openai_error(refusal: Refusal) -> object:
    """OpenAI's clients show only `error.message`. x402's first version needs `error` as a text."""
    fields = refusal.fields or {}
    if "x402Version" in fields:
        return fields
    return {**fields, "error": {"message": said_by(refusal), "code": refusal.reason}}


def _wanted_by(rules: tuple[Matcher | None, ...]) -> BodyNeeds:
    every = (each for rule in rules if rule for each in (rule.when, rule.count, rule.asks_for))
    return BodyNeeds(filter(None, every))


def _possible(rules: tuple[Matcher | None, ...], values: Values) -> list[Matcher | None]:
    """The first rule whose `when` surely holds, after each that may hold."""
    possible: list[Matcher | None] = []
    for rule in rules:
        if rule is None or rule.when is None:
            return [*possible, rule]
        try:
            if rule.when.is_doubtful(values):
                possible.append(rule)
            elif rule.when.holds(values):
                return [*possible, rule]
        except ExpressionFailed:
            possible.append(rule)
    return possible


def _value(expression: Expression, values: Values) -> object:
    try:
        return expression.of(values)
    except ExpressionFailed as failure:
        raise _uncountable(expression, str(failure)) from None


def _of_request(flow: Flow, rule: Matcher, expression: Expression, values: Values) -> int:
    value = _value(expression, values)
    try:
        count = whole_count(value, type(value) is str and media_type(flow.request.headers) != JSON)
    except ExpressionFailed as failure:
        raise _uncountable(expression, str(failure)) from None
    if not count:
        raise _uncountable(expression, "it gives zero")
    if count > rule.max_count:
        text = f"{expression.text} is {count}, and a call may have {rule.max_count} at most"
        raise Refusal(400, text, reason="over_max_count")
    return count


def _uncountable(expression: Expression, fault: str) -> Refusal:
    text = f"this call is priced by {expression.text}, but {fault}"
    return Refusal(400, text, reason="bad_count")


def _most(asked: Price | RequestMeter | AnswerMeter) -> Units:
    return asked.usd if isinstance(asked, Price) else asked.ceiling


def _quoted(flow: Flow, found: Matches, asked: _Asked) -> Price | None:
    """A meter waits for `meter_usage`."""
    if isinstance(asked, RequestMeter | AnswerMeter):
        flow.notes[AnswerMeter] = asked
        asked = None
    flow.notes[Price] = found, asked
    return asked


async def _quoted_later(flow: Flow, found: Matches, asked: Awaitable[_Asked]) -> Price | None:
    return _quoted(flow, found, await asked)
