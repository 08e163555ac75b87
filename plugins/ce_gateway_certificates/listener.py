"""The listener on port 80. It answers the authority's challenges, and sends browsers to HTTPS."""

import re
from contextlib import suppress

from aiohttp import web
from yarl import URL

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway_certificates.records import CHALLENGES
from ce_gateway_certificates.settings import ROLE, CertificateSettings

PREFIX = "/.well-known/acme-challenge/"
MAX_REQUESTS = 1024
_TOKEN = re.compile(r"[A-Za-z0-9_-]{22,256}")


class HttpListener:
    """`secured` are the roles that have the certificate."""

    def __init__(self, gateway: Gateway, settings: CertificateSettings, secured: list[str]) -> None:
        self._gateway = gateway
        self._names = settings.names
        self._front_door = next((role for role in ("edge", "orchestrator") if role in secured), "")
        self._router = router = gateway.router(ROLE, limit=MAX_REQUESTS)
        router.add("GET", PREFIX + "{token}", self.acme_challenge)
        router.add("GET", "/", self.redirect_to_https)
        gateway.listen(ROLE, settings, self._route, router)

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.rel_url.raw_path.startswith(PREFIX):
            return await self._router(request)
        if request.method not in ("GET", "HEAD"):
            # A client that followed a redirect would go on sending its key in the clear.
            raise Refusal(400, "use https://", reason="needs_https")
        return await self._router(request, "/")

    async def acme_challenge(self, request: web.BaseRequest, token: str) -> web.Response:
        """From the store, since the authority may reach any replica."""
        store = self._gateway.store
        if _TOKEN.fullmatch(token) and (answer := await store.get(f"{CHALLENGES}/{token}")):
            return web.Response(body=answer, content_type="application/octet-stream")
        raise Refusal(404, "no such challenge", reason="no_route")

    async def redirect_to_https(self, request: web.BaseRequest) -> web.Response:
        if not self._front_door:
            raise Refusal(404, "no such route", reason="no_route")
        name = self._name_asked_for(request)
        origin = URL.build(scheme="https", host=name, port=self._port_of(name))
        path = request.rel_url.raw_path_qs
        is_plain = re.fullmatch(r"/[!-~]*", path)
        return web.Response(
            status=308, headers={"Location": f"{origin}{path if is_plain else '/'}"}
        )

    def _name_asked_for(self, request: web.BaseRequest) -> str:
        """Always one of ours, so that no link to this port leads elsewhere."""
        with suppress(ValueError):
            name = URL(f"//{request.headers.get('Host', '')}").raw_host
            if name and name in self._names:
                return name
        return self._names[0]

    def _port_of(self, name: str) -> int | None:
        """A router or a balancer may stand in front, and only `service_url` tells of that."""
        ours = self._gateway.config.core.orchestrator
        public = URL(ours.service_url or "") if ours else URL()
        if public.scheme == "https" and public.raw_host == name:
            return public.port
        return self._gateway.addresses[self._front_door].port
