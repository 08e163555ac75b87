"""Splits a stream into server-sent events for the `sse_event` hook."""

import re
import zlib
from collections.abc import AsyncIterator
from operator import attrgetter

from ce_gateway.flow import Flow, SseEvent
from ce_gateway.proxy.sides import UpstreamFailed

_LINE_END = re.compile(r"\r\n|\r|\n")
_BOM = b"\xef\xbb\xbf"
_INFLATE_STEP = 256 << 10
_dropped = attrgetter("dropped")


class EventSplitter:
    """Yields each event's bytes, blank line included, wherever the chunks were cut."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pending = bytearray()
        self._in_line = False
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        events = []
        for piece in data.splitlines(keepends=True):
            self._pending += piece
            ends_crlf = self._after_cr and piece == b"\n"
            self._after_cr = piece.endswith(b"\r")
            blank = piece in (b"\n", b"\r", b"\r\n") and not self._in_line and not ends_crlf
            self._in_line = not piece.endswith((b"\n", b"\r"))
            if len(self._pending) > self._limit:
                raise UpstreamFailed("too_large", "an event exceeds proxy.max_buffered_body")
            if blank or (ends_crlf and len(self._pending) == 1):
                events.append(self.rest())
        return events

    def rest(self) -> bytes:
        rest = bytes(self._pending)
        self._pending.clear()
        return rest


async def edited(raw: bytes, flow: Flow) -> bytes:
    """One event after the plugins. Unchanged, it keeps its bytes."""
    text = raw.decode(errors="surrogateescape")
    data: list[str] = []
    named: dict[str, str] = {}
    others: list[str] = []
    for line in filter(None, _LINE_END.split(text)):
        name, _, value = line.partition(":")
        if name == "data":
            data.append(value.removeprefix(" "))
        elif name in ("event", "id"):
            named[name] = value.removeprefix(" ")
        else:
            others.append(line)
    if not data:
        return raw
    before = ("\n".join(data), named.get("event"), named.get("id"))
    event = SseEvent(*before)
    if pending := flow.hooks.sse_event.edit((flow, event), _dropped):
        await pending
    if event.dropped:
        # These two belong to the stream: a client that reconnects needs them.
        others, event.event = [line for line in others if line.startswith("retry:")], None
    elif (event.data, event.event, event.id) == before:
        return raw
    for name, field in (("event", event.event), ("id", event.id)):
        if field is not None:
            others.append(f"{name}: {_LINE_END.sub(' ', field)}")
    data = [] if event.dropped else _LINE_END.split(event.data)
    if not (lines := [*others, *(f"data: {line}" for line in data)]):
        return b""
    # An event that the app left unfinished stays unfinished, so clients still discard it.
    ending = "\n\n" if _LINE_END.split(text)[-2:] == ["", ""] else ""
    return ("\n".join(lines) + ending).encode(errors="surrogateescape")


async def hooked(body: AsyncIterator[bytes], flow: Flow, limit: int) -> AsyncIterator[bytes]:
    splitter, is_first, has_sent = EventSplitter(limit), True, False

    async def passed(raw: bytes) -> bytes:
        """A client strips a byte-order mark from the stream's start, and from nowhere else."""
        nonlocal is_first, has_sent
        bare = raw.removeprefix(_BOM) if is_first else raw
        event = await edited(bare, flow)
        if not has_sent and event.startswith(_BOM):
            event = _BOM + event  # Or the client would read a field that no plugin has seen.
        elif event is bare:
            event = raw
        is_first, has_sent = False, has_sent or bool(event)
        return event

    async for chunk in body:
        yield b"".join([await passed(raw) for raw in splitter.feed(chunk)])
    yield await passed(splitter.rest())


def decoded(body: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """Events must not slip past a plugin by being compressed."""
    if encoding.lower() in ("", "identity"):
        return body
    if encoding.lower() in ("gzip", "deflate"):
        return _inflated(body)
    raise UpstreamFailed("malformed", "plugins cannot read the event stream's Content-Encoding")


async def _inflated(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)
    try:
        async for chunk in body:
            while plain := inflater.decompress(chunk, _INFLATE_STEP):
                yield plain
                chunk = inflater.unconsumed_tail
            if inflater.unused_data:
                raise zlib.error
    except zlib.error:
        raise UpstreamFailed("malformed", "the event stream does not decompress") from None
