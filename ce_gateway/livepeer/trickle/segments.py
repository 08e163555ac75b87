"""The trickle protocol on a channel that this process holds."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from ce_gateway.errors import REFUSAL, Refusal
from ce_gateway.flow import Response
from ce_gateway.livepeer.trickle.channel import Channel, Segment
from ce_gateway.livepeer.trickle.hub import Hub
from ce_gateway.proxy.exchange import Exchange

SEQ, LATEST = "Lp-Trickle-Seq", "Lp-Trickle-Latest"
_INDEX = re.compile(r"-?[0-9]{1,18}")
_BURST = 256 << 10


def plain(status: int, text: str = "", headers: dict[str, str] | None = None) -> Response:
    refusal = {REFUSAL: "trickle"} if status >= 400 else {}
    return Response.make(status, text, {"Content-Type": "text/plain", **refusal, **(headers or {})})


class Segments:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._written = hub.transferred.labels("in")
        self._read = hub.transferred.labels("out")

    async def serve(
        self,
        exchange: Exchange,
        channel: Channel,
        part: str,
        keep_head: Callable[[int], Awaitable[None]],
    ) -> Response | None:
        """Handle `C/{part}`. Returns the answer, unless it has been streamed."""
        method = exchange.client.method
        if part == "next" and method == "GET":
            return plain(200, str(channel.head), {LATEST: str(channel.head)})
        if not _INDEX.fullmatch(part):
            return plain(400, "the index must be an integer")
        if (index := channel.resolve(int(part), writing=method == "POST")) < 0:
            return plain(400, "the index is too negative")
        if method == "GET":
            return await self._get(exchange, channel, index)
        if method == "POST":
            return await self._post(exchange, channel, index, keep_head)
        return plain(200) if channel.end_segment(index) else plain(400, "no such segment")

    async def _get(self, exchange: Exchange, channel: Channel, index: int) -> Response | None:
        segment = channel.to_read(index)
        if segment is None:
            if channel.closed and index >= channel.head:
                return self._empty(channel, index)
            if index < channel.head:
                # The reader will jump to head, past everything that is still held too.
                kind = "o2r" if channel.is_o2r else "session"
                self._hub.missed.labels(kind).value += channel.head - index
            return plain(470, "the segment is not held", _position(channel, index))
        changed = asyncio.Event()
        segment.listen(changed.set)
        try:
            # The SDK asks for the next segment on seeing headers, so they wait for a first byte.
            while not segment.size and not segment.ended:
                await changed.wait()
                changed.clear()
            if not segment.size:
                return self._empty(channel, index)
            await self._stream(exchange, channel, segment, changed)
            return None
        finally:
            segment.ignore(changed.set)
            channel.leave(segment)

    async def _stream(
        self, exchange: Exchange, channel: Channel, segment: Segment, changed: asyncio.Event
    ) -> None:
        reply, sent = exchange.client, 0
        headers = {"Content-Type": channel.mime_type, **_position(channel, segment.index)}
        exchange.response = response = Response.make(200, b"", headers)
        response.content = None
        reply.start(response, segment.size if segment.ended else None)
        while True:
            if segment.lost:
                raise Refusal(503, "the reader fell too far behind", reason="trickle_memory_full")
            if sent < len(segment.chunks):
                # A little at a time: what the transport buffers is outside the memory cap.
                burst, size = [], 0
                while sent < len(segment.chunks) and size < _BURST:
                    burst.append(segment.chunks[sent])
                    size += len(burst[-1])
                    sent += 1
                reply.write(burst)
                self._read.value += size
                await reply.drain()
            elif segment.ended:
                reply.end()
                return
            else:
                changed.clear()
                await changed.wait()

    def _empty(self, channel: Channel, index: int) -> Response:
        if channel.moved:
            return plain(503, "the channel has moved; try again")
        closed = {"Lp-Trickle-Closed": "terminated"} if channel.closed else {}
        # An empty segment with data behind it must not end the reader's drain.
        last = index >= channel.head - 1
        headers = {"Content-Type": channel.mime_type, **_position(channel, index)}
        return Response.make(200, b"", headers | (closed if last else {}))

    async def _post(
        self,
        exchange: Exchange,
        channel: Channel,
        index: int,
        keep_head: Callable[[int], Awaitable[None]],
    ) -> Response:
        reset = "Lp-Trickle-Reset" in exchange.client.headers
        segment = channel.to_write(index, reset)
        upload = asyncio.create_task(self._upload(exchange, channel, segment, reset, keep_head))

        def stop_if_ended() -> None:
            if segment.ended and asyncio.current_task() is not upload:
                upload.cancel()

        segment.listen(stop_if_ended)
        try:
            stop_if_ended()
            await asyncio.wait([upload])
            if upload.cancelled() and segment.lost:
                return plain(503, "this session has the largest share of trickle.max_memory")
            return plain(200, headers={SEQ: str(index)}) if upload.cancelled() else upload.result()
        finally:
            segment.ignore(stop_if_ended)
            if not upload.cancel() and not upload.cancelled():
                upload.exception()
            if segment.writer is exchange:
                segment.writer = None
                if segment.size and not segment.ended:
                    self._hub.broken.value += 1
                    segment.end()
            channel.leave(segment)

    async def _upload(
        self,
        exchange: Exchange,
        channel: Channel,
        segment: Segment,
        reset: bool,
        keep_head: Callable[[int], Awaitable[None]],
    ) -> Response:
        chunk = await exchange.client.read()
        if segment.writer is not None:
            return plain(409, "another publisher is writing this segment")
        segment.writer = exchange
        if channel.held(segment.index) is not segment:
            await keep_head(segment.index + 1)
            channel.begin(segment, reset)
        answer = plain(200, headers={SEQ: str(segment.index)})
        try:
            while chunk:
                if refusal := self._hub.write(channel, segment, chunk):
                    answer = plain(refusal.status, refusal.message)
                    break
                self._written.value += len(chunk)
                async with asyncio.timeout(self._hub.settings.upload_timeout):
                    chunk = await exchange.client.read()
        except TimeoutError:
            answer = plain(408, "the upload was silent for trickle.upload_timeout")
        segment.end()
        return answer


def _position(channel: Channel, index: int) -> dict[str, str]:
    return {SEQ: str(index), LATEST: str(channel.head)}
