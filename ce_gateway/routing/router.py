"""Control routes: a small router, and one place where errors become answers."""

import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from time import perf_counter
from typing import Any
from urllib.parse import quote

from aiohttp import web

from ce_gateway.errors import REFUSAL, Refusal
from ce_gateway.metrics import Metrics, Series
from ce_gateway.money import usd_text
from ce_gateway.routing.incoming import ConcurrencyLimit, current_limit
from ce_gateway.routing.json_bodies import json_response
from ce_gateway.routing.recent import MAX_TEXT, FlowRecord, Recent, masked_headers
from ce_gateway.runtime.logs import current_request
from ce_gateway.runtime.scope import undo_with_scope

log = logging.getLogger(__name__)
access_log = logging.getLogger("ce_gateway.access")

Handler = Callable[..., Awaitable[web.StreamResponse]]

CLIENT_LEFT = 499
#: The refusals after which a connection takes no further request.
_CLOSING = ("body_timeout", "body_too_large", "bad_framing", "buffers_full", "draining")
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})


class Operation:
    """The HTTP metrics of one route, bound once."""

    def __init__(self, name: str, metrics: Metrics, logged: bool) -> None:
        self.name = name
        self.is_logged = logged
        self._requests = metrics.counter(
            "http_requests_total", "Requests answered.", ("operation", "method", "status")
        )
        self.duration = metrics.histogram(
            "http_request_duration_seconds", "Time to the end of the answer.", ("operation",)
        ).labels(name)
        self.in_flight = metrics.gauge(
            "http_requests_in_flight", "Requests being served.", ("operation",)
        ).labels(name)

    def count(self, method: str, status: int) -> Series:
        return self._requests.labels(self.name, _known(method), str(status))

    def observe(self, record: FlowRecord) -> None:
        """Count a request to one of the gateway's own routes."""
        self.count(record.method, record.status).value += 1
        self.duration.observe(record.ended - record.began)
        if self.is_logged:
            self.log(record)

    def log(self, record: FlowRecord) -> None:
        """No path: session, proxy and channel URLs are credentials."""
        usd = None if record.charge_usd is None else usd_text(record.charge_usd)
        parts = {"client": record.client or "-", "runner": record.runner, "rail": record.rail}
        parts |= {"payer": record.payer, "usd": usd}
        # A value with a space in it must not pass for a further field.
        who = " ".join(f"{name}={quote(str(text), ':')}" for name, text in parts.items() if text)
        method = _known(record.method)
        took = (record.ended - record.began) * 1000
        access_log.info("%s %s %d %.1f ms %s", method, self.name, record.status, took, who)


