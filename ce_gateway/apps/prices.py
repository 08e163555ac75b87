"""Says what is charged, and refuses a price that is missing or that nothing can collect."""

import logging
from collections.abc import Container
from itertools import product

from multidict import CIMultiDict

from ce_gateway.apps.configured.layout import Layout, app_id
from ce_gateway.apps.configured.static import StaticRunner, app_spec
from ce_gateway.apps.rules import check_fit
from ce_gateway.apps.spec import PERSISTENT, SINGLE_SHOT, InvalidRunner, RunnerSpec
from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.flow import Flow, Kind, Request
from ce_gateway.payments.types import Offer
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.settings.core import CoreSettings, OrchestratorSettings, SidecarSettings

log = logging.getLogger(__name__)

MAX_DESCRIBED = 20
NO_RAIL = (
    "{}.price: no payment rail is on to collect it; add a section such as [customers] or "
    "[tickets], or remove the price"
)


def require_no_price(settings: CoreSettings) -> None:
    """For a gateway that has no rail."""
    for place, app in settings.root_apps().items():
        if app.price:
            raise ConfigError(NO_RAIL.format(place))


def takes_apps_price(spec: RunnerSpec, apps: Container[str]) -> bool:
    """Whether it joins one of the `apps` at the root, and has no price of its own."""
    return not spec.states_price and spec.mode == SINGLE_SHOT and spec.app in apps


async def check_layout(
    hooks: Hooks, layout: Layout, registered: dict[str, RunnerSpec], settings: OrchestratorSettings
) -> None:
    """Check every app and runner against these settings and hooks. Raises `ConfigError`."""
    place = ""
    try:
        for name, app in layout.apps.items():
            place = "sidecar" if isinstance(app, SidecarSettings) else f"apps.{name}"
            await check_price(hooks, app_id(name, app), app_spec(name, app))
        others = {each.id: each.spec for each in layout.runners if not each.granted} | registered
        for runner_id, spec in others.items():
            place = f'runner "{runner_id}"'
            check_fit(runner_id, spec, settings)
            if not takes_apps_price(spec, layout.apps):
                await check_price(hooks, runner_id, spec)
    except (Refusal, InvalidRunner) as error:
        raise ConfigError(f"{place}: {error}") from None


async def check_price(hooks: Hooks, runner_id: str, spec: RunnerSpec) -> None:
    """Raises `Refusal`."""
    has_rail = bool(hooks.accept_payment.implementations)
    if spec.price.usd and not has_rail:
        text = 'runner "%s" has a price but no payment rail is on, so it works for free; %s'
        log.warning(text, runner_id, "add a section such as [customers] or [tickets]")
    elif spec.price.usd:
        await hooks.check_price.each(runner_id=runner_id, price=spec.price)
    elif has_rail and not spec.states_price and not await _is_quoted(hooks, runner_id, spec):
        text = "it has no price, and no rule gives it one; for free work, give the price 0"
        raise Refusal(400, text, reason="no_price")


async def _is_quoted(hooks: Hooks, runner_id: str, spec: RunnerSpec) -> bool:
    """Whether a rule or a plugin gives it a price."""
    runner = Offer(runner_id, spec.app, spec.mode, spec.price, spec.metadata)
    kinds: tuple[Kind, ...] = ("discovery", "reservation" if spec.mode == PERSISTENT else "call")
    for kind, hook in product(kinds, (hooks.quote_price, hooks.meter_usage)):
        try:
            flow = Flow(kind, Request("GET", "/", CIMultiDict()), "", "", hooks)
            if await hook.first(flow=flow, runner=runner) is not None:
                return True
        except Refusal:
            return True  # It gives nothing away either.
    return False


def describe_prices(hooks: Hooks, statics: list[StaticRunner]) -> None:
    rails = dict.fromkeys(each.plugin for each in hooks.accept_payment.implementations)
    if not rails:
        log.info("no payment rail is on, so nothing is charged")
        return
    log.info("payment is taken by %s, and only for what is served", " and ".join(rails))
    is_quoted = bool(hooks.quote_price.implementations or hooks.meter_usage.implementations)
    for runner in statics[:MAX_DESCRIBED]:
        log.info('runner "%s" %s', runner.id, _price_in_words(runner.spec, is_quoted))


def _price_in_words(spec: RunnerSpec, is_quoted: bool) -> str:
    if not spec.states_price:
        return "takes its price from its app, a model, a rule or a plugin"
    each = "session" if spec.mode == PERSISTENT else "call"
    unit = f"a {each}" if spec.price.unit == "fixed" else "an hour, by the second"
    usd = spec.price_info.price
    words = f"costs {usd:f} USD {unit}" if usd else "costs nothing"
    return f"{words}, unless a model, a rule or a plugin prices it" if is_quoted else words
