"""Sends each request on the orchestrator's listener to its route."""

import logging
import re
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from aiohttp import web

from ce_gateway.addresses.paths import split_target, strip_prefix
from ce_gateway.errors import Refusal
from ce_gateway.orchestrator.callbacks import Callbacks
from ce_gateway.orchestrator.calls import Calls
from ce_gateway.orchestrator.channels import Channels
from ce_gateway.orchestrator.control import Control
from ce_gateway.orchestrator.state import State
from ce_gateway.orchestrator.statuses import STATUSES
from ce_gateway.orchestrator.urls import Urls
from ce_gateway.payments import Terms
from ce_gateway.proxy.http1.server import Client
from ce_gateway.runners.static import SIDECAR_ID
from ce_gateway.settings.sections import OrchestratorSettings

if TYPE_CHECKING:
    from ce_gateway.gateway import Gateway

log = logging.getLogger(__name__)

_ROUTE_WORDS = frozenset({"apps", "ai", "discovery", "refresh-payment", "runner", "runners"})


class Orchestrator:
    """Plugins may use `routes`, `service_url`, `withhold` and `terms`."""

    def __init__(self, gateway: "Gateway", settings: OrchestratorSettings) -> None:
        self.routes = gateway.router("orchestrator", errors=STATUSES)
        self.url = gateway.listen_directly("orchestrator", settings, self._route, self.routes)
        self._sidecar = gateway.config.core.sidecar is not None
        self._urls = Urls(settings, self.url, self._sidecar)
        self.service_url = self._urls.public
        if settings.service_url is None and settings.listen.host in ("0.0.0.0", "::"):
            log.warning("orchestrator.service_url is unset, so clients are sent to %s", self.url)
        self.state = State(gateway, settings, self._urls)
        self._front = gateway.front(self.routes)
        self._calls = Calls(self.state, self._front, self.routes)
        self._channels = Channels(self.state, self._front, self.routes)
        # The base is matched atomically, so that the longer one is removed even if it then fails.
        bases = "|".join(f"{re.escape(base)}(?=/)" for base in self._urls.bases)
        self._call_route = re.compile(
            rf"((?>{bases})/(?:apps/([^/]+)/(?:session/([^/]+)/|)app|(?:run|proxy)/([^/]+)))(/.*|)"
        ).fullmatch
        Control(self.state, self._front, self.routes)
        Callbacks(self.state, self.routes)
        # The SDK drops the base path from the first, and a sidecar's clients do not know it.
        self._at_root = ("/refresh-payment", "/discovery")[: 1 + self._sidecar]

    def withhold(self, *headers: str) -> None:
        """Keep these request headers from apps. Hooks still see them."""
        self._front.withheld.extend(headers)

    async def terms(self, rail: str, manifest_id: str, holder: str = "") -> Terms | None:
        """The terms of an open session, or of a manifest that can still open one."""
        return await self.state.billing.terms(rail, manifest_id, holder)

    def _route(self, client: Client) -> Awaitable[web.StreamResponse]:
        whole, query = split_target(client.message.path)
        calls = self._calls
        if (template := self._urls.template) is not None:
            found = template.match(client.message.headers.get("Host", ""), whole)
            if found and (template.in_host or not self._is_route(whole)):
                prefix = whole[: len(whole) - len(found[1])]
                return calls.generated_proxy(client, found[0], prefix, (found[1] or "/") + query)

        call = self._call_route(whole)
        if call is not None:
            prefix, runner, session, proxy, rest = call.groups()
            path = (rest or "/") + query
            if session is not None:
                return calls.session_call(client, runner, session, prefix, path)
            if proxy is not None:
                return calls.generated_proxy(client, proxy, prefix, path)
            return calls.single_shot(client, runner, prefix, path)

        for base in self._urls.bases:
            if (inner := strip_prefix(whole, base)) is not None:
                return self._other_route(client, inner)
        if whole in self._at_root:
            return self.routes(client.request(), whole)
        if self._sidecar:
            return calls.single_shot(client, SIDECAR_ID, "", whole + query)
        raise Refusal(404, "no such route", reason="no_route")

    def _other_route(self, client: Client, path: str) -> Awaitable[web.StreamResponse]:
        match path.split("/", 4)[1:]:
            case ["apps", runner, "session"]:
                if client.message.method != "POST":
                    raise Refusal(405, "use POST", reason="wrong_method", headers={"Allow": "POST"})
                return self._calls.reserve(client, runner)
            case ["ai", "trickle", _, *_]:
                return self._channels.serve(client.request(), path.removeprefix("/ai/trickle"))
        return self.routes(client.request(), path)

    def _is_route(self, whole: str) -> bool:
        """A template such as `/{proxy}` on our own host must not hide the API."""
        paths = (strip_prefix(whole, base) for base in self._urls.bases)
        return any(path and path.split("/")[1] in _ROUTE_WORDS for path in paths)
