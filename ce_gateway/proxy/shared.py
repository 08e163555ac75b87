"""What every listener's data path shares, and what each has of its own."""

import asyncio
import math
import resource
from collections.abc import Iterable
from time import perf_counter

from multidict import CIMultiDict

from ce_gateway.addresses.hosts import is_ours
from ce_gateway.addresses.target import Target
from ce_gateway.plugins.dispatch import Dispatcher
from ce_gateway.proxy import rewriting
from ce_gateway.proxy.cors import Cors
from ce_gateway.proxy.destinations import Dialer
from ce_gateway.proxy.headers import (
    HOP_BY_HOP,
    RESERVED,
    Names,
    Origin,
    forwarded_origin,
    serialize,
    trust_test,
)
from ce_gateway.proxy.sides import NO_BODY, Apps, ClientSide, UpstreamFailed
from ce_gateway.routing import blocks
from ce_gateway.routing.blocks import Blocks
from ce_gateway.routing.recent import Recent
from ce_gateway.settings.core import CoreSettings

#: File descriptors that streams may not use, so that heartbeats and payments still get in.
SPARE_DESCRIPTORS = 200
#: What `configure` applies.
RELOADED = (
    *(f"proxy.{key}" for key in ("trusted_proxies", "hosts", "max_streams", "max_buffered_body")),
    *(f"proxy.{key}_timeout" for key in ("buffered_body", "response_header")),
    *("cors", "cors.origins", "cors.credentials"),
)
_FRAMING = ("host", "content-length", "expect", "x-request-id")
_FRAMED = Names([*HOP_BY_HOP, *_FRAMING])
NOT_SENT = ("upstream_unreachable", "upstream_tls", "too_many_streams")
_FORWARDED = ("x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-forwarded-prefix")


class Proxy:
    def __init__(
        self,
        core: CoreSettings,
        dispatcher: Dispatcher,
        dialer: Dialer,
        apps: Apps,
        http2_apps: Apps,
    ) -> None:
        self.dispatcher = dispatcher
        self.dialer = dialer
        self.apps = apps
        self.http2_apps = http2_apps
        self.cors = Cors()
        self.recent = Recent()
        self.blocks = Blocks()
        self.blocks.on_block = self._cut_blocked
        self.draining = False
        self.descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_DESCRIPTORS
        self.configure(core)

    @property
    def streams(self) -> int:
        return len(self.recent.open)

    @property
    def has_work(self) -> bool:
        """Whether any stream is one that a drain waits for."""
        return any(flow.awaited for flow in self.recent.open.values())

    def configure(self, core: CoreSettings) -> None:
        self.settings = settings = core.proxy
        self.header_timeout = settings.response_header_timeout or math.inf
        self.cors.configure(core.cors)
        self.host_names = core.host_names()
        self.trusted = trust_test(settings.trusted_proxies)
        self.surely_fits = min(settings.max_streams, self.descriptors // 4)

    def require_unblocked(self, client: ClientSide) -> None:
        if self.blocks.has_address((client.peer.origin or self.origin_of(client)).client_ip):
            raise blocks.refusal()

    def _cut_blocked(self) -> None:
        for flow in list(self.recent.open.values()):
            if self.blocks.has_payer(flow.payer) or self.blocks.has_address(flow.client_ip):
                flow.interrupt(blocks.refusal())

    async def probe(self, target: Target, seconds: float, for_answer: bool = False) -> bool:
        """Whether an app takes a connection, and with `for_answer` answers a harmless request."""
        app = None
        try:
            async with asyncio.timeout(seconds):
                app = await (self.http2_apps if target.http2 else self.apps).connect(target)
                if for_answer:
                    app.begin("OPTIONS", f"{target.path}/", target.authority, "", "", NO_BODY, b"")
                while for_answer and not app.status and app.failure is None:
                    await app.changed()
        except (UpstreamFailed, TimeoutError):
            return False
        finally:
            if app is not None:
                app.release(sent_all=False)
        return not for_answer or bool(app.status)

    async def fetch(
        self, target: Target, method: str, path: str, body: bytes | None, limit: int, **headers: str
    ) -> tuple[int, bytes]:
        """The status and body of one request on the pool. It is never repeated or redirected.

        Raises `Refusal`. Nothing was sent if its reason is one of `NOT_SENT`.
        """
        fields = CIMultiDict(target.headers)
        fields.update(headers)
        lines = serialize(fields, _FRAMED)
        length = NO_BODY if body is None else len(body)
        app = self.apps.reuse(target, perf_counter()) or await self.apps.connect(target)
        try:
            app.begin(method, target.path + path, target.authority, lines, "", length, body or b"")
            answer = b""
            while chunk := await app.read():
                if len(answer := answer + chunk) > limit:
                    raise UpstreamFailed("malformed", f"the answer is over {limit} bytes")
            return app.status, answer
        finally:
            app.release(sent_all=True)

    def origin_of(self, client: ClientSide) -> Origin:
        peer, headers = client.peer, client.headers
        if self.trusted(peer.ip):
            return forwarded_origin(headers, peer.ip, peer.scheme, self.trusted)
        # Nothing that this client says changes it, so its next request can use it again.
        peer.origin = Origin(peer.ip, peer.ip, headers.get("Host", ""), peer.scheme, "")
        peer.origin.is_ours = is_ours(peer.origin.host, self.host_names)
        return peer.origin


class HeaderRules:
    """`ignored` headers are dropped before the hooks; `withheld` ones after, on the way out."""

    def __init__(self, ignored: Iterable[str]) -> None:
        self.ignored = Names([*HOP_BY_HOP, *RESERVED, *ignored], rewriting.INWARD)
        self.framing = Names(ours := [*HOP_BY_HOP, *_FRAMING, *_FORWARDED])
        self.withheld = Names(ours)
        #: Dropped from answers.
        self.forged = Names(HOP_BY_HOP, rewriting.OUTWARD)
        self.excluded_cookies = frozenset[str]()
