"""Matches each request to a route, and forwards it."""

import re
from collections.abc import Awaitable
from functools import partial

from aiohttp import web

from ce_gateway.addresses.destination import Purpose
from ce_gateway.addresses.hosts import host_name
from ce_gateway.addresses.paths import split_target, strip_prefix
from ce_gateway.addresses.target import Target
from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.flow import Kind
from ce_gateway.gateway import Config, Gateway
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.proxy.destinations import reaches, resolve
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.headers import SESSION_TOKEN
from ce_gateway.proxy.sides import ClientSide
from ce_gateway.reloading.reloader import Commit
from ce_gateway.settings import Address
from ce_gateway.settings.core import EdgeRoute, EdgeSettings

_CALLBACK = re.compile(r".*/runner/[^/]+/session/[^/]+/(?:channels|proxy|stop)")
_TRICKLE = "/ai/trickle/"


class _Route:
    def __init__(self, settings: EdgeRoute) -> None:
        self.host = settings.host
        self.prefix = settings.prefix
        self.kind: Kind = "edge"
        self.own = False
        target = partial(Target, settings.upstream, Purpose("edge"), (), settings.preserve_host)
        self.target = target()
        self.trickle_target = target(long_polls=True)

    def serves(self, host: str) -> bool:
        name = host_name(host)
        return (
            name.endswith(self.host[1:]) if self.host[0] == "*" else name == self.host.strip("[]")
        )

    async def forward(self, exchange: Exchange) -> None:
        long_poll = _TRICKLE in exchange.request.path.partition("?")[0]
        response = await exchange.ask(self.trickle_target if long_poll else self.target)
        await exchange.relay(response)


class Edge:
    def __init__(self, gateway: Gateway, settings: EdgeSettings) -> None:
        self._gateway = gateway
        self._router = gateway.router("edge")
        self._operation = self._router.operation("edge")
        self._front = gateway.front(self._router, ignored=["Signer-Auth-Id"])
        self._routes: list[_Route] = []
        gateway.bind("edge", settings)
        gateway.serve("edge", self._route, self._router)
        gateway.before_serving(self._start)
        gateway.reloads(("edge.routes",), self._prepare)

    async def _start(self) -> None:
        (await self._prepare(self._gateway.config, self._gateway.hooks))()

    async def _prepare(self, config: Config, hooks: Hooks) -> Commit:
        assert config.core.edge is not None
        # A route for the request's host beats any without one; then the longest prefix wins.
        routes = sorted(
            map(_Route, config.core.edge.routes),
            key=lambda each: (not each.host, "*" in each.host, -len(each.host), -len(each.prefix)),
        )
        for route in routes:
            for name, address in self._gateway.addresses.items():
                if not await _leads_to(route.target, address):
                    continue
                if name == "edge":
                    raise ConfigError(f'edge.routes: "{route.prefix}/" leads to the edge itself')
                route.own = True
                route.kind = "relay" if name == "orchestrator" else "edge"
        return partial(setattr, self, "_routes", routes)

    def _route(self, client: ClientSide) -> Awaitable[web.StreamResponse]:
        whole, query = split_target(client.target)
        headers = client.headers
        route, path = self._match(headers.get("Host", ""), whole)
        if not path and not route.target.path:
            path = "/"
        exchange = self._front.begin(client, route.kind, route.prefix, path + query)
        if exchange.has_special_headers and SESSION_TOKEN in headers and _CALLBACK.fullmatch(path):
            # Here it is a runner's credential, which the orchestrator behind us checks.
            exchange.request.headers[SESSION_TOKEN] = headers[SESSION_TOKEN]
        # Payments and callbacks pass through here to sessions that a drain is waiting for.
        exchange.awaited = not route.own and _TRICKLE not in path
        return self._front.serve(exchange, self._operation, route.forward)

    def _match(self, host: str, path: str) -> tuple[_Route, str]:
        for route in self._routes:
            rest = strip_prefix(path, route.prefix)
            if rest is not None and (not route.host or route.serves(host)):
                return route, rest
        raise Refusal(404, "no such route", reason="no_route")


async def _leads_to(target: Target, listener: Address) -> bool:
    if target.socket or target.port != listener.port:
        return False
    try:
        bound = {(ip, listener.port) for ip in await resolve(*listener)}
        dialled = await resolve(target.host, target.port)
    except OSError:
        return False
    return any(reaches(ip, target.port, bound) for ip in dialled)
