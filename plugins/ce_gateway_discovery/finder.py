"""The signer's `GET /discover-orchestrators`, and the webhook that may supply its sources."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import msgspec
from aiohttp import web

from ce_gateway import Refusal
from ce_gateway.forwarding import Purpose
from ce_gateway.gateway import Gateway
from ce_gateway.settings import http_url
from ce_gateway_discovery.collector import Collector
from ce_gateway_discovery.records import Inventory, Record, entry_json
from ce_gateway_discovery.settings import MAX_SOURCES, FinderSettings
from ce_gateway_discovery.source import FETCH_ERRORS, FIRST_RETRY, HUNGRY_RETRY, Rules, fetch

log = logging.getLogger(__name__)

WEBHOOK_TIMEOUT = 3.0
#: Requests that wait for a first poll share the listener with payments, which need the rest.
MAX_WAITING = 32
FILTERS_KEPT = 16


class Finder:
    """Make one in `startup`, and route `GET` to `discover_orchestrators`."""

    def __init__(
        self,
        gateway: Gateway,
        settings: FinderSettings,
        webhook_headers: Sequence[tuple[str, str]] = (),
    ) -> None:
        self._body: bytes | None = None
        self._runners: dict[str, list[Record]] = {}
        self._last_seen: dict[str, str] = {}
        self._filtered = lru_cache(FILTERS_KEPT)(self._filter)
        self._has_answered = False
        self._waiting = asyncio.Semaphore(MAX_WAITING)
        rules = Rules(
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

    async def discover_orchestrators(self, request: web.BaseRequest) -> web.Response:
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
        return web.Response(body=body, content_type="application/json")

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


class _Listed(msgspec.Struct):
    address: str


class SourceWebhook:
    def __init__(
        self,
        gateway: Gateway,
        collector: Collector,
        url: str,
        headers: Sequence[tuple[str, str]],
        interval: float,
    ) -> None:
        self.tried = asyncio.Event()
        self._collector = collector
        self._url = url
        self._headers = headers
        self._interval = interval
        self._http = gateway.client()
        self._failing = False
        self._has_sources = False
        self._requests = gateway.metrics.counter(
            "signer_orchestrator_webhook_requests_total", "Requests for sources.", ("outcome",)
        )
        gateway.spawn(self._follow)

    async def _follow(self) -> None:
        retry = FIRST_RETRY
        while True:
            try:
                await self._refresh()
            finally:
                self.tried.set()
            await asyncio.sleep(self._interval if self._has_sources else min(retry, self._interval))
            retry = min(retry * 2, HUNGRY_RETRY)

    async def _refresh(self) -> None:
        try:
            urls = _urls(await fetch(self._http, self._url, WEBHOOK_TIMEOUT, headers=self._headers))
        except FETCH_ERRORS as error:
            if not self._failing:
                log.warning("signer: the orchestrator webhook failed; keeping its list: %s", error)
            self._failing = True
        else:
            self._collector.follow(urls)
            self._failing, self._has_sources = False, bool(urls)
        self._requests.labels("error" if self._failing else "success").value += 1


def _urls(body: bytes) -> list[str]:
    listed = msgspec.json.decode(body, type=list[msgspec.Raw])
    if len(listed) > MAX_SOURCES:
        raise ValueError(f"it lists more than {MAX_SOURCES} sources")
    urls = []
    for raw in listed:
        with suppress(*FETCH_ERRORS):
            urls.append(str(http_url(msgspec.json.decode(raw, type=_Listed).address)))
    if listed and not urls:
        raise ValueError("none of its entries has an http(s) address")
    return list(dict.fromkeys(urls))
