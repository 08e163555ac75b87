"""Sends each request on the orchestrator's listener to its route."""

import logging
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from aiohttp import web

from ce_gateway.errors import Refusal
from ce_gateway.orchestrator.callbacks import Callbacks
from ce_gateway.orchestrator.calls import Calls
from ce_gateway.orchestrator.channels import Channels
from ce_gateway.orchestrator.control import Control
from ce_gateway.orchestrator.state import State
from ce_gateway.orchestrator.statuses import STATUSES
from ce_gateway.orchestrator.urls import Urls
from ce_gateway.payments import Terms
from ce_gateway.proxy.paths import split_target, strip_prefix
from ce_gateway.runners.static import SIDECAR_ID
from ce_gateway.sections import OrchestratorSettings

if TYPE_CHECKING:
    from ce_gateway.gateway import Gateway

log = logging.getLogger(__name__)

_ROUTE_WORDS = frozenset({"apps", "ai", "discovery", "refresh-payment", "runner", "runners"})


class Orchestrator:
    """Plugins may use `routes`, `service_url`, `withhold` and `terms`."""

    def __init__(self, gateway: "Gateway", settings: OrchestratorSettings) -> None:
        self.routes = gateway.router("orchestrator", errors=STATUSES)
        self.url = gateway.listen("orchestrator", settings, self._handle, self.routes)
        self._sidecar = gateway.config.core.sidecar is not None
        self._urls = Urls(settings, self.url, self._sidecar)
        self.service_url = self._urls.public
        if settings.service_url is None and settings.listen.host in ("0.0.0.0", "::"):
            log.warning("orchestrator.service_url is unset, so clients are sent to %s", self.url)
        self.state = State(gateway, settings, self._urls)
        self._front = gateway.front(self.routes)
        self._calls = Calls(self.state, self._front, self.routes)
        self._channels = Channels(self.state, self._front, self.routes)
        self._refused = self.routes.operation("refused")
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

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._route(request)
        except ConnectionError:
            raise
        except Exception as error:
            response = self.routes.refuse(error)
            self._refused.record(request.method, response.status, 0)
            return response

    def _route(self, request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        whole, query = split_target(request.raw_path)
        calls, template = self._calls, self._urls.template
        found = template.match(request.headers.get("Host", ""), whole) if template else None
        if found and template and (template.in_host or not self._is_route(whole)):
            return calls.generated_proxy(request, found[0], *_split(whole, found[1], query))

        for base in self._urls.bases:
            if (path := strip_prefix(whole, base)) is not None:
                break
        else:
            if whole in self._at_root:
                return self.routes(request, whole)
            if self._sidecar:
                return calls.single_shot(request, SIDECAR_ID, "", whole + query)
            raise Refusal(404, "no such route", reason="no_route")

        match path.split("/", 6)[1:]:
            case ["apps", runner, "session", session, "app", *_]:
                rest = path[19 + len(runner) + len(session) :]
                return calls.session_call(request, runner, session, *_split(whole, rest, query))
            case ["apps", runner, "app", *_]:
                rest = path[10 + len(runner) :]
                return calls.single_shot(request, runner, *_split(whole, rest, query))
            case ["apps", runner, "session"]:
                if request.method != "POST":
                    raise Refusal(405, "use POST", reason="wrong_method", headers={"Allow": "POST"})
                return calls.reserve(request, runner)
            case ["ai", "trickle", _, *_]:
                return self._channels.serve(request, path.removeprefix("/ai/trickle"))
            case ["run" | "proxy" as word, proxy, *_]:
                rest = path[2 + len(word) + len(proxy) :]
                return calls.generated_proxy(request, proxy, *_split(whole, rest, query))
        return self.routes(request, path)

    def _is_route(self, whole: str) -> bool:
        """A template such as `/{proxy}` on our own host must not hide the API."""
        paths = (strip_prefix(whole, base) for base in self._urls.bases)
        return any(path and path.split("/")[1] in _ROUTE_WORDS for path in paths)


def _split(whole: str, rest: str, query: str) -> tuple[str, str]:
    """The stripped prefix, and the app's path and query."""
    return whole[: len(whole) - len(rest)], (rest or "/") + query
