"""Customers: a rail whose balances are in USD, and whose proof is an API key."""

import click

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import Config, Gateway
from ce_gateway.settings import Section
from ce_gateway_customers.settings import CustomerSettings


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"customers": CustomerSettings}


@hookimpl
def takes_payments(config: Config) -> bool:
    return config.section(CustomerSettings) is not None


@hookimpl
def declare_commands() -> list[click.Command]:
    from ce_gateway_customers.commands import customer

    return [customer]


@hookimpl
async def startup(gateway: Gateway) -> None:
    if (settings := gateway.config.section(CustomerSettings)) is None:
        return
    if (orchestrator := gateway.orchestrator) is None:
        raise ConfigError("customers: there is nothing to charge for; add [orchestrator] or --app")
    from ce_gateway_customers.api import CustomersApi
    from ce_gateway_customers.keys import Keys
    from ce_gateway_customers.management import Management
    from ce_gateway_customers.rail import Rail
    from ce_gateway_customers.top_up import TopUp

    keys = await Keys.watching(gateway.store)
    gateway.register(Rail(keys))
    orchestrator.routes.add("POST", "/top-up", TopUp(gateway, settings, keys).top_up)
    if gateway.admin_api is not None:
        CustomersApi(gateway.admin_api, Management(gateway.store, settings))
    count = gateway.metrics.gauge("customers", "Customers, revoked ones included.").labels()
    gateway.metrics.on_scrape(lambda: setattr(count, "value", len(keys)))
