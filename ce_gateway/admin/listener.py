"""The routes that need no login, and the way to those that do."""

import asyncio
from functools import partial
from importlib.metadata import version

from aiohttp import web

from ce_gateway.admin.access import Access
from ce_gateway.admin.accounts import AccountRoutes
from ce_gateway.admin.attention import concerns
from ce_gateway.admin.blocks import BlockRoutes
from ce_gateway.admin.flows import FlowRoutes
from ce_gateway.admin.plugins import PluginRoutes
from ce_gateway.admin.traffic import STEP_SECONDS, TrafficRoutes
from ce_gateway.gateway import Gateway
from ce_gateway.routing import json_response, pages
from ce_gateway.routing.listing import LISTING, Listing
from ce_gateway.runtime.logs import without_secrets
from ce_gateway.settings.core import AdminSettings

LAG_PROBE_SECONDS = 0.1


class Admin:
    def __init__(self, gateway: Gateway, settings: AdminSettings) -> None:
        self._gateway = gateway
        self._version = version("ce-gateway")
        router = gateway.router("admin", limit=64)
        for route in (self.healthz, self.readyz, self.metrics, self.status):
            router.add("GET", f"/{route.__name__}", route)
        gateway.admin_pages = self._open_routes = router
        self._access = Access(gateway.config.core)
        gateway.reloads((), lambda new, _: partial(setattr, self, "_access", Access(new.core)))
        gateway.admin_api = self._api = gateway.router("admin", limit=64)
        AccountRoutes(gateway, self._api)
        BlockRoutes(gateway, self._api)
        PluginRoutes(gateway, self._api)
        FlowRoutes(gateway, self._api)
        self._api.add("GET", "/api/attention", self.attention)
        traffic = TrafficRoutes(gateway, self._failing, self._api)
        gateway.every(STEP_SECONDS, traffic.note_step, delay=True)
        gateway.listen("admin", settings, self._route, router)
        metrics = gateway.metrics
        metrics.gauge("build_info", "Always 1.", ("version",)).labels(self._version).value = 1
        self._ready = metrics.gauge("ready", "1 while a dependency works.", ("dependency",))
        self._streams = metrics.gauge("open_streams", "Requests on the data path.").labels()
        self._lag = metrics.histogram("event_loop_lag_seconds", "How late timers fire.").labels()
        metrics.on_scrape(self._refresh)
        gateway.spawn(self._watch_lag)

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        self._access.require_own_origin(request)
        if not request.rel_url.raw_path.startswith("/api/"):
            return await self._open_routes(request)
        self._access.require_token(request)
        response = await self._api(request)
        if not response.prepared:
            response.headers["Cache-Control"] = "no-store"
        return response

    async def healthz(self, request: web.BaseRequest) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(self, request: web.BaseRequest) -> web.Response:
        is_ready = not any(self._gateway.faults().values())
        body = {"ready": is_ready, "failing": self._failing()}
        return json_response(body, 200 if is_ready else 503)

    async def metrics(self, request: web.BaseRequest) -> web.Response:
        await self._gateway.backlog.catch_up()  # A charge is counted once it is stored.
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=await self._gateway.metrics.render(), headers=headers)

    async def status(self, request: web.BaseRequest) -> web.Response:
        gateway = self._gateway
        status: dict[str, object] = {
            "version": self._version,
            "listeners": gateway.urls,
            "ready": not any(gateway.faults().values()),
            "failing": self._failing(),
        }
        status["attention"] = len(await concerns(gateway))
        for fields in await gateway.hooks.status_fields.each():
            status.update(fields or {})
        return json_response(status)

    async def attention(self, request: web.BaseRequest) -> web.Response:
        pages.require_known(request, *LISTING)
        listing = Listing(request, self._gateway.payers.name_if_able)
        return json_response(await listing.page("attention", await concerns(self._gateway)))

    def _failing(self) -> dict[str, str]:
        failing = {name: fault for name, fault in self._gateway.faults().items() if fault}
        down = self._gateway.apps_down().items()
        return failing | {f"app {name}": without_secrets(why) for name, why in down}

    def _refresh(self) -> None:
        self._streams.value = self._gateway.proxy.streams
        for name, fault in self._gateway.faults().items():
            self._ready.labels(name).value = not fault

    async def _watch_lag(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            due = loop.time() + LAG_PROBE_SECONDS
            await asyncio.sleep(LAG_PROBE_SECONDS)
            self._lag.observe(max(loop.time() - due, 0))