class Router:
    """One API. `errors` gives the status of each of its named errors, and `body` their shape."""

    def __init__(
        self,
        role: str,
        metrics: Metrics,
        access_logged: bool = False,
        *,
        errors: Mapping[type[Exception], int] | None = None,
        body: Callable[[str], object] = lambda message: {"error": message},
        limit: int = 4096,
        recent: Recent | None = None,
    ) -> None:
        self._recent = recent
        self._role = role
        self._metrics = metrics
        self._access_logged = access_logged
        self._errors = errors or {}
        self._body = body
        self._running = ConcurrencyLimit(limit, self._count_rejection)
        self._routes: list[tuple[re.Pattern[str], str, Handler, Operation]] = []
        self._unmatched = self.operation("unmatched")
        self._refusals = metrics.counter(
            "refusals_total", "Requests refused by the gateway.", ("role", "reason")
        )
        self.rejections = metrics.counter(
            "http_admission_rejections_total", "Requests past a concurrency limit.", ("pool",)
        )

    def add(self, method: str, pattern: str, handler: Handler) -> None:
        """Route `method` to `handler(request, **segments)`. `{name}` matches one raw segment."""
        regex = re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/]+)", re.escape(pattern))
        route = re.compile(regex), method, handler, self.operation(handler.__name__)
        self._routes.append(route)
        undo_with_scope(lambda: self._routes.remove(route))

    def operation(self, name: str) -> Operation:
        return Operation(name, self._metrics, self._access_logged)

    async def __call__(
        self, request: web.BaseRequest, path: str | None = None
    ) -> web.StreamResponse:
        began = perf_counter()
        status = CLIENT_LEFT
        operation = self._unmatched
        refusal = None
        try:
            try:
                handler, segments, operation = self._match(
                    request.method, request.rel_url.raw_path if path is None else path
                )
                response = await self._run(operation, handler, request, segments)
            except Exception as error:
                if request.writer.output_size:
                    raise ConnectionResetError("the answer broke off") from error
                response = self.refuse(refusal := self.translate(error).with_traceback(None))
            status = response.status
            return response
        finally:
            self._observe(operation, request, status, began, refusal)

    def translate(self, error: BaseException) -> Refusal:
        if isinstance(error, Refusal):
            return error
        for kind in type(error).__mro__:
            if kind in self._errors:
                reason = re.sub(r"(?<!^)(?=[A-Z])", "_", type(error).__name__).lower()
                return Refusal(self._errors[kind], str(error), reason=reason)
        log.error("%s: unexpected failure", self._role, exc_info=error)
        return Refusal(500, "internal error", reason="internal_error")

    def refuse(
        self, error: BaseException, shape: Callable[[Refusal], object] | None = None
    ) -> web.Response:
        refusal = self.translate(error)
        self.count_refusal(refusal.reason)
        # A message may quote bytes of the request that are not UTF-8.
        message = refusal.message.encode(errors="replace").decode()
        headers = {
            REFUSAL: refusal.header_value,
            **(refusal.headers or {}),
        }
        body = shape(refusal) if shape else refusal.fields or self._body(message)
        response = json_response(body, refusal.status, headers)
        if refusal.reason in _CLOSING:
            response.force_close()
        return response

    def reject(self, error: Exception, request: web.BaseRequest | str) -> web.Response:
        """Refuse a request that got no further than routing. A malformed one is only an address."""
        response = self.refuse(refusal := self.translate(error))
        self._observe(self._unmatched, request, response.status, perf_counter(), refusal)
        return response

    def _observe(
        self,
        operation: Operation,
        request: web.BaseRequest | str,
        status: int,
        began: float,
        refusal: Refusal | None,
    ) -> None:
        """Of the gateway's own routes, only refusals are listed among the flows."""
        if isinstance(request, str):
            method, path, client = "", "", request
        else:
            method = request.method
            path = request.raw_path[:MAX_TEXT]
            client = request.remote or ""
        serial = current_request.get()
        times = (began, perf_counter())
        record = FlowRecord(0, serial, operation.name, method, path, client, status, *times)
        operation.observe(record)
        if refusal is not None and self._recent is not None:
            record.number = self._recent.count + 1
            record.refused(refusal)
            if self._recent.add(record) and not isinstance(request, str):
                record.request_headers = masked_headers(request.headers)

    def count_refusal(self, reason: str) -> None:
        self._refusals.labels(self._role, reason).value += 1

    def _count_rejection(self) -> None:
        self.rejections.labels(self._role).value += 1

    def _match(self, method: str, path: str) -> tuple[Handler, dict[str, str], Operation]:
        allowed = []
        for regex, accepts, handler, operation in self._routes:
            if found := regex.fullmatch(path):
                if accepts == method or (method, accepts) == ("HEAD", "GET"):
                    return handler, found.groupdict(), operation
                allowed.append(accepts)
        if allowed:
            allow = ", ".join(sorted(set(allowed)))
            raise Refusal(405, f"use {allow}", reason="wrong_method", headers={"Allow": allow})
        raise Refusal(404, "no such route", reason="no_route")

    async def _run(
        self, operation: Operation, handler: Handler, request: web.BaseRequest, segments: Any
    ) -> web.StreamResponse:
        self._running.require_room()
        self._running.taken += 1
        token = current_limit.set(self._running)
        operation.in_flight.value += 1
        try:
            return await handler(request, **segments)
        finally:
            current_limit.reset(token)
            self._running.taken -= 1
            operation.in_flight.value -= 1


def _known(method: str) -> str:
    return method if method in _METHODS else "OTHER"
