"""Says at start-up what is charged, and refuses a price that nothing can collect."""

import logging

from ce_gateway.errors import ConfigError
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.runners.spec import PERSISTENT
from ce_gateway.runners.static import StaticRunner
from ce_gateway.settings.core import CoreSettings

log = logging.getLogger(__name__)

MAX_DESCRIBED = 20
NO_RAIL = (
    "sidecar.price: no payment rail is on to collect it; add a section such as [customers] or "
    "[tickets], or remove the price"
)


def describe_prices(settings: CoreSettings, hooks: Hooks, statics: list[StaticRunner]) -> None:
    rails = dict.fromkeys(each.plugin for each in hooks.accept_payment.implementations)
    if not rails:
        if settings.sidecar and settings.sidecar.price:
            raise ConfigError(NO_RAIL)
        log.info("no payment rail is on, so nothing is charged")
        return
    log.info("payment is taken by %s, and only for what is served", " and ".join(rails))
    for runner in statics[:MAX_DESCRIBED]:
        price, each = (
            runner.spec.price_info,
            "session" if runner.spec.mode == PERSISTENT else "call",
        )
        unit = f"a {each}" if runner.spec.price.unit == "fixed" else "an hour, by the second"
        words = f"{price.price:f} USD {unit}" if price.price else "nothing"
        quoted = hooks.quote_price.implementations or hooks.meter_usage.implementations
        log.info(
            'runner "%s" costs %s%s', runner.id, words, ", unless a plugin prices it" * bool(quoted)
        )
