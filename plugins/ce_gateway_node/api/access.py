"""What comes before every route: the Host check, the token, and CORS."""

import hmac
import re

from aiohttp import web

from ce_gateway import Refusal
from ce_gateway.routing import Router
from ce_gateway_node.api.unsupported import unsupported
from ce_gateway_node.settings import NodeSettings

_LOOPBACK_ORIGIN = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?", re.I)
_ADDRESS = re.compile(r"localhost|[0-9.]*|\[[0-9a-f:.]+\]")


def cors(request: web.BaseRequest) -> dict[str, str]:
    """The headers that let a page on this machine, and no other, read a GET."""
    origin = request.headers.get("Origin", "")
    method = request.method
    if method == "OPTIONS":
        method = request.headers.get("Access-Control-Request-Method", "")
    if method not in ("GET", "HEAD") or not _LOOPBACK_ORIGIN.fullmatch(origin):
        return {"Vary": "Origin"}
    return {
        "Vary": "Origin",
        "Access-Control-Allow-Origin": origin,
        "Access-Control-Allow-Methods": "GET",
        "Access-Control-Allow-Headers": "Authorization, Cache-Control, Content-Type, Last-Event-ID",
    }


class Access:
    """The handler of the node's listener, which guards its router."""

    def __init__(self, router: Router, token: str, settings: NodeSettings) -> None:
        self._router = router
        self._expected = f"Bearer {token}".encode()
        self._private = settings.listen.is_loopback
        self._hosts = settings.allowed_hosts

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        response: web.StreamResponse
        if refusal := self._refusal(request) or unsupported(request.path):
            response = self._router.refuse(refusal)
        elif request.method == "OPTIONS":
            response = web.Response(status=204)
        else:
            response = await self._router(request)
        if not response.prepared:
            response.headers.update(cors(request))
        return response

    def _refusal(self, request: web.BaseRequest) -> Refusal | None:
        if request.method not in ("GET", "HEAD", "OPTIONS"):
            given = request.headers.get("Authorization", "").encode(errors="surrogateescape")
            if hmac.compare_digest(given, self._expected):
                return None
            text = "send Authorization: Bearer and the content of api.token"
            return Refusal(401, text, reason="bad_token", headers={"WWW-Authenticate": "Bearer"})
        # A page whose own name has been pointed at 127.0.0.1 needs no CORS to read from it.
        host = re.sub(r":[0-9]*$", "", request.headers.get("Host", "").lower())
        if self._private and not _ADDRESS.fullmatch(host) and host not in self._hosts:
            text = "this node listens on loopback; add the Host's name to node.allowed_hosts"
            return Refusal(403, text, reason="bad_host")
        return None
