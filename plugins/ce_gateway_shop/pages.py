"""Serves the shop's files, and only on the shop's host if it has one of its own."""

import logging
from pathlib import Path

from aiohttp import web
from yarl import URL

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.routing import json_response
from ce_gateway_shop.settings import ShopSettings, host_of
from ce_gateway_widgets import Files

log = logging.getLogger(__name__)


class ShopPages:
    """The shop's routes on the orchestrator's listener."""

    def __init__(self, gateway: Gateway, settings: ShopSettings) -> None:
        orchestrator = gateway.orchestrator
        assert orchestrator is not None
        self._settings = settings
        self._files = Files(Path(__file__).with_name("static"))
        api, ours = orchestrator.service_url, gateway.config.core.orchestrator
        if origin := settings.url or (ours and ours.api_origin_url):
            api = str(URL(origin).with_path(URL(api).raw_path, encoded=True)).rstrip("/")
        self._url = f"{api}/shop/"
        orchestrator.open_shop(self._url, has_own_host=settings.url is not None)
        for path in ("/", "/shop"):
            orchestrator.routes.add("GET", path, self.to_shop)
        orchestrator.routes.add("GET", "/shop/seller.json", self.seller)
        Files.route(orchestrator.routes, "/shop", self.shop)
        # In two parts, since the log cuts a whole URL down to its origin.
        log.info("the shop is on %s, at %s", URL(self._url).origin(), URL(self._url).raw_path)

    async def to_shop(self, request: web.BaseRequest) -> web.Response:
        return web.Response(status=303, headers={"Location": self._url})

    async def seller(self, request: web.BaseRequest) -> web.Response:
        about = self._settings.model_dump(include={"name", "contact", "terms_url"})
        return json_response(about, headers={"Cache-Control": "no-cache"})

    async def shop(self, request: web.BaseRequest, **file: str) -> web.Response:
        if self._is_on_our_host(request):
            return self._files.answer(request, **file)
        if file:
            raise Refusal(404, f"the shop is at {self._url}", reason="no_route")
        return await self.to_shop(request)

    def _is_on_our_host(self, request: web.BaseRequest) -> bool:
        try:
            asked = host_of(f"http://{request.headers.get('Host', '')}")
        except ValueError:
            return False
        return self._settings.url is None or asked == host_of(self._settings.url)
