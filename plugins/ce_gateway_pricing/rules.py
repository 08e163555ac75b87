"""Finds the price of a call, a reservation or a discovery listing."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Protocol

from ce_gateway import Flow, Price, Refusal, Request, hookimpl
from ce_gateway.money import MAX_DIGITS, decimal_text
from ce_gateway_pricing.settings import PricingSettings, Rule
from ce_gateway_pricing.spellings import Meanings, Segments, folded

log = logging.getLogger(__name__)

_usd = attrgetter("usd")


class Runner(Protocol):
    app: str
    mode: str
    price: Price


class Matcher:
    """One rule, ready to be compared with requests."""

    def __init__(self, rule: Rule) -> None:
        self.price, self.apps, self.is_for_calls = rule.asked, rule.apps, rule.is_for_calls
        paths = rule.paths or ("/",)
        self._literal = {tuple(filter(None, path.split("/"))) for path in paths}
        self._loose = set(map(folded, paths))
        self._depths = {len(each) for each in self._literal | self._loose}
        # Most frameworks answer HEAD by running the handler of GET.
        self._methods = {*rule.methods, *(["HEAD"] if "GET" in rule.methods else [])}

    def may_match(self, meant: Meanings) -> bool:
        if self._methods and self._methods.isdisjoint(meant.methods):
            return False
        return any(self._covers(self._loose, path) for path in meant.loose)

    def surely_matches(self, meant: Meanings) -> bool:
        if self._methods and not self._methods >= meant.methods:
            return False
        return all(self._covers(self._literal, path) for path in meant.literal)

    def _covers(self, prefixes: set[Segments], path: Segments) -> bool:
        return any(path[:depth] in prefixes for depth in self._depths)


class Rules:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._matchers = [Matcher(rule) for rule in rules]

    @hookimpl
    def quote_price(self, flow: Flow, runner: Runner) -> Price | None:
        if flow.kind == "call":
            return self._of_call(flow, runner)
        rules = self._for_app(runner.app)
        if runner.mode == "persistent":
            return next((rule.price for rule in rules if not rule.is_for_calls), None)
        prices = []
        for rule in rules:
            prices.append(rule.price)
            if not rule.is_for_calls:
                return max(prices, key=_usd)
        return max(*prices, runner.price, key=_usd) if prices else None

    def candidates(self, request: Request, app: str) -> Iterator[Matcher | None]:
        """Each rule that is the first match for some reading of the request, or None for none."""
        try:
            meant = Meanings(request)
        except ValueError as error:
            raise Refusal(400, str(error), reason="ambiguous_price") from None
        for rule in self._for_app(app):
            if rule.may_match(meant):
                yield rule
                if rule.surely_matches(meant):
                    return
        yield None

    def _of_call(self, flow: Flow, runner: Runner) -> Price | None:
        found = list(self.candidates(flow.request, runner.app))
        if len(found) == 1:
            return found[0].price if found[0] else None
        may_be_metered = found[-1] is None and flow.hooks.meter_usage.implementations
        if may_be_metered and any(rule and rule.price.usd for rule in found):
            # A rule's price would take the meter's place, and open the routes that it closes.
            text = (
                "this spelling of the path or method could mean a price rule or a metered call; "
                "write it plainly"
            )
            raise Refusal(400, text, reason="ambiguous_price")
        # With a tie the runner's wins, so that a meter is still asked about a doubtful free path.
        prices = [rule.price if rule else runner.price for rule in reversed(found)]
        if len({price.unit for price in prices if price.usd}) > 1:
            text = (
                "this spelling of the path or method could mean a fixed price or one by the "
                "second; write it plainly"
            )
            raise Refusal(400, text, reason="ambiguous_price")
        dearest = max(prices, key=_usd)
        return None if dearest is runner.price else dearest

    def _for_app(self, app: str) -> list[Matcher]:
        return [rule for rule in self._matchers if not rule.apps or app in rule.apps]


class FreeSessions:
    """A call on a session is never charged by itself, so a free one must not reach a price."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    # Last, since another plugin may rewrite the path.
    @hookimpl(trylast=True)
    def requestheaders(self, flow: Flow) -> None:
        session = flow.session
        if session is None or session.terms is not None or flow.kind != "call":
            return
        for rule in self._rules.candidates(flow.request, session.runner.app):
            if rule and rule.is_for_calls and rule.price.usd:
                text = "this path has a price, which a call on a free session cannot pay"
                raise Refusal(403, text, reason="priced_path")


class ChargedAbandoned:
    @hookimpl
    def charges_abandoned(self) -> bool:
        return True


class ChargedStatuses:
    def __init__(self, statuses: Iterable[int]) -> None:
        self._statuses = frozenset(statuses)

    @hookimpl
    def charges_status(self, status: int) -> bool | None:
        return status in self._statuses or None


def describe(settings: PricingSettings) -> None:
    for number, rule in enumerate(settings.rules, 1):
        what = f"a {_either(rule.methods)} call" if rule.methods else "a call"
        what += f" to {_either(rule.paths)}" if rule.paths else ""
        what += "" if rule.is_for_calls else " or a reservation"
        what += f" of the app {_either(rule.apps)}" if rule.apps else ""
        cost = f"costs {decimal_text(rule.price, MAX_DIGITS)} USD"
        cost += " an hour, by the second" if rule.unit == "hour" else ""
        log.info("price rule %d: %s %s", number, what, cost if rule.price else "is free")
    if settings.charge_statuses:
        log.info("an answer with the status %s is charged too", _either(settings.charge_statuses))


def _either(names: Iterable[object]) -> str:
    return " or ".join(map(str, names))
