"""Bodies as streams of chunks, for the paths on which a plugin sees them."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow
from ce_gateway.proxy.sides import UpstreamFailed

log = logging.getLogger(__name__)

T = TypeVar("T")


async def chunks(read: Callable[[], Awaitable[bytes]]) -> AsyncIterator[bytes]:
    while chunk := await read():
        yield chunk


async def mapped(
    body: AsyncIterator[bytes], function: Callable[[bytes], bytes]
) -> AsyncIterator[bytes]:
    """As in mitmproxy, the function is called once more at the end, with no bytes."""
    async for chunk in body:
        if chunk:
            yield apply(function, chunk)
    yield apply(function, b"")


def apply(function: Callable[[bytes], bytes], chunk: bytes) -> bytes:
    if type(result := tell(function, chunk)) is bytes:
        return result
    return tell(b"".join, [result])


def apply_whole(function: Callable[[bytes], bytes], body: bytes) -> bytes:
    return (body and apply(function, body)) + apply(function, b"")


def chained(
    first: Callable[[bytes], bytes], second: Callable[[bytes], bytes]
) -> Callable[[bytes], bytes]:
    """`second` gets no bytes only at the end, even if `first` holds a chunk back."""

    def both(chunk: bytes) -> bytes:
        mapped = apply(first, chunk)
        return (mapped and second(mapped)) if chunk else apply_whole(second, mapped)

    return both


def show(observer: Callable[[bytes], object], body: bytes) -> None:
    """A whole body, for a function that expects chunks and then no bytes."""
    for chunk in (body, b"") if body else (b"",):
        tell(observer, chunk)


def tell(function: Callable[[Any], T], value: object) -> T:
    """Call a plugin's function. Its failure cuts the flow."""
    try:
        return function(value)
    except Refusal:
        raise
    except Exception as error:
        log.exception("a plugin's stream function failed")
        raise Refusal(500, "a gateway plugin failed", reason="plugin_error") from error


async def collected(body: AsyncIterator[bytes], limit: int, flow: Flow) -> bytes:
    whole = bytearray()
    async for chunk in body:
        whole += chunk
        flow.keep(len(chunk))
        if len(whole) > limit:
            raise UpstreamFailed("too_large", "the app's answer exceeds proxy.max_buffered_body")
    return bytes(whole)
