"""One request on its way to an upstream, and the answer on its way back."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from time import perf_counter
from typing import Protocol

from aiohttp import web
from aiohttp.hdrs import CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST
from multidict import CIMultiDict

from ce_gateway.addresses.paths import strip_prefix
from ce_gateway.addresses.target import Target
from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, Kind, Request, Response
from ce_gateway.metrics import Series
from ce_gateway.proxy import bodies, relays, sse, tunnel
from ce_gateway.proxy.headers import Names, Origin, keep_end_to_end, serialize
from ce_gateway.proxy.relays import Gate, Tap, Toll
from ce_gateway.proxy.rewriting import Rewriting
from ce_gateway.proxy.shared import HeaderRules, Proxy
from ce_gateway.proxy.sides import NO_BODY, UNCOUNTED, AppSide, ClientSide, UpstreamFailed, Wish
from ce_gateway.proxy.upload import Upload, in_one_piece
from ce_gateway.runtime.ids import ID_PREFIX

PROBE_SECONDS = 1
_SAFE_TO_REPEAT = frozenset({"GET", "HEAD", "OPTIONS"})
_OF_A_HINT = frozenset({"link", "content-security-policy"})
_OF_A_HANDSHAKE = Names(["sec-websocket-"])


class Traffic(Protocol):
    """The series that count one protocol's bytes."""

    inward: Series
    outward: Series


class _Uncounted:
    inward = outward = UNCOUNTED


_UNCOUNTED = dict.fromkeys(("http", "sse", "websocket"), _Uncounted())


