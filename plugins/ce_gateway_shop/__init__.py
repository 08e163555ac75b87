"""The shop: pages on which a stranger reads the prices and pays, and a buyer runs its account."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from yarl import URL

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import Config, Gateway
from ce_gateway.settings import Section, names_loopback
from ce_gateway_customers.settings import CustomerSettings
from ce_gateway_shop.settings import ShopSettings, check_host

if TYPE_CHECKING:
    from ce_gateway.demo import Scene


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"shop": ShopSettings}


@hookimpl
def declare_demo() -> "list[Scene]":
    from ce_gateway_shop.demo import open_for_business

    return [open_for_business]


@hookimpl
def check_settings(config: Config) -> None:
    if (settings := config.section(ShopSettings)) is None:
        return
    if (customers := config.section(CustomerSettings)) is None:
        raise ConfigError("shop: buyers sign in with an API key; add a [customers] section")
    check_host(config, settings)
    url = URL(settings.url or "")
    if url.scheme == "http" and not (names_loopback(url.host or "") or customers.allow_plain_http):
        raise ConfigError(
            "shop.url: buyers would sign in unencrypted; serve it with TLS, and start it with "
            "https. On a network that you trust, set customers.allow_plain_http = true"
        )


@hookimpl
def startup(gateway: Gateway) -> None:
    if (settings := gateway.config.section(ShopSettings)) is None:
        return
    if gateway.orchestrator is None:
        raise ConfigError("shop: there is nothing to sell; add [orchestrator] or --app")
    from ce_gateway_shop.pages import ShopPages

    ShopPages(gateway, settings)

    def prepare(config: Config, hooks: object) -> Callable[[], None]:
        """A reload may let runners register, while the shop stays where it started."""
        check_host(config, settings)
        return lambda: None

    gateway.reloads((), prepare)
