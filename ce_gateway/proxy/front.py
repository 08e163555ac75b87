"""A listener's way onto the data path: it makes flows and runs their hooks."""

import asyncio
import re
import resource
from collections.abc import Awaitable, Callable, Iterable
from functools import cache
from time import perf_counter
from typing import cast

from aiohttp import web

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, Kind, Request
from ce_gateway.hooks import Hooks
from ce_gateway.logs import current_request
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.guard import Guard
from ce_gateway.proxy.headers import (
    HOP_BY_HOP,
    RESERVED,
    TOKEN,
    Names,
    Origin,
    end_to_end,
    forwarded_origin,
    trust_test,
)
from ce_gateway.proxy.paths import climbs, strip_prefix
from ce_gateway.proxy.pool import Pool
from ce_gateway.proxy.server import SENT, SENT_AND_CLOSE, Client, read_whole
from ce_gateway.routing import CLIENT_LEFT, Operation, Router
from ce_gateway.sections import ProxySettings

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
        self.draining = False
        self.streams = 0
        #: Streams that a drain waits for.
        self.work = 0
        self.descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_DESCRIPTORS


class Front:
    """`ignored` headers are dropped before the hooks; `withheld` ones after, on the way out."""

    def __init__(self, proxy: Proxy, router: Router, ignored: Iterable[str] = ()) -> None:
        self.proxy = proxy
        self.hooks = proxy.hooks
        self.settings = proxy.settings
        self.withheld = Names([*HOP_BY_HOP, *_FRAMING, *_FORWARDED])
        self._ignored = Names([*HOP_BY_HOP, *RESERVED, *ignored])
        self._router = router

    def open(self, request: web.BaseRequest, kind: Kind, prefix: str, path: str) -> Exchange:
        """Begin a flow for `path`, which is what remains of the target after `prefix`."""
        client, headers = cast(Client, request.protocol), request.headers
        if self.settings.trusted_proxies and self.proxy.trusted(client.ip):
            origin = forwarded_origin(headers, client.ip, client.scheme, self.proxy.trusted)
        else:
            origin = Origin(client.ip, client.ip, headers.get("Host", ""), client.scheme, "")
        inbound = Request(request.method, path, end_to_end(headers, self._ignored))
        if origin.prefix and strip_prefix(prefix, origin.prefix) is None:
            # A front proxy that passes a base path on has reported the same one that we stripped.
            prefix = origin.prefix + prefix
        flow = Flow(kind, inbound, origin.client_ip, prefix)
        return Exchange(self, request, flow, origin)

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
        proxy, flow, reply = self.proxy, exchange.flow, exchange.reply
        current_request.set(flow.id)
        began = perf_counter()
        proxy.streams += 1
        proxy.work += awaited
        operation.in_flight.value += 1
        try:
            self._admit(exchange, awaited)
            if screened and self.hooks.requestheaders.implementations:
                await self._screen(exchange)
            if flow.response is None:
                await action(exchange)
            else:
                if flow.response.status_code >= 400:
                    self._router.count_refusal("plugin")
                exchange.answer(flow.response)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if exchange.interruption is None or task is None or task.uncancel():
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
            operation.record(exchange.request.method, status, perf_counter() - began)
            if not exchange.responded:
                hook = self.hooks.response if flow.error is None else self.hooks.error
                if hook.implementations:
                    hook.notify(flow=flow)
        if reply.client.writing_paused:
            await reply.client.drain()
        return SENT if reply.keep_alive else SENT_AND_CLOSE

    def _admit(self, exchange: Exchange, awaited: bool) -> None:
        proxy, headers = self.proxy, exchange.request.headers
        if "Transfer-Encoding" in headers and (
            [coding.lower() for coding in headers.getall("Transfer-Encoding")] != ["chunked"]
            or exchange.request.version < (1, 1)
        ):
            text = 'Transfer-Encoding must be "chunked" alone, over HTTP/1.1'
            raise Refusal(400, text, reason="bad_framing")
        if "Expect" in headers and headers["Expect"].lower() != "100-continue":
            raise Refusal(417, 'only "Expect: 100-continue" is supported', reason="bad_expectation")
        if (
            proxy.streams > self.settings.max_streams
            or proxy.streams + len(proxy.pool.connections) > proxy.descriptors
        ):
            self._router.rejections.labels("streams").value += 1
            raise Refusal(503, "too many open streams; try again", reason="too_many_streams")
        if proxy.draining and awaited and exchange.flow.kind != "trickle":
            raise Refusal(503, "the gateway is shutting down", reason="draining")

    async def _screen(self, exchange: Exchange) -> None:
        flow = exchange.flow
        request = flow.request
        method, path = request.method, request.path
        await self.hooks.requestheaders.until_answered(flow)
        if request.stream is False and flow.response is None:
            limit, seconds = self.settings.max_buffered_body, self.settings.buffered_body_timeout
            request.content = await read_whole(exchange.request, limit, seconds, 413)
            await self.hooks.request.until_answered(flow)
        if (request.method is not method or request.path is not path) and (
            not TOKEN.fullmatch(request.method)
            or not _PATH.fullmatch(request.path)
            or climbs(request.path.partition("?")[0])
        ):
            raise Refusal(400, "a plugin made the method or path invalid", reason="bad_path")

    def _failed(self, exchange: Exchange, error: Exception) -> web.StreamResponse:
        if isinstance(error, ConnectionError):
            refusal = Refusal(CLIENT_LEFT, "the client left", reason="client_left")
        else:
            refusal = self._router.translate(error)
        exchange.flow.error = refusal
        if exchange.reply.status or refusal.status == CLIENT_LEFT:
            exchange.reply.break_off()
            return SENT_AND_CLOSE
        return self._router.refuse(refusal)
