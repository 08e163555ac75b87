"""Reading a request's body."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, cast

from aiohttp import StreamReader, web
from aiohttp.http_exceptions import HttpProcessingError

from ce_gateway.errors import Refusal
from ce_gateway.runtime.buffers import Buffers, buffers_full

_LARGE, _CRUMB = 1 << 20, 4096


class _Client(Protocol):
    """What reading a body asks of a `ClientSide`."""

    buffers: Buffers

    def invite(self) -> None: ...
    def stalled(self) -> AbstractContextManager[None]: ...


#: The limit of the router that is serving this request.
current_limit: ContextVar["ConcurrencyLimit | None"] = ContextVar("current_limit", default=None)


class ConcurrencyLimit:
    """How many requests a router serves at once. One that waits for its client does not count."""

    def __init__(self, limit: int, on_full: Callable[[], None]) -> None:
        self.limit = limit
        self.taken = 0
        self._on_full = on_full

    def require_room(self) -> None:
        if self.taken >= self.limit:
            self._on_full()
            raise Refusal(503, "too many requests at once; try again", reason="busy")


def client_of(request: web.BaseRequest) -> Any:
    """The `ClientSide` that a handler's request stands for."""
    return cast(Any, request.protocol).side


def invite_body(request: web.BaseRequest) -> None:
    """Answer `Expect: 100-continue`. Call it only once the body is wanted."""
    client_of(request).invite()


async def read_some(body: StreamReader) -> bytes:
    """The next bytes of a request body, or none at its end."""
    try:
        return await body.readany()
    except (web.RequestPayloadError, HttpProcessingError) as error:
        text = f"malformed request body: {parser_cause(getattr(error, 'message', str(error)))}"
        raise Refusal(400, text, reason="bad_framing") from None


async def read_whole(request: web.BaseRequest, limit: int, seconds: float, status: int) -> bytes:
    """`status` is the answer to a body that is larger than `limit`."""
    body = request.content
    if body.is_eof():
        size = len(whole := body.read_nowait())
    elif (size := request.content_length or 0) <= limit:
        running = current_limit.get() or ConcurrencyLimit(1, lambda: None)
        running.taken -= 1
        try:
            read = partial(read_some, body)
            size = len(whole := await gather_body(client_of(request), read, limit, seconds))
            running.require_room()
        finally:
            running.taken += 1
    if size > limit:
        raise too_large(status, limit)
    return whole


async def gather_body(
    client: _Client,
    read: Callable[[], Awaitable[bytes]],
    limit: int,
    seconds: float,
    start: bytes = b"",
) -> bytes:
    """The body, which begins with `start`, or as much of it as shows that it is over `limit`."""
    parts = [start]
    size = len(start)
    evicted = False

    def evict() -> None:
        nonlocal evicted
        evicted = True
        parts.clear()
        with suppress(RuntimeError):  # Its deadline may have passed, or be over with.
            deadline.reschedule(0)

    client.invite()
    try:
        with suppress(TimeoutError), client.stalled():
            async with asyncio.timeout(seconds) as deadline:
                while size <= limit and not evicted and (part := await read()):
                    # Many buffers that grow at once are copied at once. Crumbs are still merged.
                    if parts and len(parts[-1]) + len(part) < _CRUMB:
                        parts[-1] += part
                    else:
                        parts.append(part)
                    size += len(part)
                    client.buffers.count(evict, size)
            # A large join lets go of the GIL, so in a thread it does not hold the loop.
            join = partial(b"".join, parts.copy())
            whole = await asyncio.to_thread(join) if size > _LARGE else join()
            if not evicted:
                return whole
    finally:
        parts.clear()
        client.buffers.count(evict, 0)
    if evicted:
        raise buffers_full()
    raise Refusal(408, f"the body took over {seconds:g} s", reason="body_timeout")


def too_large(status: int, limit: int) -> Refusal:
    return Refusal(status, f"the body is larger than {limit} bytes", reason="body_too_large")


def parser_cause(message: str) -> str:
    """aiohttp's reason, without the bytes of the request that it quotes."""
    return " ".join(re.split(r"""\s+b['"]""", message, maxsplit=1)[0].split()).rstrip(":")[:120]
