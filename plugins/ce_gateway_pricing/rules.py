"""Finds the price of a call, a reservation or a discovery listing."""

from collections.abc import Awaitable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple, Protocol

from multidict import CIMultiDict

from ce_gateway import Flow, Price, Refusal, Request, hookimpl
from ce_gateway_pricing.expressions import Expression
from ce_gateway_pricing.settings import Rule
from ce_gateway_pricing.spellings import (
    Meanings,
    Segments,
    bare_path,
    folded,
    meanings_of,
)

#: What is found for so many paths is remembered, if they are no longer than this.
MAX_REMEMBERED, LONGEST_REMEMBERED = 4096, 256
#: In OpenAI's form, `n` says how many images the answer will have.
_IMAGES, _IMAGES_ASKED = "length(response.data)", "request.n || `1`"
_usd = attrgetter("usd")


class Runner(Protocol):
    """What pricing needs to know of a runner."""

    app: str
    mode: str
    price: Price


class Paths:
    """Paths, each with all that is below it."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._literal = {tuple(filter(None, path.split("/"))) for path in paths}
        self._loose = set(map(folded, paths))
        self._depths = {len(each) for each in self._literal | self._loose}

    def may_cover(self, meanings: Meanings) -> bool:
        return any(self._covers(self._loose, path) for path in meanings.loose)

    def surely_cover(self, meanings: Meanings) -> bool:
        return all(self._covers(self._literal, path) for path in meanings.literal)

    def _covers(self, prefixes: set[Segments], path: Segments) -> bool:
        return any(path[:depth] in prefixes for depth in self._depths)


class Matcher:
    """One rule, ready to be compared with requests. With a count, `price` is its ceiling."""

    def __init__(self, name: str, rule: Rule) -> None:
        self.name, self.apps, self.needs_key = name, rule.apps, rule.needs_key
        self.price, self.each, self.unit = rule.asked, rule.price, rule.unit or ""
        self.is_for_calls, self.is_by_body = rule.is_for_calls, rule.is_by_body
        self.is_exact, self.max_count = rule.is_exact, rule.most
        is_for_images = rule.count == _IMAGES and any("/images" in path for path in rule.paths)
        asks_for = rule.asks_for or (_IMAGES_ASKED if is_for_images else None)
        self.when, self.count, self.asks_for = (
            None if text is None else Expression(text) for text in (rule.when, rule.count, asks_for)
        )
        self._paths = Paths(rule.paths or ("/",))
        # Most frameworks answer HEAD by running the handler of GET.
        self._methods = {*rule.methods, *(["HEAD"] if "GET" in rule.methods else [])}

    def may_match(self, meanings: Meanings) -> bool:
        if self._methods and self._methods.isdisjoint(meanings.methods):
            return False
        return self._paths.may_cover(meanings)

    def surely_matches(self, meanings: Meanings) -> bool:
        if self._methods and not self._methods >= meanings.methods:
            return False
        return self._paths.surely_cover(meanings)


class Matches(NamedTuple):
    """Each rule that is the first match for some reading of a request, and None for no rule."""

    rules: tuple[Matcher | None, ...]
    #: Whether its path and method have one reading, and whether its body decides its price.
    is_plain: bool
    is_by_body: bool


class Rules:
    """The price rules, in order, and the hook that quotes by them."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._matchers = [Matcher(rule_name(n), rule) for n, rule in enumerate(rules)]
        self._remembered = lru_cache(MAX_REMEMBERED)(self._find_bare)

    @hookimpl
    def quote_price(self, flow: Flow, runner: Runner) -> Price | Awaitable[Price | None] | None:
        return self._of_call(flow, runner) if flow.kind == "call" else self.highest(runner)

    def highest(self, runner: Runner) -> Price | None:
        """For a listing, or for a reservation."""
        rules = self._for_app(runner.app)
        if runner.mode == "persistent":
            return next((rule.price for rule in rules if not rule.is_for_calls), None)
        prices = []
        for rule in rules:
            prices.append(rule.price)
            if not rule.is_for_calls:
                return max(prices, key=_usd)
        return max(*prices, runner.price, key=_usd) if prices else None

    def find(self, request: Request, app: str) -> Matches:
        if (path := bare_path(request)) is not None and len(path) <= LONGEST_REMEMBERED:
            return self._remembered(app, request.method, path)
        return self._find(meanings_of(request), app)

    def _find_bare(self, app: str, method: str, path: str) -> Matches:
        return self._find(meanings_of(Request(method, path, CIMultiDict())), app)

    def _find(self, meanings: Meanings, app: str) -> Matches:
        rules: list[Matcher | None] = []
        is_plain = True
        for rule in self._for_app(app):
            if rule.may_match(meanings):
                rules.append(rule)
                if not rule.surely_matches(meanings):
                    is_plain = False
                elif rule.when is None:
                    break
        else:
            rules.append(None)
        return Matches(tuple(rules), is_plain, any(rule and rule.is_by_body for rule in rules))

    def _of_call(self, flow: Flow, runner: Runner) -> Price | Awaitable[Price | None] | None:
        return self._plain_price(flow, runner, self.find(flow.request, runner.app).rules)

    def _plain_price(
        self, flow: Flow, runner: Runner, found: Sequence[Matcher | None]
    ) -> Price | None:
        if len(found) == 1:
            return found[0].price if found[0] else None
        may_be_metered = found[-1] is None and has_other_meters(flow)
        if may_be_metered and any(rule and rule.price.usd for rule in found):
            # A rule's price would take the meter's place, and open the routes that it closes.
            raise ambiguous("a price rule or a metered call")
        # With a tie the runner's wins, so that a meter is still asked about a doubtful free path.
        prices = [rule.price if rule else runner.price for rule in reversed(found)]
        if len({price.unit for price in prices if price.usd}) > 1:
            raise ambiguous("a fixed price or one by the second")
        dearest = max(prices, key=_usd)
        return None if dearest is runner.price else dearest

    def _for_app(self, app: str) -> list[Matcher]:
        return [rule for rule in self._matchers if not rule.apps or app in rule.apps]


def rule_name(place: int) -> str:
    return f"price rule {place + 1}"


def has_other_meters(flow: Flow) -> bool:
    return any(each.plugin != "pricing" for each in flow.hooks.meter_usage.implementations)


def ambiguous(what: str) -> Refusal:
    text = f"this spelling of the path or method could mean {what}; write it plainly"
    return Refusal(400, text, reason="ambiguous_price")
