"""A listener's way onto the data path: it makes flows and runs their hooks."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from time import perf_counter
from typing import Protocol, cast

from aiohttp import web

from ce_gateway.addresses.paths import climbs
from ce_gateway.addresses.target import TOKEN, Target
from ce_gateway.errors import REFUSAL, Refusal
from ce_gateway.flow import Flow, Kind, Request
from ce_gateway.proxy import cors
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.records import add_cause, add_headers, record_of
from ce_gateway.proxy.shared import HeaderRules, Proxy
from ce_gateway.proxy.sides import SENT, ClientSide, UpstreamFailed
from ce_gateway.routing import Router
from ce_gateway.routing.incoming import read_whole
from ce_gateway.routing.router import CLIENT_LEFT, Operation
from ce_gateway.runtime.scope import undo_with_scope

_PATH = re.compile(r"/[^\x00-\x20\x7f]*")
#: They take no slot, so they have bounds of their own.
MAX_PREFLIGHTS, PREFLIGHT_SECONDS = 256, 10


class _Serving(Protocol):
    side: ClientSide


class Front:
    def __init__(self, proxy: Proxy, router: Router, ignored: Iterable[str] = ()) -> None:
        self._proxy = proxy
        self._rules = HeaderRules(ignored)
        self._router = router
        self._preflights = 0
        #: Like `open`, given the `ClientSide`.
        self.begin = partial(Exchange, proxy, self._rules)

    def withhold(self, *headers: str) -> None:
        """Keep these request headers from upstreams. Hooks still see them."""
        self._rules.withheld.extend(headers)
        undo_with_scope(lambda: self._rules.withheld.retract(headers))

    def exclude_cookies(self, *names: str) -> None:
        self._rules.excluded_cookies |= set(names)

    async def preflight(self, exchange: Exchange, target: Target) -> None:
        """Let the app decide a preflight, with no body either way."""
        if self._preflights >= MAX_PREFLIGHTS:
            raise Refusal(503, "too many preflights at once; try again", reason="busy")
        request = exchange.flow.request
        ours, request.content = cors.set_aside(request.headers, self._rules.withheld), b""
        self._preflights += 1
        try:
            async with asyncio.timeout(PREFLIGHT_SECONDS):
                answer = await exchange.ask(target)
        except TimeoutError:
            raise UpstreamFailed("timeout", "the app did not answer a preflight") from None
        finally:
            self._preflights -= 1
        exchange.answer(cors.verdict_only(answer, ours))

    def distrust(self, *headers: str) -> None:
        """Drop these from upstreams' answers, since clients take them for the gateway's word."""
        self._rules.forged.extend(headers)

    def open(self, request: web.BaseRequest, kind: Kind, prefix: str, path: str) -> Exchange:
        """Begin a flow for `path`, which is what remains of the target after `prefix`."""
        return self.begin(cast(_Serving, request.protocol).side, kind, prefix, path)

    async def serve(
        self,
        exchange: Exchange,
        operation: Operation,
        action: Callable[[Exchange], Awaitable[None]],
        *,
        screened: bool = True,
        awaited: bool = True,
    ) -> web.StreamResponse:
        """Run the request hooks, then `action` unless one answered; then `response` or `error`.

        A drain waits for `awaited` flows, and refuses new ones. A flow that is not `screened` has
        met the request hooks on another replica.
        """
        proxy, flow, client = self._proxy, exchange.flow, exchange.client
        request, hooks = flow.request, flow.hooks
        method, path = request.method, request.path
        exchange.operation, exchange.began = operation.name, perf_counter()
        recent = proxy.recent
        exchange.awaited, recent.open[flow.serial] = awaited, exchange
        operation.in_flight.value += 1
        try:
            if exchange.unusual:
                exchange.wish = client.wish()
                # A preflight has no credentials to show to the hooks, and this one reaches no app.
                if "Origin" in client.headers and (allowed := proxy.cors.screen(client)):
                    exchange.answer(allowed)
                    return SENT
            if len(recent.open) > proxy.surely_fits or proxy.draining:
                self._admit(flow, awaited)
            if screened and (pending := hooks.requestheaders.edit(flow)):
                await pending
            if request.stream is not True:
                if flow.kind == "trickle":
                    request.stream = True  # Segments go to readers as they are.
                elif request.stream is False and flow.response is None:
                    await self._buffer(exchange)
            if flow.response is not None:
                if flow.response.status_code >= 400:
                    self._router.count_refusal("plugin")
                    flow.response.headers.setdefault(REFUSAL, "plugin")
                exchange.answer(flow.response)
                return SENT
            if request.method is not method or request.path is not path:
                _check_target(request)
            await action(exchange)
            return SENT
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if exchange.interruption is None or task is None or task.uncancel():
                if not client.ended:
                    self._failed(exchange, ConnectionResetError())
                raise
            return self._failed(exchange, exchange.interruption)
        except Exception as error:
            return self._failed(exchange, error)
        finally:
            exchange.close()
            operation.in_flight.value -= 1
            status = client.status or (flow.error.status if flow.error else 500)
            ended = perf_counter()
            operation.record(method, status, ended - exchange.began, flow)
            del recent.open[flow.serial]
            record = record_of(exchange, status, ended, number := recent.count + 1)
            if status < 400 and recent.details <= 0 and flow.error is None:
                recent.count = number
                recent.ended.append(record)
            else:
                add_cause(record, exchange)
                if recent.add(record):
                    add_headers(record, exchange)
            hook = hooks.response if flow.error is None else hooks.error
            if hook.implementations and not exchange.responded:
                hook.notify(flow)

    def _admit(self, flow: Flow, awaited: bool) -> None:
        proxy = self._proxy
        if (
            proxy.streams > proxy.settings.max_streams
            or proxy.streams + proxy.apps.size > proxy.descriptors
        ):
            self._router.rejections.labels("streams").value += 1
            raise Refusal(503, "too many open streams; try again", reason="too_many_streams")
        if proxy.draining and awaited and flow.kind != "trickle":
            raise Refusal(503, "the gateway is shutting down", reason="draining")

    async def _buffer(self, exchange: Exchange) -> None:
        flow, settings = exchange.flow, self._proxy.settings
        limit, seconds = (
            flow.request.limit or settings.max_buffered_body,
            settings.buffered_body_timeout,
        )
        flow.request.content = await read_whole(exchange.request, limit, seconds, 413)
        if pending := flow.hooks.request.edit(flow):
            await pending

    def _failed(self, exchange: Exchange, error: Exception) -> web.StreamResponse:
        if isinstance(error, ConnectionError):
            refusal = Refusal(CLIENT_LEFT, "the client left", reason="client_left")
        else:
            refusal = self._router.translate(error)
        exchange.flow.error = refusal
        if exchange.client.status or refusal.status == CLIENT_LEFT:
            exchange.client.break_off(refusal)
            return SENT
        response = self._router.refuse(refusal, exchange.flow.error_body)
        if refusal.status == 402 and "Origin" in exchange.client.headers:
            cors.open_to_all(response.headers)
        return response


def _check_target(request: Request) -> None:
    valid = TOKEN.fullmatch(request.method) and _PATH.fullmatch(request.path)
    if not valid or climbs(request.path.partition("?")[0]):
        raise Refusal(400, "a plugin made the method or path invalid", reason="bad_path")
