"""Splits a stream into server-sent events for the `sse_event` hook."""

import re
import zlib
from collections.abc import AsyncIterator, Awaitable, Generator
from typing import NamedTuple, cast

from ce_gateway.flow import Flow, SseEvent
from ce_gateway.proxy.sides import UpstreamFailed

_LINE_END = re.compile(r"\r\n|\r|\n")
_BOM = b"\xef\xbb\xbf"
_INFLATE_STEP = 256 << 10
#: Yields what must be awaited, and returns the bytes.
_Steps = Generator[Awaitable[None], None, bytes]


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

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def is_idle(self) -> bool:
        return not self._pending and not self._after_cr

    def rest(self) -> bytes:
        rest = bytes(self._pending)
        self._pending.clear()
        return rest


class Events:
    """A stream after the plugins. A result is awaitable only if a plugin's is."""

    def __init__(self, flow: Flow, limit: int) -> None:
        self._flow, self._hook = flow, flow.hooks.sse_event
        self._splitter = EventSplitter(limit)
        self._longest = limit - 1
        self._is_first, self._has_sent = True, False
        #: Whether the stream is past its start, and between two events.
        self._is_settled = False

    def feed(self, chunk: bytes) -> bytes | Awaitable[bytes]:
        # Nearly all of an LLM's chunks are one whole event, of one line. 10 is LF, and 13 is CR.
        if (
            self._is_settled
            and chunk.find(10) == len(chunk) - 2 < self._longest
            and chunk[:6] == b"data: "
            and chunk[-1] == 10
            and 13 not in chunk
        ):
            event = SseEvent(data := chunk[6:-2].decode("utf-8", "surrogateescape"))
            pending = self._hook.edit(self._flow, event)
            is_same = event.data is data and event.event is None and event.id is None
            if is_same and pending is None and not event.dropped:
                return chunk
            parsed = _Parsed(chunk, (data, None, None), [], event)
            return _written(parsed) if pending is None else _after(pending, parsed)
        before = len(self._splitter)
        events = self._splitter.feed(chunk)
        self._flow.keep(len(self._splitter) - before)
        return _run(self._passed(events))

    def end(self) -> bytes | Awaitable[bytes]:
        return _run(self._passed([self._splitter.rest()]))

    def _passed(self, raws: list[bytes]) -> _Steps:
        """A client strips a byte-order mark from the stream's start, and from nowhere else."""
        out = []
        for raw in raws:
            event = bare = raw.removeprefix(_BOM) if self._is_first else raw
            if (parsed := _parsed(bare)) is not None:
                if pending := self._hook.edit(self._flow, parsed.event):
                    yield pending
                event = _written(parsed)
            if not self._has_sent and event.startswith(_BOM):
                event = _BOM + event  # Or the client would read a field that no plugin has seen.
            elif event is bare:
                event = raw
            self._is_first, self._has_sent = False, self._has_sent or bool(event)
            out.append(event)
        self._is_settled = self._has_sent and self._splitter.is_idle
        return b"".join(out)


class _Parsed(NamedTuple):
    raw: bytes
    before: tuple[str, str | None, str | None]
    others: list[str]
    event: SseEvent


def _parsed(raw: bytes) -> _Parsed | None:
    """None for an event with no data, which clients do not dispatch."""
    data: list[str] = []
    named: dict[str, str] = {}
    others: list[str] = []
    for line in filter(None, _LINE_END.split(raw.decode(errors="surrogateescape"))):
        name, _, value = line.partition(":")
        if name == "data":
            data.append(value.removeprefix(" "))
        elif name in ("event", "id"):
            named[name] = value.removeprefix(" ")
        else:
            others.append(line)
    before = ("\n".join(data), named.get("event"), named.get("id"))
    return _Parsed(raw, before, others, SseEvent(*before)) if data else None


def _written(parsed: _Parsed) -> bytes:
    """Unchanged, an event keeps its bytes."""
    raw, before, others, event = parsed
    if event.dropped:
        # These two belong to the stream: a client that reconnects needs them.
        others = [line for line in others if line.startswith("retry:")]
        event.event = None
    elif (event.data, event.event, event.id) == before:
        return raw
    for name, field in (("event", event.event), ("id", event.id)):
        if field is not None:
            others.append(f"{name}: {_LINE_END.sub(' ', field)}")
    data = [] if event.dropped else _LINE_END.split(event.data)
    if not (lines := [*others, *(f"data: {line}" for line in data)]):
        return b""
    # An event that the app left unfinished stays unfinished, so clients still discard it.
    ending = "\n\n" if _LINE_END.split(raw[-4:].decode("latin-1"))[-2:] == ["", ""] else ""
    return ("\n".join(lines) + ending).encode(errors="surrogateescape")


async def _after(pending: Awaitable[None], parsed: _Parsed) -> bytes:
    await pending
    return _written(parsed)


def _run(steps: _Steps) -> bytes | Awaitable[bytes]:
    async def finish(pending: Awaitable[None]) -> bytes:
        while True:
            await pending
            if isinstance(result := advance(), bytes):
                return result
            pending = result

    def advance() -> bytes | Awaitable[None]:
        try:
            return next(steps)
        except StopIteration as stop:
            return cast(bytes, stop.value)

    return first if isinstance(first := advance(), bytes) else finish(first)


async def done(out: bytes | Awaitable[bytes]) -> bytes:
    return out if isinstance(out, bytes) else await out


async def hooked(body: AsyncIterator[bytes], events: Events) -> AsyncIterator[bytes]:
    async for chunk in body:
        yield await done(events.feed(chunk))
    yield await done(events.end())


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
