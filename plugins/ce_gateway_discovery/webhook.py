"""The webhook that supplies a collector's sources."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from ce_gateway.gateway import Gateway
from ce_gateway.settings import http_url
from ce_gateway_discovery.collector import Collector
from ce_gateway_discovery.fetch import FETCH_ERRORS, fetch
from ce_gateway_discovery.settings import MAX_SOURCES
from ce_gateway_discovery.source import FIRST_RETRY, MAX_RETRY_WHILE_EMPTY

log = logging.getLogger(__name__)

TIMEOUT = 3.0


class _Listed(msgspec.Struct):
    address: str


class SourceWebhook:
    """The operator's webhook, which is polled for the list of sources."""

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
            retry = min(retry * 2, MAX_RETRY_WHILE_EMPTY)

    async def _refresh(self) -> None:
        try:
            urls = _urls(await fetch(self._http, self._url, TIMEOUT, headers=self._headers))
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
