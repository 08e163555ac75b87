"""`GET /prices`: all that is for sale, whether it is up, and the ways to pay."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import suppress
from typing import Any

from aiohttp import web
from yarl import URL

from ce_gateway.apps.app import App
from ce_gateway.apps.fleet import Fleet
from ce_gateway.apps.runner import Runner
from ce_gateway.apps.spec import PERSISTENT
from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, RunnerView
from ce_gateway.livepeer.urls import Urls
from ce_gateway.money import Units, decimal_text, fraction
from ce_gateway.payments.types import PriceLine
from ce_gateway.proxy.front import Front
from ce_gateway.routing import Router, json_response
from ce_gateway.settings.core import API_BASE

MAX_LINES = 1000
Row = dict[str, Any]


class PriceList:
    def __init__(self, routes: Router, front: Front, fleet: Fleet, urls: Urls) -> None:
        self._front, self._fleet, self._urls = front, fleet, urls
        routes.add("GET", "/prices", self.prices)

    async def prices(self, request: web.BaseRequest) -> web.Response:
        """With a key, they are that buyer's own."""
        flow = self._front.open(request, "discovery", "", "/")
        await flow.hooks.identify_payer.ask(flow)
        rows: dict[tuple[str, ...], Row] = {}
        async for row in self._rows(flow):
            # A model may be on several apps at one address, and an app on several runners.
            key = row["model"] or row["app"], row["name"], row["words"], row["note"]
            if key not in rows or (row["up"] and not rows[key]["up"]):
                rows[key] = row
            if len(rows) > MAX_LINES:
                break
        rails: Row = {each.plugin: {} for each in flow.hooks.accept_payment.implementations}
        ways = [rails, *await flow.hooks.ways_to_pay.each()]
        body = {
            "prices": list(rows.values())[:MAX_LINES],
            "complete": len(rows) <= MAX_LINES,
            "discount_percent": decimal_text(flow.discount * 100, 2),
            "ways_to_pay": {name: way for each in ways for name, way in (each or {}).items()},
            "shop_url": self._front.shop_url,
        }
        return json_response(body, headers={"Cache-Control": "no-store"})

    async def _rows(self, flow: Flow) -> AsyncIterator[Row]:
        fleet = self._fleet
        others = defaultdict[str, list[Runner]](list)
        for app in list(fleet.apps.by_name.values()):
            for line in await _lines(flow, app):
                flow.model = line.model or None
                url = self._address(app, line.path)
                yield _row(flow, app.name, line, url, fleet.candidates(app, flow).runners)
        for runner in fleet.runners.values():
            is_at_root = runner.app in fleet.apps.by_name and runner.mode != PERSISTENT
            if not (runner.retired or is_at_root):
                others[runner.app].append(runner)
        for name, runners in sorted(others.items()):
            for runner in runners:
                for line in await _lines(flow, runner):
                    url = self._urls.runner(runner)
                    if runner.mode == PERSISTENT:
                        line = line._replace(method="POST", path="")
                    yield _row(flow, name, line, url + line.path, [runner])

    def _address(self, app: App, path: str) -> str:
        root = URL(self._urls.public.removesuffix(API_BASE), encoded=True)
        if host := next((each for each in app.settings.hosts if "*" not in each), None):
            root = root.with_host(host)
        return str(root).rstrip("/") + (path or next(iter(app.settings.paths), "/"))


class Prices:
    """What a call to an app or a runner would be charged now, for the operator."""

    def __init__(self, request: web.BaseRequest, front: Front, fleet: Fleet) -> None:
        self._flow = front.open(request, "discovery", "", "/")
        self._fleet = fleet
        self._known: dict[RunnerView, list[PriceLine]] = {}

    async def of(self, offer: App | Runner) -> list[str]:
        """In words. A runner has its app's, for the models that it serves."""
        flow = self._flow
        app = self._fleet.apps.by_name.get(offer.app)
        sold = app if app is not None and offer.mode != PERSISTENT else offer
        if sold not in self._known:
            self._known[sold] = await _lines(flow, sold)
        said = []
        for line in self._known[sold]:
            flow.model = line.model or None
            is_by_model = isinstance(offer, Runner) and sold is app and line.model
            if app and is_by_model and offer not in self._fleet.candidates(app, flow).runners:
                continue
            words = _row(flow, offer.app, line, "", ())["words"]
            said.append(words if line.name == offer.app else f"{line.name}: {words}")
        return said


async def _lines(flow: Flow, offer: RunnerView) -> list[PriceLine]:
    """What plugins list for an app, and then its own price if that applies to any call."""
    flow.model, flow.runner, lines, listing = None, offer, list[PriceLine](), set[str]()
    for plugin in flow.hooks.list_prices.implementations:
        listing.add(plugin.plugin)
        lines += await plugin.call(offer) or ()
    if not any(line.covers_app for line in lines):
        with suppress(Refusal):  # A plugin does not sell it to this caller.
            rates, note = await _own_price(flow, offer, listing)
            name = f"{offer.app}: anything else" if lines else offer.app
            lines.append(PriceLine(name, rates, note=note))
    return lines


async def _own_price(
    flow: Flow, offer: RunnerView, listing: set[str]
) -> tuple[Mapping[str, Units], str]:
    """Plugins that set prices and list none are asked as they are for discovery."""
    hooks, price = flow.hooks, None
    for plugin in hooks.quote_price.implementations:
        if price is None and plugin.plugin not in listing:
            price = await plugin.call(flow, offer)
    for plugin in hooks.meter_usage.implementations if price is None else ():
        if plugin.plugin not in listing and (meter := await plugin.call(flow, offer)):
            return {"call": fraction(meter.ceiling)}, "That is the most. You pay for what you use."
    if price is None and not hooks.accept_payment.implementations:
        return {}, ""
    if (price := price or offer.price).unit == "seconds":
        return {"hour": price.usd * 3600}, "Charged by the second." if price.usd else ""
    return {"session" if offer.mode == PERSISTENT else "call": price.usd}, ""


def _row(flow: Flow, app: str, line: PriceLine, url: str, runners: Iterable[Runner]) -> Row:
    rates = {
        per: decimal_text(fraction(usd) * (1 - flow.discount), 18)
        for per, usd in line.rates.items()
        if any(line.rates.values())
    }
    return {
        "app": app,
        "name": line.name,
        "model": line.model or None,
        "method": line.method or None,
        "url": url,
        "up": any(not runner.hindrance for runner in runners),
        "rates": [{"usd": usd, "per": per} for per, usd in rates.items()],
        "words": ", ".join(f"{_dollars(usd)} per {per}" for per, usd in rates.items()) or "Free",
        "note": line.note,
    }


def _dollars(usd: str) -> str:
    whole, point, cents = usd.partition(".")
    return f"${whole}.{cents:0<2}" if point else f"${whole}"
