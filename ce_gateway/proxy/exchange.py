"""One request on its way to an upstream, and the answer on its way back."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from time import perf_counter
from typing import Any

from aiohttp.hdrs import CONTENT_LENGTH, CONTENT_TYPE, HOST
from multidict import CIMultiDict

from ce_gateway.addresses.target import Target
from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, Response, WebSocketMessage
from ce_gateway.proxy import bodies, relays, sse
from ce_gateway.proxy.headers import Names, Origin, keep_end_to_end, serialize
from ce_gateway.proxy.relays import Tap, WaitForFunds, Watcher
from ce_gateway.proxy.rewriting import Rewriting
from ce_gateway.proxy.shared import HeaderRules, Proxy
from ce_gateway.proxy.sides import (
    NO_BODY,
    STALL_SECONDS,
    AppSide,
    ClientSide,
    Upgrade,
    UpstreamFailed,
)
from ce_gateway.proxy.upload import ONE_WRITE, Upload, in_pieces
from ce_gateway.proxy.websocket import tunnel
from ce_gateway.routing.incoming import gather_body, too_large
from ce_gateway.runtime.buffers import NEGLIGIBLE, buffers_full
from ce_gateway.runtime.ids import ID_PREFIX

#: The most that can lie in the kernel's buffers between an app and us.
IN_TRANSIT = 40 << 20
_SAFE_TO_REPEAT = frozenset({"GET", "HEAD", "OPTIONS"})
_OF_A_HINT = frozenset({"link", "content-security-policy"})
_OF_A_HANDSHAKE = Names(["sec-websocket-"])


@lru_cache(256)
def protocol_of(content_type: str | None) -> str:
    return "sse" if (content_type or "")[:17].lower() == "text/event-stream" else "http"


class Exchange(Flow, kw_only=True):
    """A flow on the data path: what hooks see, and the two sides that carry it."""

    client: ClientSide
    origin: Origin
    proxy: Proxy
    rules: HeaderRules
    #: Whether the request may have a header that the proxy acts on, such as Expect.
    has_special_headers: bool
    upgrade: Upgrade = ""
    protocol: str = "http"
    #: The route's `Operation`, and whether a drain waits for this flow.
    operation: Any = None
    awaited: bool = True
    #: By `perf_counter`: its start, the last request to an upstream, and that one's head.
    began: float = 0.0
    asked_at: float = 0.0
    headers_at: float = 0.0
    #: When its present wait in the queue began.
    waiting_since: float = 0.0
    #: The `Tally` that counts it beside its route, and how it is to be counted there.
    tally: Any = None
    result: Hashable = None
    #: Whether the body is to be buffered, and the rest of it is still to be read.
    is_partly_read: bool = False
    #: Whether its body must stay until an answer is relayed, and whether some has gone for good.
    may_repeat: bool = False
    has_streamed: bool = False
    #: Whether the `request` and `response` hooks have fired.
    _requested: bool = False
    responded: bool = False
    #: Whether the answer's Location is outside the app.
    leads_away: bool = False
    interruption: Exception | None = None
    is_closed: bool = False
    #: A meter's view of the body that goes to the app, and of WebSocket messages.
    on_upload: Callable[[bytes], object] | None = None
    on_message: Callable[[WebSocketMessage], object] | None = None
    _app: AppSide | None = None
    _upload: Upload | None = None
    #: What has been read of the client's body, unless a plugin has it as `request.content`.
    _body: bytes | None = None
    #: The start of a body that is to be streamed, if that was read during a wait.
    _ahead: list[bytes] | None = None
    #: Bytes of body that went to upstreams which have been released.
    _uploaded: int = 0
    #: Bytes in memory: all of them, and those that go once the request is sent.
    _kept: int = 0
    _kept_until_sent: int = 0
    _drop: Callable[[], object] | None = None
    _delivered: bool = False

    @property
    def delivered(self) -> bool:
        """Whether any byte has been written to an upstream."""
        return self._delivered or (self._app is not None and not self._app.unsent)

    @property
    def is_uploading(self) -> bool:
        return self._upload is not None and not self._upload.done

    @property
    def awaits_body(self) -> bool:
        """Whether the app has not answered, and would take more of the request if it came."""
        app = self._app
        return self.is_uploading and app is not None and not (app.status or app.full_since)

    @property
    def is_answering(self) -> bool:
        """Whether the app has sent more than a head."""
        return self._app is not None and bool(self._app.parts or self._app.complete)

    @property
    def uploaded(self) -> int:
        return self._uploaded + (0 if self._app is None else self._app.carried)

    @property
    def trailers(self) -> CIMultiDict[str] | None:
        return self._app.trailers if self._app is not None and self._app.status else None

    @property
    def client_has_stalled(self) -> bool:
        """Whether the app has been left waiting, for more of the request or for room to answer."""
        app = self._app
        is_awaited = app is not None and self.is_uploading and not app.stalled_within(0)
        if app is not None and is_awaited and perf_counter() - app.heard_at >= STALL_SECONDS:
            return True
        return self.client.stalled_within(IN_TRANSIT)

    def keep(self, size: int, drop: Callable[[], object] | None = None) -> None:
        self._drop = drop or self._drop
        was_counted = self._kept > NEGLIGIBLE
        self._kept = self._kept + size
        if (was_counted or self._kept > NEGLIGIBLE) and not self.is_closed:
            self.client.buffers.count(self._evict, self._kept)

    def interrupt(self, cause: Exception) -> None:
        """Stop from outside. The client gets `cause` if nothing has been sent yet."""
        if self.interruption is None and not self.is_closed:
            self.interruption = cause
            self.client.cancel()

    def answer(self, response: Response) -> None:
        """Answer without an upstream."""
        self.response = response
        body = response.content or b""
        self.client.whole(response, body, len(body))

    async def buffer(self, at_most: int | None = None) -> None:
        """Read the body into `request.content`. Past `at_most`, the rest waits for another call."""
        request, client, settings = self.request, self.client, self.proxy.settings
        if request.spool is not None:
            self.is_partly_read = at_most is not None
            if not self.is_partly_read:
                client.invite()
                with client.stalled():
                    await request.spool.fill(client.read)
            return
        limit = request.limit or settings.max_buffered_body
        at_most = min(limit, at_most or limit)
        start = self._body or b""
        self._body = None
        if (body := client.arrived()) is not None:
            body = start + body
        elif (length := client.length or 0) > limit:
            raise too_large(413, limit)
        elif length > at_most:
            self.is_partly_read = True
            return
        else:
            seconds = settings.buffered_body_timeout
            body = await gather_body(client, client.read, at_most, seconds, start)
        if len(body) > limit:
            raise too_large(413, limit)
        self._keep_until_sent(len(body))
        self.is_partly_read = len(body) > at_most
        if self.is_partly_read:
            self._body = body
            return
        request.content = body
        if self.hooks.request.implementations and (pending := self.hooks.request.edit(self)):
            await pending

    def gather(self, limit: int) -> Awaitable[None] | None:
        """Read a body of a stated length up to `limit`. Await the result unless it is None."""
        request, client = self.request, self.client
        if request.stream is not True or self._body is not None or self.has_streamed:
            return None
        if (body := client.arrived()) is not None:
            self._body = body
            if len(body) > NEGLIGIBLE:
                self._keep_until_sent(len(body))
            return None
        is_wanted = request.content is None and 0 < (client.length or 0) <= limit
        return self._gather(limit) if is_wanted else None

    @contextmanager
    def reading_ahead(self) -> Iterator[None]:
        """For a wait: behind a body that is not being read, a client could leave unseen."""
        client, limit = self.client, self.proxy.settings.max_buffered_body
        is_unread = client.has_body and self.request.content is None and self._body is None
        if not is_unread or client.socket is None or (client.length or 0) > limit:
            yield
            return
        reading = asyncio.create_task(self._read_ahead(limit))
        try:
            yield
        finally:
            reading.cancel()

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
        if self.is_partly_read:
            await self.buffer()
        proxy = self.proxy
        request = self.request
        client = self.client
        upgrade = self.upgrade
        self.asked_at = now = perf_counter()
        if request.spool is not None:
            body = request.spool.body()
        whole = self._whole_body() if body is None else None
        upload = None
        if whole is None or (whole and (len(whole) > ONE_WRITE or client.trailers)):
            upload = self._new_upload(whole, body)
            whole = None
            length = upload.length
            extra += upload.announcement()
        elif whole or client.has_body or CONTENT_LENGTH in request.headers:
            length = len(whole)
        else:
            length = NO_BODY
        fields = self._fields(target, extra)
        path = request.path
        if (target.path or target.query) and path != "*":
            path = target.path + (target.with_query(path) if target.query else path)
        host = self.origin.host if target.preserve_host else target.authority
        is_http2 = upgrade == "grpc" or (target.http2 and upgrade != "websocket")
        apps = proxy.http2_apps if is_http2 else proxy.apps
        pooled = apps.reuse(target, now)
        while True:
            self._app = app = pooled or await apps.connect(target)
            app.begin(request.method, path, host, fields, upgrade, length, whole)
            if upload is None:
                app.deadline = now + proxy.header_timeout + target.extra_timeout
            else:
                self._upload = upload
                self.has_streamed = upload.is_clients
                upload.start(app, proxy.header_timeout + target.extra_timeout)
            while not app.status and app.failure is None:
                await app.changed()
                if app.hints:
                    self._pass_hints(app)
            if app.status or pooled is None or upload is not None or not self._may_repeat(app):
                return self._response(app, target)
            self._release()
            pooled = None

    async def first_bytes(self) -> None:
        """After `ask`: wait for the body to begin, since until then another app could answer."""
        app = self._app
        assert app is not None
        while not self.is_answering and app.failure is None and app.status < 300:
            await app.changed()
        if app.failure is not None and not self.is_answering:
            raise app.failure

    def give_up(self, cause: UpstreamFailed) -> bool:
        """Make `ask` fail. False if it is not waiting for an app."""
        if self._app is not None:
            self._app.fail(cause)
        return self._app is not None

    async def answer_within(self, seconds: float, target: Target) -> Response | None:
        """After `ask` was cancelled: the head of its answer, if that comes in time."""
        app = self._app
        if app is None or app.unsent:
            return None
        late = UpstreamFailed("timeout", "the app did not answer")
        timer = asyncio.get_running_loop().call_later(seconds, app.fail, late)
        try:
            while not app.status and app.failure is None:
                await app.changed()
        finally:
            timer.cancel()
        return self._response(app, target) if app.status else None

    async def read(self, limit: int) -> bytes:
        """The body of the answer from `ask`, for a caller that will not relay it."""
        assert self._app is not None
        return await bodies.collected(bodies.chunks(self._app.read), limit, self)

    async def relay(self, response: Response, watcher: Watcher | None = None) -> None:
        """Pass the answer on."""
        client, app, hooks = self.client, self._app, self.hooks
        assert app is not None
        status = app.status
        if self._kept_until_sent > NEGLIGIBLE:
            self._let_go_of_body()
        if status != 101:
            self.protocol = protocol_of(response.headers.get(CONTENT_TYPE))
        self.response = response
        if pending := hooks.responseheaders.edit(self):
            await pending
        wait = tap = None
        if watcher is not None:
            if pending := watcher.before_answer(self.response):
                await pending
            wait, tap = watcher.wait_for_funds, watcher.tap
        if self.response is not response or response.content is not None:
            return self.answer(self.response)
        if response.status_code != status and self._overruled(response, status):
            return self.answer(response)
        if status == 101:
            await self._tunnel(response, app, wait)
        elif client.method == "HEAD" or response.status_code in (204, 304):
            client.whole(response, b"", app.length)
        elif (
            response.stream is not True
            or (self.protocol == "sse" and hooks.sse_event.implementations)
            or (wait is not None and tap is not None)
        ):
            await self._through_plugins(response, app, wait, tap)
        elif app.complete and (wait is None or not app.parts) and not app.trailers:
            body = b"".join(app.take())
            if tap is not None:
                body = bodies.apply_whole(tap, body)
            client.whole(response, body, len(body))
        elif tap is not None:
            await relays.watched(client, response, app, tap, None)
        else:
            await relays.stream(client, response, app, wait)

    def start_over(self) -> None:
        """Drop the attempt so far, so that `delivered` tells of the next one alone."""
        if self._app is not None:
            self._release()
        self._delivered, self._uploaded, self.headers_at = False, 0, 0.0

    def close(self) -> bool:
        """Returns `delivered`. A request that has not gone never will."""
        if self._kept > NEGLIGIBLE:
            self.keep(-self._kept)
        self.is_closed = True
        self._body = self._ahead = self._drop = self.on_upload = self.on_message = None
        if self._app is not None:
            self._release()
        return self._delivered

    def _whole_body(self) -> bytes | None:
        """The request body if all of it is here, so that it can go in one write."""
        request, client = self.request, self.client
        if (body := request.content) is None:
            if (body := self._body) is None:
                if not client.has_body:
                    body = bodies.apply(request.stream, b"") if callable(request.stream) else b""
                elif request.stream is not True or (body := client.arrived()) is None:
                    return None
                elif self._ahead:
                    body = b"".join((*self._ahead, body))
                    self._ahead = None
                self._body = body
            if self.hooks.request.implementations and not self._requested:
                self._requested = True
                self.hooks.request.notify(self)
        if body and len(body) > NEGLIGIBLE:
            self._keep_until_sent(len(body))
        if self.on_upload is not None:
            observer, self.on_upload = self.on_upload, None  # A second try must not count again.
            bodies.show(observer, body)
        return body

    async def _read_ahead(self, limit: int) -> None:
        self._ahead = ahead = self._ahead or []
        try:
            while self._kept_until_sent < limit and (part := await self.client.read()):
                ahead.append(part)
                self._keep_until_sent(self._kept_until_sent + len(part))
        except Refusal as refusal:
            self.interrupt(refusal)
        except ConnectionError:
            pass  # Its flow has been cancelled too.

    async def _gather(self, limit: int) -> None:
        seconds = self.proxy.settings.buffered_body_timeout
        self._body = await gather_body(self.client, self.client.read, limit, seconds)
        self._keep_until_sent(len(self._body))

    def _new_upload(
        self, whole: bytes | None, given: tuple[AsyncIterator[bytes], int | None] | None
    ) -> Upload:
        if whole is not None:
            given = in_pieces(whole, self._sent), None if self.client.trailers else len(whole)
        observer = None if given else self.on_upload
        return Upload(self, self.client, self.rules, given, observer, self.interrupt, self._ahead)

    def _keep_until_sent(self, size: int) -> None:
        size, self._kept_until_sent = size - self._kept_until_sent, size
        self.keep(size)

    def _sent(self) -> None:
        """The app has all of a large body. An unbuffered one stays, for a caller that asks anew."""
        if self.request.content is not None and not self.may_repeat:
            self._let_go_of_body()

    def _let_go_of_body(self) -> None:
        """It stays only if a plugin may still want to read it."""
        if self.request.content is None or not self.request.retained:
            self.request.content = self._body = None
            self._keep_until_sent(0)

    def _fields(self, target: Target, extra: str) -> str:
        # A copy, so that hooks still see what the client sent, and never an upstream's secrets.
        headers = self.request.headers.copy()
        rules = self.rules
        headers.popall(HOST, None)
        headers.popall(CONTENT_LENGTH, None)
        if self.has_special_headers:
            Rewriting(self.origin, self.prefix, target).inward(headers, rules.excluded_cookies)
            if self.upgrade == "websocket":
                self.protocol = "websocket"
                if self.on_message is not None or self.hooks.websocket_message.implementations:
                    headers.popall("Sec-WebSocket-Extensions", None)
        if target.headers:
            # The operator's own: a name that is withheld from clients still carries them.
            for name, _ in target.headers:
                headers.popall(name, None)
            extra += serialize(CIMultiDict(target.headers), rules.framing)
        if self.prefix:
            extra = f"X-Forwarded-Prefix: {self.prefix}\r\n{extra}"
        return (
            f"{serialize(headers, rules.withheld)}{self.origin.lines}{extra}"
            f"X-Request-Id: {ID_PREFIX}{self.serial}\r\n"
        )

    def _response(self, app: AppSide, target: Target) -> Response:
        if not app.status:
            assert app.failure is not None
            raise app.failure
        self.headers_at = perf_counter()
        if app.status == 101 and self.upgrade != "websocket":
            raise UpstreamFailed("malformed", "the app switched protocols unasked")
        if not self.rules.forged.harmless.issuperset(app.headers):
            keep_end_to_end(app.headers, self.rules.forged)
            self._make_public(app.headers, target)
        return Response(app.status, app.headers)

    def _pass_hints(self, app: AppSide) -> None:
        """No hook sees a 103, so it carries only what a browser acts on."""
        hints = app.hints
        app.hints = []
        for hint in hints:
            kept = CIMultiDict((n, v) for n, v in hint.items() if n.lower() in _OF_A_HINT)
            if kept:
                self.client.hint(serialize(kept, self.rules.forged))

    def _make_public(self, headers: CIMultiDict[str], target: Target) -> None:
        asked = self.request.path.partition("?")[0]
        is_bare = asked in ("", "/") and not self.client.target.partition("?")[0].endswith("/")
        rewriting = Rewriting(self.origin, self.prefix, target)
        if (location := headers.get("Location")) is not None:
            self.leads_away = rewriting.leads_away(location, asked, self.proxy.host_names)
        rewriting.outward(headers, asked, is_bare)

    def _overruled(self, response: Response, status: int) -> bool:
        """A plugin has changed the app's status. Says whether that refuses a WebSocket."""
        if not isinstance(response.status_code, int) or not 200 <= response.status_code <= 599:
            raise Refusal(500, "a gateway plugin set a bad status", reason="plugin_error")
        if status == 101:
            _OF_A_HANDSHAKE.remove_from(response.headers)
        return status == 101

    async def _through_plugins(
        self, response: Response, app: AppSide, wait: WaitForFunds | None, tap: Tap | None
    ) -> None:
        limit = self.proxy.settings.max_buffered_body
        has_event_hooks = self.protocol == "sse" and self.hooks.sse_event.implementations
        if wait is None and callable(response.stream) and not has_event_hooks:
            both = response.stream if tap is None else bodies.chained(tap, response.stream)
            return await relays.watched(self.client, response, app, both, None)
        if wait is None and relays.takes_events_directly(self, response):
            return await relays.watched(self.client, response, app, tap, sse.Events(self, limit))
        body = relays.edited(self, response, app, self.protocol == "sse", limit, tap)
        if response.stream is not False:
            return await relays.chunks(self.client, response, body, app, wait)
        response.content = await bodies.collected(body, limit, self)
        self.responded = True
        await self.hooks.response.each(flow=self)
        assert self.response is not None
        await relays.buffered(self.client, self.response, app, wait)

    async def _tunnel(self, response: Response, app: AppSide, wait: WaitForFunds | None) -> None:
        client, limit = self.client, self.proxy.settings.max_buffered_body
        client.switch(response)
        if wait is not None:
            await wait()
        try:
            await tunnel.carry(self, client, app, limit, self.on_message, lambda: self.interruption)
        except asyncio.CancelledError:
            # Either side may hang up a WebSocket, so the client doing so is no failure.
            client.ended = self.interruption is None
            raise
        client.ended = True

    def _may_repeat(self, app: AppSide) -> bool:
        """The app may close a pooled connection just as it is reused."""
        closed = app.failure is not None and app.failure.reason == "upstream_closed"
        harmless = bool(app.unsent) or self.request.method in _SAFE_TO_REPEAT
        return closed and harmless and not app.head_bytes

    def _evict(self) -> None:
        """The flow takes a few turns of the loop to end, and each can bring in megabytes."""
        self.interrupt(cause := buffers_full())
        if self._app is not None:
            self._app.fail(cause)
        if self._drop is not None:
            self._drop()

    def _release(self) -> None:
        app = self._app
        self._app = None
        assert app is not None
        self._uploaded += app.carried
        if not app.unsent:
            self._delivered = True
        sent_all = True
        if self._upload is not None:
            sent_all = self._upload.stop()
            self._upload = None
        app.release(sent_all)
