"""Matches each request to a route, and forwards it."""

import re
from collections.abc import Awaitable
from functools import partial

from aiohttp import web
from yarl import URL

from ce_gateway.addresses.destination import Purpose
from ce_gateway.addresses.paths import split_target, strip_prefix
from ce_gateway.addresses.target import Target
from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.flow import Kind
from ce_gateway.gateway import Gateway
from ce_gateway.proxy.destinations import reaches, resolve
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.headers import SESSION_TOKEN
from ce_gateway.proxy.sides import ClientSide
from ce_gateway.settings import Address
from ce_gateway.settings.core import EdgeRoute, EdgeSettings

_CALLBACK = re.compile(r".*/runner/[^/]+/session/[^/]+/(?:channels|proxy|stop)")
_TRICKLE = "/ai/trickle/"
_PORT = re.compile(r"\.?(?::\d*)?$")


class _Route:
    def __init__(self, settings: EdgeRoute) -> None:
        self.host = settings.host
        self.prefix = settings.prefix
        self.kind: Kind = "edge"
        self.own = False
        target = partial(Target, settings.upstream, Purpose("edge"), (), settings.preserve_host)
        self.target = target()
        self.trickle_target = target(patient=True)
        self._origin = URL(settings.upstream).origin()

    def serves(self, host: str) -> bool:
        name = _PORT.sub("", host.lower())
        return name.endswith(self.host[1:]) if self.host[0] == "*" else name == self.host

    async def forward(self, exchange: Exchange) -> None:
        long_poll = _TRICKLE in exchange.flow.request.path.partition("?")[0]
        response = await exchange.ask(self.trickle_target if long_poll else self.target)
        if (location := response.headers.get("Location")) is not None:
            prefix, host = exchange.flow.prefix, exchange.origin.host
            response.headers["Location"] = self._outside(location, prefix, host)
        await exchange.relay(response)

    def _outside(self, location: str, prefix: str, host: str) -> str:
        """Move a redirect to the upstream's own paths under the prefix that the client used."""
        found = re.fullmatch(r"((?i:https?:)?//[^/?#]*)?(/[^?#]*)?([?#].*)?", location)
        if found is None or not (found[1] or found[2]):
            return location
        origin, path, tail = found[1] or "", found[2] or "/", found[3] or ""
        if origin:
            try:
                to_upstream = self._origin.join(URL(origin)).origin() == self._origin
            except (ValueError, IndexError):
                return location
            to_us = self.target.preserve_host and origin.partition("//")[2].lower() == host.lower()
            if not to_upstream and not to_us:
                return location
        inner = strip_prefix(path, self.target.path)
        if inner is None and prefix and strip_prefix(path, prefix) is not None:
            inner = path[len(prefix) :]
        elif inner is not None and not self.target.path and prefix:
            # An app that reads X-Forwarded-Prefix has added it already.
            inner = inner if (bare := strip_prefix(inner, prefix)) is None else bare
        moved = prefix + (path if inner is None else inner)
        return "/" + moved.lstrip("/\\") + tail


class Edge:
    def __init__(self, gateway: Gateway, settings: EdgeSettings) -> None:
        self._gateway = gateway
        self._router = gateway.router("edge")
        self._operation = self._router.operation("edge")
        self._front = gateway.front(self._router, ignored=["Signer-Auth-Id"])
        # A route for the request's host beats any without one; then the longest prefix wins.
        self._routes = sorted(
            map(_Route, settings.routes),
            key=lambda route: (
                not route.host,
                "*" in route.host,
                -len(route.host),
                -len(route.prefix),
            ),
        )
        gateway.bind("edge", settings)
        gateway.serve("edge", self._route, self._router)
        gateway.before_serving(self._start)

    async def _start(self) -> None:
        """Find the routes that lead back into this process."""
        for route in self._routes:
            for name, address in self._gateway.addresses.items():
                if not await _leads_to(route.target, address):
                    continue
                if name == "edge":
                    raise ConfigError(f'edge.routes: "{route.prefix}/" leads to the edge itself')
                route.own = True
                route.kind = "relay" if name == "orchestrator" else "edge"

    def _route(self, client: ClientSide) -> Awaitable[web.StreamResponse]:
        whole, query = split_target(client.target)
        headers = client.headers
        route, path = self._match(headers.get("Host", ""), whole)
        if not path and not route.target.path:
            path = "/"
        exchange = self._front.begin(client, route.kind, route.prefix, path + query)
        if exchange.unusual and SESSION_TOKEN in headers and _CALLBACK.fullmatch(path):
            # Here it is a runner's credential, which the orchestrator behind us checks.
            exchange.flow.request.headers[SESSION_TOKEN] = headers[SESSION_TOKEN]
        # Payments and callbacks pass through here to sessions that a drain is waiting for.
        awaited = not route.own and _TRICKLE not in path
        return self._front.serve(exchange, self._operation, route.forward, awaited=awaited)

    def _match(self, host: str, path: str) -> tuple[_Route, str]:
        for route in self._routes:
            rest = strip_prefix(path, route.prefix)
            if rest is not None and (not route.host or route.serves(host)):
                return route, rest
        raise Refusal(404, "no such route", reason="no_route")


async def _leads_to(target: Target, listener: Address) -> bool:
    if target.port != listener.port:
        return False
    try:
        bound = {(ip, listener.port) for ip in await resolve(*listener)}
        dialled = await resolve(target.host, target.port)
    except OSError:
        return False
    return any(reaches(ip, target.port, bound) for ip in dialled)
