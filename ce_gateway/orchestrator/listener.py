"""Sends each request on the orchestrator's listener to its route."""

import re
from collections.abc import Awaitable

from aiohttp import web

from ce_gateway.addresses.hosts import host_name, same_authority
from ce_gateway.addresses.paths import split_target, strip_prefix
from ce_gateway.calls.routed import RoutedCall
from ce_gateway.errors import Refusal
from ce_gateway.flow import Response
from ce_gateway.livepeer.routes import CallRoutes
from ce_gateway.livepeer.sessions import Sessions
from ce_gateway.livepeer.trickle.routes import TrickleRoutes
from ce_gateway.proxy.cors import Cors, is_preflight
from ce_gateway.proxy.sides import SENT, ClientSide
from ce_gateway.routing import Router

#: The first segment of each of the gateway's own routes.
_ROUTE_WORDS = {
    *("ai", "apps", "discovery", "healthz", "refresh-payment", "runner", "runners"),
    *("account", "balance", "charges", "keys", "prices", "statement.csv", "usage"),
    *("checkout", "shop", "stripe", "top-up"),
}


class Dispatch:
    def __init__(
        self, routes: Router, sessions: Sessions, trickle: TrickleRoutes, cors: Cors
    ) -> None:
        self._urls = urls = sessions.urls
        self._calls, self._fleet = sessions.calls, sessions.calls.fleet
        self._routes, self._trickle, self._cors = routes, trickle, cors
        self.call_routes = CallRoutes(routes, sessions)
        #: A host on which only the gateway's own routes answer, so that no app's page runs there.
        self.shop_host = ""
        self._root_call = routes.operation("single_shot_call")
        # The base is matched atomically, so that the longer one is removed even if it then fails.
        bases = "|".join(f"{re.escape(base)}(?=/)" for base in urls.bases)
        self._call_route = re.compile(
            rf"((?>{bases})/(?:apps/([^/]+)/(?:session/([^/]+)/|)app|(?:run|proxy)/([^/]+)))(/.*|)"
        ).fullmatch
        # The SDK drops the base path from the first, and an app's own clients do not know it.
        self._at_root = ("/refresh-payment", "/discovery" if urls.has_root_apps else "/healthz")
        ours = ("/",) if urls.template else (*urls.bases, *self._at_root)
        # A plain path: one that needs no decoding, and has no "..".
        self._is_surely_an_apps = re.compile(
            rf"(?!{'|'.join(map(re.escape, ours))})/(?![^?]*\.\.)[a-zA-Z0-9_./-]*(?:\?|\Z)"
        ).match

    def route(self, client: ClientSide) -> Awaitable[web.StreamResponse]:
        if self.shop_host and host_name(client.headers.get("Host", "")) == self.shop_host:
            return self._on_shop_host(client)
        if self._is_surely_an_apps(client.target):
            return self._to_app(client, client.target)
        if client.target == "*" and client.method == "OPTIONS" and self._urls.has_root_apps:
            return self._to_app(client, "*")
        whole, query = split_target(client.target)
        calls = self.call_routes
        if (template := self._urls.template) is not None:
            found = template.match(client.headers.get("Host", ""), whole)
            if found and (template.in_host or not self._is_route(whole)):
                prefix = whole[: len(whole) - len(found[1])]
                return calls.generated_proxy(client, found[0], prefix, (found[1] or "/") + query)

        call = self._call_route(whole)
        if call is not None:
            if self._urls.api_host and not call[4]:
                self._require_api_host(client)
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
            return self._other_route(client, whole)
        return self._to_app(client, whole + query)

    def _to_app(self, client: ClientSide, target: str) -> Awaitable[web.StreamResponse]:
        apps, front = self._fleet.apps, self._calls.front
        try:
            app = apps.only or apps.match(client.headers.get("Host", ""), target.partition("?")[0])
        except Refusal:
            if not front.leads_to_shop(client):
                raise
            return _answer(client, Response.make(303, b"", front.to_shop))
        flow = front.begin(client, "call", "", target)
        flow.app, flow.runner = app.name, app.face
        call = RoutedCall(self._calls, app=app)
        has_choice = self._fleet.has_choice and flow.hooks.choose_model.implementations
        return front.serve(flow, self._root_call, call.run_by_model if has_choice else call.run)

    def _on_shop_host(self, client: ClientSide) -> Awaitable[web.StreamResponse]:
        whole, _ = split_target(client.target)
        paths = (strip_prefix(whole, base) for base in self._urls.bases)
        return self._routes(client.request(), next(filter(None, paths), whole))

    def _other_route(self, client: ClientSide, path: str) -> Awaitable[web.StreamResponse]:
        if self._urls.api_host and path != "/healthz" and not path.startswith("/ai/trickle/"):
            self._require_api_host(client)
        if "Origin" in client.headers:
            allowed = self._cors.screen(client)
            if is_preflight(client):
                return _answer(client, allowed or Response.make(204))
        match path.split("/", 4)[1:]:
            case ["apps", runner, "session"]:
                if client.method != "POST":
                    raise Refusal(405, "use POST", reason="wrong_method", headers={"Allow": "POST"})
                return self.call_routes.reserve(client, runner)
            case ["ai", "trickle", _, *_]:
                return self._trickle.serve(client, path.removeprefix("/ai/trickle"))
        return self._routes(client.request(), path)

    def _require_api_host(self, client: ClientSide) -> None:
        """Generated proxies' pages, on other hosts, must not reach the API as their own origin."""
        host = client.headers.get("Host", "")
        if not any(same_authority(host, ours) for ours in self._urls.api_host):
            raise Refusal(404, "no such route", reason="no_route")

    def _is_route(self, whole: str) -> bool:
        """A template such as `/{proxy}` on our own host must not hide the API."""
        paths = (strip_prefix(whole, base) for base in self._urls.bases)
        return any(path and path.split("/")[1] in _ROUTE_WORDS for path in paths)


async def _answer(client: ClientSide, response: Response) -> web.StreamResponse:
    client.whole(response, b"", 0)
    return SENT
