"""Says the prices in words: in the start-up log, discovery, `GET /prices` and the admin API."""

import logging
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from aiohttp import web

from ce_gateway import hookimpl
from ce_gateway.gateway import Config
from ce_gateway.money import MAX_DIGITS, decimal_text
from ce_gateway.payments import PriceLine
from ce_gateway.routing import json_response
from ce_gateway_pricing import mcp
from ce_gateway_pricing.failures import Failures
from ce_gateway_pricing.jobs.kinds import JobKind, kinds_in
from ce_gateway_pricing.rules import Runner, rule_name
from ce_gateway_pricing.settings import McpSettings, PricingSettings, Rule

log = logging.getLogger(__name__)

#: Discovery repeats them for each runner.
MAX_LISTED, MAX_LISTED_LENGTH = 20, 500


class Sentence(NamedTuple):
    """One rule, kind of job or setting, in words."""

    #: What its failures are counted under.
    name: str
    #: The apps that it is about. Empty is all.
    apps: tuple[str, ...]
    words: str
    #: The same, for `GET /prices`.
    lines: tuple[PriceLine, ...] = ()
    is_rule: bool = False
    is_for_sessions: bool = False


class PriceSentences:
    """Every `Sentence`, and the hooks and the route that show them."""

    def __init__(self, failures: Failures) -> None:
        self._failures = failures
        self._sentences: list[Sentence] = []

    def configure(self, config: Config) -> None:
        """Logs what is new."""
        known = {each[:3] for each in self._sentences}
        self._sentences = list(_sentences(config))
        for each in self._sentences:
            if each[:3] not in known:
                log.info("%s: %s", each.name, each.words)

    async def show(self, request: web.BaseRequest) -> web.Response:
        rows = [
            {"rule": name, "apps": apps, "words": words, **self._failures.of(name)}
            for name, apps, words, *_ in self._sentences
        ]
        return json_response({"prices": rows})

    @hookimpl
    def discover(self, runners: list[dict[str, Any]], role: str) -> None:
        listed: dict[tuple[str, bool], list[str]] = {}
        for record in runners if role == "orchestrator" else ():
            which = str(record.get("app")), record.get("mode") == "persistent"
            if which not in listed:
                some = self._of_app(*which)[:MAX_LISTED]
                listed[which] = [each.words[:MAX_LISTED_LENGTH] for each in some]
            if listed[which]:
                record["prices"] = listed[which]

    @hookimpl
    def list_prices(self, runner: Runner) -> list[PriceLine]:
        lines = []
        for each in self._of_app(runner.app, runner.mode == "persistent"):
            for line in each.lines:
                if runner.mode == "persistent" and "call" in line.rates:
                    line = line._replace(rates={"session": line.rates["call"]})
                # An MCP server with no price of its own sells nothing else.
                covers_app = line.covers_app or (each.name == mcp.NAME and not runner.price.usd)
                lines.append(line._replace(name=line.name or runner.app, covers_app=covers_app))
        return lines

    def _of_app(self, app: str, has_sessions: bool) -> list[Sentence]:
        """Without the rules that follow one which matches every call."""
        found, is_covered = [], False
        for each in self._sentences:
            is_ours = (not each.apps or app in each.apps) and (
                each.is_for_sessions or not has_sessions
            )
            if is_ours and not (is_covered and each.is_rule):
                found.append(each)
                is_covered |= each.is_rule and each.lines[0].covers_app
        return found


def _sentences(config: Config) -> Iterator[Sentence]:
    pricing, tools = config.section(PricingSettings), config.section(McpSettings)
    for place, rule in enumerate(pricing.rules if pricing else ()):
        lines = (_rule_line(rule),)
        yield Sentence(
            rule_name(place), rule.apps, _of_rule(rule), lines, True, not rule.is_for_calls
        )
    if pricing and pricing.charge_statuses:
        words = f"an answer with the status {_either(pricing.charge_statuses)} is charged too"
        yield Sentence("pricing.charge_statuses", (), words)
    if tools is not None:
        yield Sentence(mcp.NAME, tools.apps, _of_tools(tools), tuple(_tool_lines(tools)))
    for kind in kinds_in(config):
        words = _of_job(kind)
        paths = kind.settings.paths
        line = PriceLine(", ".join(paths), {}, method="GET", path=paths[0], note=f"A{words[1:]}.")
        yield Sentence(kind.name, (kind.app,), words, (line,))


def _of_rule(rule: Rule) -> str:
    what = f"a {_either(rule.methods)} call" if rule.methods else "a call"
    what += f" to {_either(rule.paths)}" if rule.paths else ""
    what += "" if rule.is_for_calls else " or a reservation"
    what += f" of the app {_either(rule.apps)}" if rule.apps else ""
    what += f", when {rule.when}," if rule.when else ""
    if not rule.price:
        return f"{what} is free{' for a known payer' * rule.needs_key}"
    if rule.count is not None:
        each = f"for each {rule.unit}, counted as {rule.count}, up to {rule.most}"
        return f"{what} costs {_usd(rule.price)} {each}"
    return f"{what} costs {_usd(rule.price)}{' an hour, by the second' * (rule.unit == 'hour')}"


def _rule_line(rule: Rule) -> PriceLine:
    per = "call" if rule.unit in (None, "fixed") else rule.unit or ""
    notes = (
        f"When {rule.when}." if rule.when else "",
        f"Up to {rule.most} in one call." if rule.count else "",
        "Charged by the second." if rule.unit == "hour" and rule.price and not rule.count else "",
        "It needs a key." if rule.needs_key else "",
    )
    return PriceLine(
        ", ".join(rule.paths) or _either(rule.methods),
        {per: rule.price},
        method=next(iter(rule.methods), "POST" if rule.is_by_body and rule.paths else ""),
        path=next(iter(rule.paths), ""),
        note=" ".join(filter(None, notes)),
        covers_app=not (rule.paths or rule.methods or rule.when),
    )


def _tool_lines(settings: McpSettings) -> Iterator[PriceLine]:
    for tool, price in settings.tools.items():
        name = "Any other MCP tool" if tool == mcp.ANY_TOOL else f"MCP tool {tool}"
        note = "A call that fails is free."
        yield PriceLine(name, {"call": price}, method="POST", path=settings.path, note=note)


def _of_tools(settings: McpSettings) -> str:
    tools = dict(settings.tools)
    rest = tools.pop(mcp.ANY_TOOL, None)
    prices = [f"{_usd(price)} for {name}" for name, price in tools.items()]
    prices += [f"{_usd(rest)} for any {'other ' * bool(tools)}tool"] if rest is not None else []
    others = "; other tools are not for sale" if rest is None else ""
    return f"a tool call at {settings.path} that works costs {', '.join(prices)}{others}"


def _of_job(kind: JobKind) -> str:
    job = kind.settings
    spans = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))
    unit, count = next(
        ((u, job.keep / s) for u, s in spans if not job.keep % s), ("second", job.keep)
    )
    words = (
        f"an id from {job.started_by} makes {_either(job.paths)} free for its payer alone, "
        f"for {count:g} {unit}{'s' * (count != 1)}"
    )
    return words + "; the charge is given back if the job fails" * bool(kind.failed)


def _usd(amount: Fraction) -> str:
    return f"{decimal_text(amount, MAX_DIGITS)} USD"


def _either(names: Iterable[object]) -> str:
    return " or ".join(map(str, names))
