"""Plugins and reloads, over the admin API."""

from aiohttp import web

from ce_gateway.errors import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.routing import Router, json_response


class PluginRoutes:
    def __init__(self, gateway: Gateway, api: Router) -> None:
        self._gateway = gateway
        api.add("GET", "/api/plugins", self.list_plugins)
        api.add("POST", "/api/reload", self.reload)

    async def list_plugins(self, request: web.BaseRequest) -> web.Response:
        gateway, plugins = self._gateway, self._gateway.config.plugins
        hooks: dict[str, dict[str, object]] = {name: {} for name in plugins.origins}
        for each in gateway.implementations():
            if each.plugin in hooks:
                hooks[each.plugin][each.hook] = each.totals
        listed = [
            {"name": name, "origin": origin, "is_file": name in plugins.files, "hooks": hooks[name]}
            for name, origin in plugins.origins.items()
        ]
        last = gateway.reloader.last
        return json_response({"plugins": listed, "last_reload": last and last._asdict()})

    async def reload(self, request: web.BaseRequest) -> web.Response:
        if (outcome := await self._gateway.reload()).error:
            raise Refusal(400, outcome.error, reason="reload_failed")
        return json_response({"changed": outcome.changed, "needs_restart": outcome.needs_restart})
