"""A listener's way onto the data path: it makes flows and runs their hooks."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable
from time import perf_counter

from aiohttp import web
from aiohttp.hdrs import CONNECTION, HOST

from ce_gateway.addresses.paths import climbs, strip_prefix
from ce_gateway.addresses.target import TOKEN, Target
from ce_gateway.errors import REFUSAL, Refusal
from ce_gateway.flow import Kind, Request
from ce_gateway.proxy import cors
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.headers import keep_end_to_end
from ce_gateway.proxy.records import Recorder
from ce_gateway.proxy.shared import HeaderRules, Proxy
from ce_gateway.proxy.sides import SENT, ClientSide, UpstreamFailed
from ce_gateway.routing import Router
from ce_gateway.routing.incoming import client_of
from ce_gateway.routing.router import CLIENT_LEFT, Operation
from ce_gateway.runtime.scope import undo_with_scope

_PATH = re.compile(r"/[^\x00-\x20\x7f]*")
#: They take no slot, so they have bounds of their own.
MAX_PREFLIGHTS, PREFLIGHT_SECONDS = 256, 10
#: Past the flows that are all timed each second, the hooks of one in so many are.
TIMED_ONE_IN = 64


class Front:
    def __init__(
        self, proxy: Proxy, recorder: Recorder, router: Router, ignored: Iterable[str] = ()
    ) -> None:
        self._proxy = proxy
        self._recorder = recorder
        self._rules = HeaderRules(ignored)
        self._router = router
        self._preflights = 0
        #: Where a person can see prices and pay, if anywhere.
        self.shop_url: str | None = None

    @property
    def to_shop(self) -> dict[str, str]:
        return {"Location": self.shop_url or "", "Cache-Control": "no-store"}

    def leads_to_shop(self, client: ClientSide) -> bool:
        """Whether it is a browser that opens a page, and should see the shop if that is refused."""
        is_page = client.method == "GET" and "text/html" in client.headers.get("Accept", "")
        return is_page and self.shop_url is not None

    def withhold(self, *headers: str) -> None:
        """Keep these request headers from upstreams. Hooks still see them."""
        self._rules.withheld.extend(headers)
        undo_with_scope(lambda: self._rules.withheld.retract(headers))

    def exclude_cookies(self, *names: str) -> None:
        self._rules.excluded_cookies |= set(names)

    async def preflight(self, flow: Exchange, target: Target) -> None:
        """Let the app decide a preflight, with no body either way."""
        if self._preflights >= MAX_PREFLIGHTS:
            raise Refusal(503, "too many preflights at once; try again", reason="busy")
        request = flow.request
        ours = cors.set_aside(request.headers, self._rules.withheld)
        request.content = b""
        self._preflights += 1
        try:
            async with asyncio.timeout(PREFLIGHT_SECONDS):
                answer = await flow.ask(target)
        except TimeoutError:
            raise UpstreamFailed("timeout", "the app did not answer a preflight") from None
        finally:
            self._preflights -= 1
        flow.answer(cors.verdict_only(answer, ours))

    def distrust(self, *headers: str) -> None:
        """Drop these from upstreams' answers, since clients take them for the gateway's word."""
        self._rules.forged.extend(headers)

    def open(self, request: web.BaseRequest, kind: Kind, prefix: str, path: str) -> Exchange:
        """Like `begin`, in one of aiohttp's handlers."""
        return self.begin(client_of(request), kind, prefix, path)

    def begin(self, client: ClientSide, kind: Kind, prefix: str, path: str) -> Exchange:
        """Make the flow for `path`, which is what remains of the target after `prefix`."""
        proxy = self._proxy
        rules = self._rules
        headers = client.headers.copy()
        if headers.get(CONNECTION) == "keep-alive":
            headers.popone(CONNECTION)  # Most clients send it, and it asks for nothing.
        if has_special_headers := not rules.ignored.harmless.issuperset(headers):
            keep_end_to_end(headers, rules.ignored)
        origin = client.peer.origin
        if origin is None or origin.host != headers.get(HOST):
            origin = proxy.origin_of(client)
            # A proxy in front of us that passes a base path on reports the one that we stripped.
            if origin.prefix and strip_prefix(prefix, origin.prefix) is None:
                prefix = origin.prefix + prefix
        return Exchange(
            kind,
            Request(client.method, path, headers),
            origin.client_ip,
            prefix,
            proxy.dispatcher.pinned,
            client.serial,
            client=client,
            origin=origin,
            proxy=proxy,
            rules=rules,
            has_special_headers=has_special_headers,
        )

    async def serve(
        self,
        flow: Exchange,
        operation: Operation,
        action: Callable[[Exchange], Awaitable[None]],
        screened: bool = True,
    ) -> web.StreamResponse:
        """Run the request hooks, then `action` unless one answered; then `response` or `error`.

        A flow that is not `screened` has met the request hooks on another replica.
        """
        proxy = self._proxy
        request = flow.request
        hooks = flow.hooks
        recent = self._proxy.recent
        method, path = request.method, request.path
        flow.operation, flow.began = operation, perf_counter()
        if recent.count >= recent.timed_until:
            flow.timing = 0 if flow.serial % TIMED_ONE_IN else TIMED_ONE_IN
        recent.open[flow.serial] = flow
        try:
            if flow.has_special_headers and self._answered_preflight(flow):
                return SENT
            if len(recent.open) > proxy.surely_fits or proxy.draining:
                self._admit(flow)
            if screened and (pending := hooks.requestheaders.edit(flow)):
                await pending
            if request.stream is not True and flow.kind == "trickle":
                request.stream = True  # Segments go to readers as they are.
            elif request.stream is False and flow.response is None:
                # A `request` hook may change what is asked for, so it runs before the price is set.
                is_wanted_now = flow.payer or hooks.request.implementations
                await flow.buffer(None if is_wanted_now else request.unpaid_limit)
            if flow.response is not None:
                return self._answer_for_plugin(flow)
            if request.method is not method or request.path is not path:
                _check_target(request)
            await action(flow)
            return SENT
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if flow.interruption is None or task is None or task.uncancel():
                if not flow.client.ended:
                    self._failed(flow, ConnectionResetError())
                raise
            return self._failed(flow, flow.interruption)
        except Exception as error:
            return self._failed(flow, error)
        finally:
            if not flow.is_closed:
                flow.close()
            del recent.open[flow.serial]
            self._recorder.add(flow, method)
            hook = hooks.response if flow.error is None else hooks.error
            if hook.implementations and not flow.responded:
                hook.notify(flow)

    def _answered_preflight(self, flow: Exchange) -> bool:
        """One that `[cors]` allows has no credentials to show to the hooks, and reaches no app."""
        flow.upgrade = flow.client.upgrade()
        allowed = self._proxy.cors.screen(flow.client) if "Origin" in flow.client.headers else None
        if allowed is not None:
            flow.answer(allowed)
        return allowed is not None

    def _admit(self, flow: Exchange) -> None:
        proxy = self._proxy
        if (
            proxy.streams > proxy.settings.max_streams
            or proxy.streams + proxy.apps.size > proxy.descriptors
        ):
            self._router.rejections.labels("streams").value += 1
            raise Refusal(503, "too many open streams; try again", reason="too_many_streams")
        if proxy.draining and flow.awaited and flow.kind != "trickle":
            if flow.session is None:
                raise Refusal(503, "the gateway is shutting down", reason="draining")
            # A session's clock runs for as long as the gateway does, so it is served that long.
            flow.awaited = False

    def _answer_for_plugin(self, flow: Exchange) -> web.StreamResponse:
        assert flow.response is not None
        if flow.response.status_code >= 400:
            self._router.count_refusal("plugin")
            flow.response.headers.setdefault(REFUSAL, "plugin")
        flow.answer(flow.response)
        return SENT

    def _failed(self, flow: Exchange, error: Exception) -> web.StreamResponse:
        if isinstance(error, ConnectionError):
            refusal = Refusal(CLIENT_LEFT, "the client left", reason="client_left")
        else:
            refusal = self._router.translate(error)
        flow.error = refusal
        # Tracebacks lead back to the flow, whose bodies would then wait for the garbage collector.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        if flow.client.status or refusal.status == CLIENT_LEFT:
            flow.client.break_off(refusal)
            return SENT
        if refusal.status == 402 and self.shop_url is not None:
            refusal.fields = {**(refusal.fields or {"error": refusal.message})}
            refusal.fields["shop_url"] = self.shop_url
        response = self._router.refuse(refusal, flow.error_body)
        is_shut_out = refusal.status in (402, 403) and refusal.reason != "blocked"
        if is_shut_out and flow.payer is None and self.leads_to_shop(flow.client):
            response.set_status(303)
            response.headers.update(self.to_shop)
        if refusal.status == 402 and "Origin" in flow.client.headers:
            cors.open_to_all(response.headers)
        return response


def _check_target(request: Request) -> None:
    valid = TOKEN.fullmatch(request.method) and _PATH.fullmatch(request.path)
    if not valid or climbs(request.path.partition("?")[0]):
        raise Refusal(400, "a plugin made the method or path invalid", reason="bad_path")
