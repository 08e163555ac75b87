"""The signer's `GET /discover-orchestrators`."""

import asyncio
from collections.abc import Sequence
from functools import lru_cache

from aiohttp import web

from ce_gateway import Refusal
from ce_gateway.forwarding import Purpose
from ce_gateway.gateway import Gateway
from ce_gateway_discovery.collector import Collector
from ce_gateway_discovery.records import Inventory, Record, entry_json
from ce_gateway_discovery.sending import send_listing
from ce_gateway_discovery.settings import SignerListingSettings
from ce_gateway_discovery.source import PollingRules
from ce_gateway_discovery.webhook import SourceWebhook

#: Of requests that wait for a first poll. The others are answered at once.
MAX_WAITING = 32
FILTERS_KEPT = 16


class SignerListing:
    """The runners that a signer lists.

    Make one in `startup`, and route `GET` to `discover_orchestrators`.
    """

    def __init__(
        self,
        gateway: Gateway,
        settings: SignerListingSettings,
        webhook_headers: Sequence[tuple[str, str]] = (),
    ) -> None:
        self._body: bytes | None = None
        self._runners: dict[str, list[Record]] = {}
        self._last_seen: dict[str, str] = {}
        self._filtered = lru_cache(FILTERS_KEPT)(self._filter)
        self._has_answered = False
        self._waiting = asyncio.Semaphore(MAX_WAITING)
        rules = PollingRules(
            role="signer",
            metric_prefix="signer_discovery_",
            timeout=5,
            redirects=10,
            verbatim=False,
            interval=settings.discovery_refresh_interval,
            max_failures=settings.discovery_max_failed_refreshes,
            max_age=settings.discovery_max_age,
            accept_undated=settings.discovery_accept_undated,
        )
        urls = [f"{base}/discovery" for base in settings.orchestrators]
        purpose = Purpose("discovery", "signer.discovery_grants", settings.discovery_grants)
        self._collector = Collector(gateway, rules, purpose, urls, self._publish)
        self._webhook = None
        if secret := settings.orchestrator_webhook:
            interval = settings.orchestrator_webhook_refresh_interval
            self._webhook = SourceWebhook(
                gateway, self._collector, secret.get_secret_value(), webhook_headers, interval
            )

    async def discover_orchestrators(self, request: web.BaseRequest) -> web.StreamResponse:
        if not self._has_answered and not self._waiting.locked():
            async with self._waiting:
                if self._webhook:
                    await self._webhook.tried.wait()
                await self._collector.poll_until_one_answers()
        if (body := self._body) is None:
            raise Refusal(503, "no discovery source is available; try again", reason="no_sources")
        apps, gpus = (
            frozenset(value.strip() for value in request.query.getall(name, ())) - {""}
            for name in ("app", "gpu")
        )
        if apps or gpus:
            body = self._filtered(apps, gpus)
        return await send_listing(request, body)

    def _filter(self, apps: frozenset[str], gpus: frozenset[str]) -> bytes:
        return self._encoded(
            {
                address: [
                    record
                    for record in records
                    if (not apps or record.app in apps) and (not gpus or record.gpu in gpus)
                ]
                for address, records in self._runners.items()
            }
        )

    def _publish(self, inventories: dict[str, Inventory], runners: dict[str, list[Record]]) -> None:
        self._last_seen = {
            address: inventory.queried_at
            for inventory in reversed(inventories.values())
            for address, _ in inventory.entries
        }
        self._runners = runners
        self._filtered.cache_clear()
        self._body = self._encoded(runners) if inventories else None
        self._has_answered |= bool(inventories)

    def _encoded(self, runners: dict[str, list[Record]]) -> bytes:
        return b"[%b]" % b",".join(
            entry_json(address, records, last_seen=self._last_seen[address])
            for address, records in runners.items()
            if records
        )
