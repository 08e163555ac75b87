"""The standalone service: `GET /discovery`, answered with bytes that are already made."""

import logging

from aiohttp import web

from ce_gateway.forwarding import Purpose
from ce_gateway.gateway import Gateway
from ce_gateway_discovery.collector import PLUGIN, Collector
from ce_gateway_discovery.fetch import MAX_BODY
from ce_gateway_discovery.records import Inventory, Record, encode, entry_json
from ce_gateway_discovery.sending import send_listing
from ce_gateway_discovery.settings import DiscoverySettings
from ce_gateway_discovery.source import PollingRules

log = logging.getLogger(__name__)

ROUTE = "/discovery"


class DiscoveryService:
    """The listener of `[discovery]`, and the listing that it serves."""

    def __init__(self, gateway: Gateway, settings: DiscoverySettings) -> None:
        self._settings = settings
        self._body = b"[]"
        rules = PollingRules(
            role="discovery",
            metric_prefix="discovery_",
            timeout=3,
            redirects=0,
            verbatim=True,
            interval=settings.refresh_interval,
            max_failures=settings.max_failed_refreshes,
            max_age=settings.max_age,
            accept_undated=settings.accept_undated,
        )
        wanted = settings.advertise_nodes or settings.advertise_runners
        urls = [node + ROUTE for node in settings.nodes if wanted]
        purpose = Purpose("discovery", "discovery.grants", settings.grants)
        Collector(gateway, rules, purpose, urls, self._publish)
        router = gateway.router("discovery")
        router.add("GET", ROUTE, self.collected_discovery)
        gateway.listen("discovery", settings, router)

    async def collected_discovery(self, request: web.BaseRequest) -> web.StreamResponse:
        return await send_listing(request, self._body)

    def _publish(self, inventories: dict[str, Inventory], runners: dict[str, list[Record]]) -> None:
        entries = []
        polled = {url: each for url, each in inventories.items() if not url.startswith(PLUGIN)}
        if self._settings.advertise_nodes and polled:
            nodes = [
                {"url": url.removesuffix(ROUTE), "queried_at": inventory.queried_at}
                for url, inventory in polled.items()
            ]
            entries.append(encode({"nodes": nodes}))
        if self._settings.advertise_runners:
            entries += [entry_json(address, records) for address, records in runners.items()]
        body = b"[%b]" % b",".join(entries)
        if len(body) > MAX_BODY >= len(self._body):
            log.warning("discovery: the listing is now over 8 MiB, so other collectors refuse it")
        self._body = body
