"""A listener's way onto the data path: it makes flows and runs their hooks."""

import asyncio
import re
import resource
from collections.abc import Awaitable, Callable, Iterable
from functools import cache
from inspect import isawaitable
from time import perf_counter
from typing import cast

from aiohttp import web
from aiohttp.http import RawRequestMessage

from ce_gateway.addresses.paths import climbs
from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, Kind, Request
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.proxy.destinations import Guard
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.headers import (
    HOP_BY_HOP,
    RESERVED,
    TOKEN,
    Names,
    Origin,
    forwarded_origin,
    trust_test,
)
from ce_gateway.proxy.http1.pool import Pool
from ce_gateway.proxy.http1.server import SENT, Client
from ce_gateway.proxy.http1.splice import Splicer
from ce_gateway.proxy.http1.writes import Writes
from ce_gateway.routing import CLIENT_LEFT, Operation, Router
from ce_gateway.routing.incoming import read_whole
from ce_gateway.runtime.logs import current_request
from ce_gateway.settings.sections import ProxySettings

#: File descriptors that streams may not use, so that heartbeats and payments still get in.
SPARE_DESCRIPTORS = 200
_PATH = re.compile(r"/[^\x00-\x20\x7f]*")
_FRAMING = ("host", "content-length", "expect")
_FORWARDED = ("x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-forwarded-prefix")


class Proxy:
    """What every listener's data path shares."""

    def __init__(self, settings: ProxySettings, hooks: Hooks) -> None:
        self.settings = settings
        self.hooks = hooks
        self.guard = Guard(hooks)
        self.tls = cache(settings.client_tls)
        self.pool = Pool(self.guard, self.tls)
        self.trusted = trust_test(settings.trusted_proxies)
        self.writes = Writes()
        self.splicer = Splicer()
        self.draining = False
        self.streams = 0
        #: Streams that a drain waits for.
        self.work = 0
        self.descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_DESCRIPTORS
        self.surely_fits = min(settings.max_streams, self.descriptors // 4)

    def origin_of(self, client: Client) -> Origin:
        headers = client.message.headers
        if self.trusted(client.ip):
            return forwarded_origin(headers, client.ip, client.scheme, self.trusted)
        # Nothing that this client says changes it, so its next request can use it again.
        client.origin = Origin(client.ip, client.ip, headers.get("Host", ""), client.scheme, "")
        return client.origin


class Front:
    """`ignored` headers are dropped before the hooks; `withheld` ones after, on the way out."""

    def __init__(self, proxy: Proxy, router: Router, ignored: Iterable[str] = ()) -> None:
        self.proxy = proxy
        self.pool = proxy.pool
        self.writes = proxy.writes
        self.hooks = proxy.hooks
        self.settings = proxy.settings
        self.patience = proxy.settings.response_header_timeout
        self.ignored = Names([*HOP_BY_HOP, *RESERVED, *ignored])
        self.withheld = Names([*HOP_BY_HOP, *_FRAMING, *_FORWARDED])
        self._router = router

    def open(self, request: web.BaseRequest, kind: Kind, prefix: str, path: str) -> Exchange:
        """Begin a flow for `path`, which is what remains of the target after `prefix`."""
        return Exchange(self, cast(Client, request.protocol), kind, prefix, path)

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
        proxy, hooks, flow, reply = self.proxy, self.hooks, exchange.flow, exchange.reply
        request = flow.request
        method, path = request.method, request.path
        current_request.set(flow.serial)
        began = perf_counter()
        proxy.streams += 1
        proxy.work += awaited
        operation.in_flight.value += 1
        try:
            if exchange.unusual:
                _check_framing(exchange.client.message)
            if proxy.streams > proxy.surely_fits or proxy.draining:
                self._admit(flow, awaited)
            for plugin in hooks.requestheaders.implementations if screened else ():
                if (pending := plugin.invoke(flow)) is not None and isawaitable(pending):
                    await plugin.finish(pending)
                if flow.response is not None:
                    break  # No later plugin may undo a refusal.
            if request.stream is not True:
                if flow.kind == "trickle":
                    request.stream = True  # Segments go to readers as they are.
                elif request.stream is False and flow.response is None:
                    await self._buffer(exchange)
            if flow.response is not None:
                if flow.response.status_code >= 400:
                    self._router.count_refusal("plugin")
                exchange.answer(flow.response)
                return SENT
            if request.method is not method or request.path is not path:
                _check_target(request)
            await action(exchange)
            return SENT
        except asyncio.CancelledError:
            if exchange.interruption is None or exchange.client.task.uncancel():
                if not reply.ended:
                    self._failed(exchange, ConnectionResetError())
                raise
            return self._failed(exchange, exchange.interruption)
        except Exception as error:
            return self._failed(exchange, error)
        finally:
            exchange.close()
            proxy.streams -= 1
            proxy.work -= awaited
            operation.in_flight.value -= 1
            status = reply.status or (flow.error.status if flow.error else 500)
            operation.record(method, status, perf_counter() - began)
            hook = hooks.response if flow.error is None else hooks.error
            if hook.implementations and not exchange.responded:
                hook.notify(flow=flow)

    def _admit(self, flow: Flow, awaited: bool) -> None:
        proxy = self.proxy
        if (
            proxy.streams > self.settings.max_streams
            or proxy.streams + len(self.pool.connections) > proxy.descriptors
        ):
            self._router.rejections.labels("streams").value += 1
            raise Refusal(503, "too many open streams; try again", reason="too_many_streams")
        if proxy.draining and awaited and flow.kind != "trickle":
            raise Refusal(503, "the gateway is shutting down", reason="draining")

    async def _buffer(self, exchange: Exchange) -> None:
        flow = exchange.flow
        limit, seconds = self.settings.max_buffered_body, self.settings.buffered_body_timeout
        flow.request.content = await read_whole(exchange.request, limit, seconds, 413)
        for plugin in self.hooks.request.implementations:
            await plugin.call({"flow": flow})
            if flow.response is not None:
                return

    def _failed(self, exchange: Exchange, error: Exception) -> web.StreamResponse:
        if isinstance(error, ConnectionError):
            refusal = Refusal(CLIENT_LEFT, "the client left", reason="client_left")
        else:
            refusal = self._router.translate(error)
        exchange.flow.error = refusal
        if exchange.reply.status or refusal.status == CLIENT_LEFT:
            exchange.reply.break_off()
            return SENT
        return self._router.refuse(refusal)


def _check_framing(message: RawRequestMessage) -> None:
    codings = [coding.lower() for coding in message.headers.getall("Transfer-Encoding", ())]
    if codings and (codings != ["chunked"] or message.version < (1, 1)):
        text = 'Transfer-Encoding must be "chunked" alone, over HTTP/1.1'
        raise Refusal(400, text, reason="bad_framing")
    if message.headers.get("Expect", "100-continue").lower() != "100-continue":
        raise Refusal(417, 'only "Expect: 100-continue" is supported', reason="bad_expectation")


def _check_target(request: Request) -> None:
    valid = TOKEN.fullmatch(request.method) and _PATH.fullmatch(request.path)
    if not valid or climbs(request.path.partition("?")[0]):
        raise Refusal(400, "a plugin made the method or path invalid", reason="bad_path")