class Exchange:
    """A flow for `path`, which is what remains of the request's target after `prefix`."""

    __slots__ = (
        "_app",
        "_arrived",
        "_closed",
        "_delivered",
        "_proxy",
        "_rules",
        "_upload",
        "asked_at",
        "awaited",
        "began",
        "client",
        "flow",
        "headers_at",
        "interruption",
        "leads_away",
        "operation",
        "origin",
        "protocol",
        "responded",
        "traffic",
        "unusual",
        "uploaded",
        "wish",
    )
    #: The route's name, and the start by `perf_counter`. They are set as serving begins.
    operation: str
    began: float
    #: Whether a drain waits for it.
    awaited: bool

    def __init__(
        self,
        proxy: Proxy,
        rules: HeaderRules,
        client: ClientSide,
        kind: Kind,
        prefix: str,
        path: str,
    ) -> None:
        headers = client.headers.copy()
        if headers.get(CONNECTION) == "keep-alive":
            headers.popone(CONNECTION)  # Most clients send it, and it asks for nothing.
        #: Whether the request may have a header that the proxy acts on, such as Expect.
        self.unusual = not rules.ignored.harmless.issuperset(headers)
        if self.unusual:
            keep_end_to_end(headers, rules.ignored)
        origin = client.peer.origin
        if origin is None or origin.host != headers.get(HOST):
            origin = proxy.origin_of(client)
            # A proxy in front of us that passes a base path on reports the one that we stripped.
            if origin.prefix and strip_prefix(prefix, origin.prefix) is None:
                prefix = origin.prefix + prefix
        self._proxy = proxy
        self._rules = rules
        self.client = client
        self.origin: Origin = origin
        request = Request(client.method, path, headers)
        self.flow = Flow(
            kind, request, origin.client_ip, prefix, proxy.dispatcher.pinned, client.serial
        )
        self.wish: Wish = ""
        self.protocol = "http"
        self.traffic: Mapping[str, Traffic] = _UNCOUNTED
        #: Whether the `response` hook has fired.
        self.responded = False
        #: Whether the answer's Location is outside the app.
        self.leads_away = False
        self.headers_at = 0.0
        self.interruption: Exception | None = None
        self._closed = self._delivered = False
        self._app: AppSide | None = None
        self._upload: Upload | None = None
        self._arrived: bytes | None = None
        #: Bytes of body that went to upstreams which have been released.
        self.uploaded = 0

    @property
    def request(self) -> web.BaseRequest:
        """The request as the client sent it."""
        return self.client.request()

    @property
    def delivered(self) -> bool:
        """Whether any byte has been written to an upstream."""
        return self._delivered or (self._app is not None and not self._app.unsent)

    @property
    def received_whole(self) -> bool:
        """Whether the upstream has been given all of the request."""
        return self.delivered and (self._upload is None or self._upload.done)

    @property
    def uploading(self) -> int:
        """Bytes of body that are not in `uploaded` yet."""
        return 0 if self._app is None else self._app.carried

    @property
    def trailers(self) -> CIMultiDict[str] | None:
        return self._app.trailers if self._app is not None and self._app.status else None

    async def can_reach(self, target: Target) -> bool:
        """Connect, and send nothing."""
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                (await self._proxy.apps.connect(target)).release(sent_all=False)
        except (UpstreamFailed, TimeoutError):
            return False
        return True

    def interrupt(self, cause: Exception) -> None:
        """Stop from outside. The client gets `cause` if nothing has been sent yet."""
        if self.interruption is None and not self._closed:
            self.interruption = cause
            self.client.cancel()

    def answer(self, response: Response) -> None:
        """Answer without an upstream."""
        self.flow.response = response
        body = response.content or b""
        self.client.whole(response, body, len(body))

    async def ask(
        self,
        target: Target,
        extra: str = "",
        body: tuple[AsyncIterator[bytes], int | None] | None = None,
    ) -> Response:
        """Send the request and wait for the answer's headers. Then `relay`, or `read` and ask anew.

        `extra` is `Name: value` lines. `body`, with its length if known, replaces the client's.
        """
        if self._app is not None:
            self._release()
        proxy, flow, wish = self._proxy, self.flow, self.wish
        request = flow.request
        if wish == "websocket":
            self.protocol = wish
            if flow.hooks.websocket_message.implementations:
                request.headers.popall("Sec-WebSocket-Extensions", None)
        self.asked_at = began = perf_counter()
        whole = self._whole_body() if body is None else None
        if whole and self.client.trailers:
            body = in_one_piece(whole), None
            whole = None
        # A copy, so that hooks still see what the client sent, and never an upstream's secrets.
        headers = request.headers.copy()
        headers.popall(HOST, None)
        stated = headers.popall(CONTENT_LENGTH, None)
        if whole is None:
            upload = Upload(flow, self.client, self._rules, body)
            length = upload.length
            extra += upload.announcement()
        else:
            length = len(whole) if whole or stated or self.client.has_body else NO_BODY
        if self.unusual:
            Rewriting(self.origin, flow.prefix, target).inward(
                headers, self._rules.excluded_cookies
            )
        if target.headers:
            # The operator's own: a name that is withheld from clients still carries them.
            for name, _ in target.headers:
                headers.popall(name, None)
            extra += serialize(CIMultiDict(target.headers), self._rules.framing)
        if flow.prefix:
            extra = f"X-Forwarded-Prefix: {flow.prefix}\r\n{extra}"
        fields = (
            f"{serialize(headers, self._rules.withheld)}{self.origin.lines}{extra}"
            f"X-Request-Id: {ID_PREFIX}{flow.serial}\r\n"
        )
        path = target.path + (target.with_query(request.path) if target.query else request.path)
        if request.path == "*":
            path = "*"
        host = self.origin.host if target.preserve_host else target.authority
        apps = proxy.apps
        if wish == "grpc" or (target.http2 and wish != "websocket"):
            apps = proxy.http2_apps
        pooled = apps.reuse(target, began)
        while True:
            self._app = app = pooled or await apps.connect(target)
            app.counted = self.traffic[self.protocol].inward
            app.begin(request.method, path, host, fields, wish, length, whole)
            if whole is None:
                self._upload = upload
                upload.start(app, proxy.patience + target.patience)
            else:
                app.deadline = began + proxy.patience + target.patience
            while not app.status and app.failure is None:
                await app.changed()
                if app.hints:
                    self._pass_hints(app)
            if app.status or app.failure is None:
                break
            if pooled is None or whole is None or not self._may_repeat(app):
                raise app.failure
            self._release()
            pooled = None
        self.headers_at = perf_counter()
        if app.status == 101 and wish != "websocket":
            raise UpstreamFailed("malformed", "the app switched protocols unasked")
        if not self._rules.forged.harmless.issuperset(app.headers):
            keep_end_to_end(app.headers, self._rules.forged)
            self._make_public(app.headers, target)
        return Response(app.status, app.headers)

    async def read(self, limit: int) -> bytes:
        """The body of the answer from `ask`, for a caller that will not relay it."""
        assert self._app is not None
        return await bodies.collected(bodies.chunks(self._app.read), limit)

    async def relay(self, response: Response, toll: Toll | None = None) -> None:
        """Pass the answer on."""
        flow, client, app = self.flow, self.client, self._app
        assert app is not None
        hooks, status = flow.hooks, app.status
        if status != 101:
            is_sse = response.headers.get(CONTENT_TYPE, "")[:17].lower() == "text/event-stream"
            self.protocol = "sse" if is_sse else "http"
        flow.response = response
        if pending := hooks.responseheaders.edit(flow):
            await pending
        gate = tap = None
        if toll is not None:
            gate, tap = toll.gate, toll.tap
            if pending := toll.before_answer(flow.response):
                await pending
        if flow.response is not response or response.content is not None:
            return self.answer(flow.response)
        if response.status_code != status and self._overruled(response, status):
            return self.answer(response)
        client.counted = self.traffic[self.protocol].outward
        if status == 101:
            await self._tunnel(response, app, gate)
        elif client.method == "HEAD" or response.status_code in (204, 304):
            client.whole(response, b"", app.length)
        elif response.stream is not True or (
            self.protocol == "sse" and hooks.sse_event.implementations
        ):
            await self._through_plugins(response, app, gate, tap)
        elif app.complete and (gate is None or not app.parts) and not app.trailers:
            body = b"".join(app.take())
            if tap is not None:
                body = (body and bodies.apply(tap, body)) + bodies.apply(tap, b"")
            client.whole(response, body, len(body))
        elif tap is not None:
            await relays.watched(client, response, app, tap, None)
        else:
            await relays.stream(client, response, app, gate)

    def start_over(self) -> None:
        """Drop the attempt so far, so that `delivered` tells of the next one alone."""
        if self._app is not None:
            self._release()
        self._delivered = False

    def close(self) -> None:
        self._closed = True
        if self._app is not None:
            self._release()

    def _pass_hints(self, app: AppSide) -> None:
        """No hook sees a 103, so it carries only what a browser acts on."""
        hints, app.hints = app.hints, []
        for hint in hints:
            kept = CIMultiDict((n, v) for n, v in hint.items() if n.lower() in _OF_A_HINT)
            if kept:
                self.client.hint(serialize(kept, self._rules.forged))

    def _make_public(self, headers: CIMultiDict[str], target: Target) -> None:
        flow = self.flow
        asked = flow.request.path.partition("?")[0]
        is_bare = asked in ("", "/") and not self.client.target.partition("?")[0].endswith("/")
        rewriting = Rewriting(self.origin, flow.prefix, target)
        if (location := headers.get("Location")) is not None:
            self.leads_away = rewriting.leads_away(location, asked, self._proxy.host_names)
        rewriting.outward(headers, asked, is_bare)

    def _overruled(self, response: Response, status: int) -> bool:
        """A plugin has changed the app's status. Says whether that refuses a WebSocket."""
        if not isinstance(response.status_code, int) or not 200 <= response.status_code <= 599:
            raise Refusal(500, "a gateway plugin set a bad status", reason="plugin_error")
        if status == 101:
            _OF_A_HANDSHAKE.remove_from(response.headers)
        return status == 101

    async def _through_plugins(
        self, response: Response, app: AppSide, gate: Gate | None, tap: Tap | None
    ) -> None:
        flow, limit = self.flow, self._proxy.settings.max_buffered_body
        if gate is None and relays.takes_events_directly(flow, response):
            return await relays.watched(self.client, response, app, tap, sse.Events(flow, limit))
        body = relays.edited(flow, response, app, self.protocol == "sse", limit, tap)
        if response.stream is not False:
            return await relays.chunks(self.client, response, body, app, gate)
        response.content = await bodies.collected(body, limit)
        self.responded = True
        await flow.hooks.response.each(flow=flow)
        assert flow.response is not None
        await relays.buffered(self.client, flow.response, app, gate)

    async def _tunnel(self, response: Response, app: AppSide, gate: Gate | None) -> None:
        client = self.client
        client.switch(response)
        if gate is not None:
            await gate()
        try:
            await tunnel.carry(
                self.flow,
                client,
                app,
                self._proxy.settings.max_buffered_body,
                lambda: self.interruption,
            )
        except asyncio.CancelledError:
            # Either side may hang up a WebSocket, so the client doing so is no failure.
            client.ended = self.interruption is None
            raise
        client.ended = True

    def _may_repeat(self, app: AppSide) -> bool:
        """The app may close a pooled connection just as it is reused."""
        closed = app.failure is not None and app.failure.reason == "upstream_closed"
        harmless = bool(app.unsent) or self.flow.request.method in _SAFE_TO_REPEAT
        return closed and harmless and not app.head_bytes

    def _whole_body(self) -> bytes | None:
        """The request body if all of it is here, so that it can go in one write."""
        flow, client = self.flow, self.client
        if flow.request.content is not None:
            return flow.request.content
        if self._arrived is None:
            if not client.has_body:
                stream = flow.request.stream
                self._arrived = bodies.apply(stream, b"") if callable(stream) else b""
            elif flow.request.stream is True:
                self._arrived = client.arrived()
            if self._arrived is not None and flow.hooks.request.implementations:
                flow.hooks.request.notify(flow)
        return self._arrived

    def _release(self) -> None:
        app, self._app = self._app, None
        assert app is not None
        self.uploaded += app.carried
        if not app.unsent:
            self._delivered = True
        sent_all = True
        if self._upload is not None:
            sent_all, self._upload = self._upload.stop(), None
        app.release(sent_all)
