"""Which runners to try, and in what order."""

import asyncio
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any
from urllib.parse import urlencode

from pydantic import TypeAdapter

from ce_gateway import Refusal
from ce_gateway.forwarding import Purpose, Target
from ce_gateway.gateway import Gateway
from ce_gateway.settings import Address, Grants, base_url, http_url
from ce_gateway_payer.answers import Answer, base_of, call, origin
from ce_gateway_payer.settings import PaySettings
from ce_gateway_payer.spending.budget import Unsuitable
from ce_gateway_payer.wallet import Wallet

FRESH_SECONDS = 10
SHUN_SECONDS = 10
MAX_TRIES = 32
MAX_LISTING = 16 << 20


class RemoteRunner:
    """A seller's runner.

    `record` is its discovery record, if there is one. Raises ValueError for a bad URL.
    """

    def __init__(self, url: str, purpose: Purpose, record: Mapping[str, Any]) -> None:
        self.url = base_url(url)
        self.origin = origin(self.url)
        self.target = Target(self.url, purpose, long_polls=True)
        self.persistent = bool(re.search(r"/apps/[^/]+/session$", self.url))
        self.app = str(record.get("app", ""))
        self.full = record.get("capacity_available") == 0
        self.record = record
        #: Whether it lists a price on any rail, so that a request with no proof stops short.
        self.priced = any(isinstance(part, dict) and "price" in part for part in record.values())

    def own(self, url: object, name: str) -> str:
        """A URL that this runner gave us, if it stays at the runner's origin."""
        try:
            checked = base_url(url if isinstance(url, str) else "")
            elsewhere = origin(checked)
        except ValueError as error:
            raise Unsuitable(502, f"the runner's {name} {error}", reason="bad_challenge") from None
        if elsewhere != self.origin:
            text = f"the runner at {self.origin} has its {name} at {elsewhere}"
            advice = "only its own origin is paid, so use the URL that discovery lists"
            raise Unsuitable(502, f"{text}; {advice}", reason="foreign_origin")
        return checked


class TopUpTarget(RemoteRunner):
    """A seller's `/top-up`. It shares the balance of `runner`, and has terms of its own.

    `worth` is the credit that it buys, in the wallet's unit, if that is one of dollars.
    """

    def __init__(self, runner: RemoteRunner, worth: int | None) -> None:
        url = f"{base_of(runner.url)}/apps/top-up/app"
        super().__init__(url, runner.target.purpose, {"app": "top-up"})
        self.worth = worth


def records(listing: Answer) -> Iterator[dict[str, Any]]:
    for entry in entries if isinstance(entries := listing.json, list) else ():
        listed = entry.get("runners") if isinstance(entry, dict) else None
        for record in listed if isinstance(listed, list) else ():
            if isinstance(record, dict) and isinstance(record.get("url"), str):
                yield record


def purpose_of(settings: PaySettings) -> Purpose:
    if settings.discovery is None:
        return Purpose("runner")
    return Purpose("runner", "--grant", (*settings.grants, *_own_grants(settings.discovery)))


class Runners:
    """The runner of `--url`, or those that discovery lists."""

    def __init__(self, gateway: Gateway, settings: PaySettings, wallet: Wallet) -> None:
        self._app = settings.app
        self._known: list[RemoteRunner] = []
        self._fresh_until = 0.0
        self._shunned: dict[str, float] = {}
        #: The URL of the runner that last answered for a job of ours.
        self.polled = ""
        self._fetching = asyncio.Lock()
        self._purpose = purpose_of(settings)
        if (url := settings.discovery) is None:
            self._known = [RemoteRunner(settings.url or "", self._purpose, {})]
            return
        route, self._headers = wallet.discovery(url)
        if not url.endswith(("/discovery", "/discover-orchestrators")):
            url += route
        self._url = f"{url}?{urlencode({'app': settings.app})}"
        self._http = gateway.client()

    async def candidates(self, may_poll: bool = False) -> list[RemoteRunner]:
        """In the order listed, but with those that are full or failed lately at the end."""
        # While one request fetches, the others go by the last listing.
        if self._app is not None and not (self._known and self._fetching.locked()):
            async with self._fetching:
                if monotonic() >= self._fresh_until:
                    await self._fetch()
        if not self._known:
            raise Refusal(503, f'discovery lists no runner of "{self._app}"', reason="no_runner")
        now = monotonic()
        shunned = self._shunned
        runners = sorted(self._known, key=lambda r: (shunned.get(r.url, 0) > now, r.full))
        if may_poll:  # A file's name may be ours on several runners, and means the last job read.
            runners.sort(key=lambda runner: runner.url != self.polled)
        return runners[:MAX_TRIES]

    def shun(self, runner: RemoteRunner) -> None:
        self._shunned[runner.url] = monotonic() + SHUN_SECONDS
        self._fresh_until = min(self._fresh_until, monotonic() + 1)

    async def _fetch(self) -> None:
        try:
            listing = await call(
                self._http, "GET", self._url, headers=self._headers, limit=MAX_LISTING
            )
            if listing.status != 200 or not isinstance(listing.json, list):
                text = f"{self._url} is not a list of runners ({listing.error})"
                raise Refusal(502, text, reason="bad_discovery")
        except Refusal:
            if not self._known:
                raise
        else:
            found = {}
            for record in records(listing):
                if record.get("app") == self._app:
                    with suppress(ValueError):
                        found[record["url"]] = RemoteRunner(record["url"], self._purpose, record)
            self._known = list(found.values())
        now = monotonic()
        self._fresh_until = now + (FRESH_SECONDS if self._known else 0.25)
        self._shunned = {url: until for url, until in self._shunned.items() if until > now}


def _own_grants(discovery: str) -> Grants:
    """The user named this machine, so it may list runners on itself."""
    host = http_url(discovery).raw_host or ""
    hosts = ["127.0.0.0/8", "::1"] if Address(host, 0).is_loopback else [host]
    try:
        return TypeAdapter(Grants).validate_python(hosts)
    except ValueError:
        return ()
