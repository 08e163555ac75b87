"""Reading a request's body."""

import asyncio
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from typing import Protocol, cast

from aiohttp import StreamReader, web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.web_protocol import RequestPayloadError

from ce_gateway.errors import Refusal
from ce_gateway.runtime.buffers import Buffers


class _Connection(Protocol):
    """What a request's `protocol` offers."""

    @property
    def buffers(self) -> Buffers: ...
    def invite(self) -> None: ...
    def stalled(self) -> AbstractContextManager[None]:
        """Meanwhile it may be closed, if descriptors run short."""


#: The places of the router that is serving this request.
current_places: ContextVar["Places | None"] = ContextVar("current_places", default=None)


class Places:
    """How many requests a router serves at once. One that waits for its client takes none."""

    def __init__(self, limit: int, on_full: Callable[[], None]) -> None:
        self.limit = limit
        self.taken = 0
        self._on_full = on_full

    def require_one(self) -> None:
        if self.taken >= self.limit:
            self._on_full()
            raise Refusal(503, "too many requests at once; try again", reason="busy")


def invite_body(request: web.BaseRequest) -> None:
    """Answer `Expect: 100-continue`. Call it only once the body is wanted."""
    cast(_Connection, request.protocol).invite()


async def read_some(body: StreamReader) -> bytes:
    """The next bytes of a request body, or none at its end."""
    try:
        return await body.readany()
    except (RequestPayloadError, HttpProcessingError) as error:
        text = f"malformed request body: {parser_cause(getattr(error, 'message', str(error)))}"
        raise Refusal(400, text, reason="bad_framing") from None


async def read_whole(request: web.BaseRequest, limit: int, seconds: float, too_large: int) -> bytes:
    body = request.content
    if body.is_eof():
        size = len(whole := body.read_nowait())
    elif (size := request.content_length or 0) <= limit:
        places = current_places.get() or Places(1, lambda: None)
        places.taken -= 1
        try:
            size = len(whole := await _wait_for(request, limit, seconds))
            places.require_one()
        finally:
            places.taken += 1
    if size > limit:
        raise Refusal(too_large, f"the body is larger than {limit} bytes", reason="body_too_large")
    return whole


async def _wait_for(request: web.BaseRequest, limit: int, seconds: float) -> bytes:
    connection, whole, evicted = cast(_Connection, request.protocol), bytearray(), False

    def evict() -> None:
        nonlocal evicted
        evicted = True
        whole.clear()
        if not deadline.expired():
            deadline.reschedule(0)

    connection.invite()
    with suppress(TimeoutError), connection.stalled(), connection.buffers.holding(evict) as count:
        async with asyncio.timeout(seconds) as deadline:
            while len(whole) <= limit and (part := await read_some(request.content)):
                whole += part
                count(len(part))
        if not evicted:
            return bytes(whole)
    if evicted:
        text = "too many bodies are being read at once; try again"
        raise Refusal(503, text, reason="buffers_full", headers={"Retry-After": "1"})
    raise Refusal(408, f"the body took over {seconds:g} s", reason="body_timeout")


def parser_cause(message: str) -> str:
    """aiohttp's reason, without the bytes of the request that it quotes."""
    return " ".join(re.split(r"""\s+b['"]""", message, maxsplit=1)[0].split()).rstrip(":")[:120]
