"""Finds runners across many orchestrators: the standalone service, and the signer's collector."""

from typing import TYPE_CHECKING

from ce_gateway import hookimpl
from ce_gateway.settings import Section
from ce_gateway_discovery import hookspecs
from ce_gateway_discovery.settings import DiscoverySettings

if TYPE_CHECKING:
    from ce_gateway.gateway import Gateway


@hookimpl
def declare_hooks() -> object:
    return hookspecs


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"discovery": DiscoverySettings}


@hookimpl
def startup(gateway: "Gateway") -> None:
    if settings := gateway.config.section(DiscoverySettings):
        from ce_gateway_discovery.service import DiscoveryService

        DiscoveryService(gateway, settings)
