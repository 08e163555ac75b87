"""Customers: a rail whose balances are in USD, and whose proof is an API key."""

import click

from ce_gateway import ConfigError, hookimpl
from ce_gateway.backup import Restore
from ce_gateway.gateway import Config, Gateway
from ce_gateway.settings import Section
from ce_gateway.store import Store
from ce_gateway_customers.exposure import require_tls
from ce_gateway_customers.settings import CustomerSettings


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"customers": CustomerSettings}


@hookimpl
def takes_payments(config: Config) -> bool:
    return config.section(CustomerSettings) is not None


@hookimpl
def check_settings(config: Config) -> None:
    if (settings := config.section(CustomerSettings)) and not settings.allow_plain_http:
        require_tls(config)


@hookimpl
def declare_commands() -> list[click.Command]:
    from ce_gateway_customers.operating.commands import customer

    return [customer]


@hookimpl
async def find_payer(config: Config, store: Store, name: str) -> str | None:
    if config.section(CustomerSettings) is None:
        return None
    from ce_gateway_customers import migration, records

    await migration.run(store)
    return (await store.transact(lambda tx: records.find(tx, name))).id


@hookimpl
async def name_payers(config: Config, store: Store, payers: list[str]) -> dict[str, str] | None:
    if config.section(CustomerSettings) is None:
        return None
    from ce_gateway_customers import migration, records

    await migration.run(store)
    ids = [each for each in payers if each.startswith(records.ID_PREFIX)]
    found = await store.transact(lambda tx: [records.load(tx, each) for each in ids])
    return {each.id: each.name for each in found if each and each.name}


@hookimpl
async def restoring(restore: Restore) -> None:
    from ce_gateway_customers.restores import keep_revocations

    await keep_revocations(restore)


@hookimpl
async def startup(gateway: Gateway) -> None:
    if (settings := gateway.config.section(CustomerSettings)) is None:
        return
    if (orchestrator := gateway.orchestrator) is None:
        raise ConfigError("customers: there is nothing to charge for; add [orchestrator] or --app")
    from ce_gateway_customers import migration
    from ce_gateway_customers.buyers import BuyerRoutes
    from ce_gateway_customers.keys import Keys
    from ce_gateway_customers.operating.api import CustomersApi
    from ce_gateway_customers.operating.management import CustomerRegistry
    from ce_gateway_customers.rail import KeyRail
    from ce_gateway_customers.top_up import TopUpRoute

    await migration.run(gateway.store)
    keys = await Keys.watching(gateway.store)
    gateway.register(KeyRail(keys))
    gateway.register(top_up := TopUpRoute(gateway, settings))
    orchestrator.routes.add("POST", "/top-up", top_up.top_up)
    BuyerRoutes(gateway, orchestrator.routes, keys)
    if gateway.admin_api is not None:
        CustomersApi(gateway.admin_api, gateway.store, CustomerRegistry(gateway, settings), keys)
    count = gateway.metrics.gauge("customers", "Customers, revoked ones included.").labels()
    gateway.metrics.on_scrape(lambda: setattr(count, "value", len(keys.customers)))
