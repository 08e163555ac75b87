"""Polls sources, merges what they list, and hands each new result to a role to encode."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial

from ce_gateway import Refusal
from ce_gateway.forwarding import Purpose
from ce_gateway.gateway import Gateway
from ce_gateway.routing import encode_json, shielded
from ce_gateway_discovery.fetch import fetch
from ce_gateway_discovery.parsing import read_inventory
from ce_gateway_discovery.records import SECOND, Inventory, Record, decode, merge
from ce_gateway_discovery.source import PollingRules, Source

log = logging.getLogger(__name__)

#: Merging may take one part in this many of the loop's time; arrivals meanwhile share a merge.
MERGE_SHARE = 20
MAX_MERGE_PAUSE = 0.25
#: How the name of a source begins if it is a plugin, and so has no URL.
PLUGIN = "plugin "

#: Gets each usable source's inventory by URL, and the runners to publish by address.
Publish = Callable[[dict[str, Inventory], dict[str, list[Record]]], None]


class Collector:
    """One role's sources, and the merged list of their runners."""

    def __init__(
        self,
        gateway: Gateway,
        rules: PollingRules,
        purpose: Purpose,
        urls: Sequence[str],
        publish: Publish,
    ) -> None:
        self._gateway = gateway
        self._rules = rules
        self._publish = publish
        self._http = gateway.client(purpose)
        self._first_urls = urls
        self._plugins: dict[str, Callable[[str], Awaitable[object]]] = {}
        self._sources: dict[str, Source] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._merging = asyncio.Lock()
        self._expires: float | None = None
        self._edited: dict[str, tuple[list[Record], list[Record]]] = {}
        gateway.metrics.gauge(f"{rules.metric_prefix}up", "Always 1.").labels().value = 1
        self._listed = gateway.metrics.gauge(
            f"{rules.metric_prefix}runners", "Runners on offer, after merging."
        ).labels()
        gateway.spawn(self._run)
        gateway.on_close(self._close)

    def follow(self, urls: Sequence[str]) -> None:
        """Make these the sources. One that stays keeps its inventory and its index."""
        urls = [*urls, *self._plugins]
        for url in self._sources.keys() - set(urls):
            self._followers.pop(url).cancel()
            self._sources.pop(url).close()
        taken = {source.index for source in self._sources.values()}
        free = (index for index in itertools.count() if index not in taken)
        for url in urls:
            if url not in self._sources:
                self._sources[url] = source = Source(
                    url,
                    next(free),
                    self._rules,
                    partial(self._ask if url in self._plugins else self._fetch, url),
                    self._gateway.metrics,
                    self._changed.set,
                )
                self._followers[url] = asyncio.create_task(
                    source.follow(self._lists_nothing), context=Context()
                )
        self._sources = {url: self._sources[url] for url in urls}
        self._changed.set()

    async def poll_until_one_answers(self) -> None:
        polls = {source.poll() for source in self._sources.values()}
        while polls and not any(source.inventory for source in self._sources.values()):
            _, polls = await asyncio.wait(polls, return_when=asyncio.FIRST_COMPLETED)
        # A merge that stopped with its client would lose the change that it had taken up.
        await shielded(self._merge())

    async def _fetch(self, url: str) -> Inventory:
        rules = self._rules
        body = await fetch(self._http, url, rules.timeout, rules.redirects)
        return read_inventory(body, time.time(), rules.verbatim, rules.accept_undated)

    async def _ask(self, name: str) -> Inventory:
        try:
            body = encode_json(await self._plugins[name](self._rules.role) or [])
        except (Refusal, TypeError) as error:
            raise ValueError(str(error)) from None
        return read_inventory(body, time.time(), self._rules.verbatim, accept_undated=True)

    def _lists_nothing(self) -> bool:
        held = (source.inventory for source in self._sources.values())
        return not any(inventory and inventory.size for inventory in held)

    async def _run(self) -> None:
        listers = self._gateway.hooks.list_orchestrators.implementations
        self._plugins = {
            f"{PLUGIN}{n} ({each.plugin})": each.call for n, each in enumerate(listers)
        }
        self.follow(self._first_urls or [url for url in self._sources if url not in self._plugins])
        while True:
            began = time.thread_time()
            await self._merge()
            await asyncio.sleep(min((time.thread_time() - began) * MERGE_SHARE, MAX_MERGE_PAUSE))
            # Bounded, since a request may have merged meanwhile and brought the expiry forward.
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._changed.wait()

    async def _merge(self) -> None:
        async with self._merging:
            now = time.time()
            lifetime = self._rules.lifetime
            if not self._changed.is_set() and (self._expires is None or now < self._expires):
                return
            self._changed.clear()
            inventories = {url: s.inventory for url, s in self._sources.items() if s.inventory}
            merged = merge(inventories.values(), int((now - lifetime) * SECOND))
            oldest = min((r.observed for records in merged.values() for r in records), default=None)
            self._expires = None if oldest is None else oldest / SECOND + lifetime
            if self._gateway.hooks.discover.implementations:
                merged = await self._through_plugins(merged)
            self._listed.value = sum(map(len, merged.values()))
            self._publish(inventories, {address: rs for address, rs in merged.items() if rs})

    async def _through_plugins(self, merged: dict[str, list[Record]]) -> dict[str, list[Record]]:
        """Plugins see an address again only when its records have changed."""
        edited = {}
        for address, records in merged.items():
            last = self._edited.get(address)
            if last is None or last[0] != records:
                last = records, await self._edit(address, records)
            edited[address] = last
        self._edited = edited
        return {address: records for address, (_, records) in edited.items()}

    async def _edit(self, address: str, records: list[Record]) -> list[Record]:
        """A plugin that fails may have been a filter, so the address then lists nothing."""
        runners = [decode(record.json) for record in records]
        role = self._rules.role
        try:
            for plugin in self._gateway.hooks.discover.implementations:
                result = await plugin.call(runners, address, role)
                runners = runners if result is None else list(result)
            return [Record.of(fields, 0) for fields in runners]
        except Refusal:
            return []
        except Exception:
            log.exception("a discover hook must leave JSON records, each with a url and an app")
            return []

    async def _close(self) -> None:
        followers = list(self._followers.values())
        self._plugins = {}
        self.follow(())
        await asyncio.gather(*followers, return_exceptions=True)
