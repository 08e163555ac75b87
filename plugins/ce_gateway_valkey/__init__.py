"""Shared state for replicas: with [cluster], the store runs on Valkey."""

from typing import TYPE_CHECKING

from ce_gateway import hookimpl
from ce_gateway.settings import Section
from ce_gateway_valkey.settings import ClusterSettings

if TYPE_CHECKING:
    from ce_gateway.gateway import Gateway
    from ce_gateway.store import Store


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"cluster": ClusterSettings}


@hookimpl
async def open_store(gateway: "Gateway") -> "Store | None":
    settings = gateway.config.section(ClusterSettings)
    if settings is None:
        return None
    from ce_gateway_valkey.replica import join

    return await join(gateway, settings)
