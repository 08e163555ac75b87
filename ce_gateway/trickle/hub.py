"""All channels of this process, under one memory cap."""

from collections import OrderedDict
from time import monotonic

from ce_gateway.metrics import Metrics
from ce_gateway.settings.core import TrickleSettings
from ce_gateway.trickle.channel import Channel, Segment

#: What Python spends on a chunk besides its bytes, so that tiny chunks cannot dodge the cap.
CHUNK_OVERHEAD = 48


class SegmentTooLarge(Exception):
    pass


class TrickleMemoryFull(Exception):
    pass


class Hub:
    def __init__(self, settings: TrickleSettings, metrics: Metrics) -> None:
        self.settings = settings
        self.channels: dict[str, Channel] = {}
        self._closing: OrderedDict[Channel, float] = OrderedDict()
        # Oldest first. An evicted segment stays here for as long as a slow reader holds it.
        self._segments: OrderedDict[Segment, Channel] = OrderedDict()
        self._used = metrics.gauge("trickle_buffered_bytes", "Memory held by segments.").labels()
        self._count = metrics.gauge("trickle_channels", "Open channels.", ("kind",))
        self.missed = metrics.counter(
            "trickle_missed_segments_total", "Segments that readers asked for too late.", ("kind",)
        )
        self.broken = metrics.counter(
            "trickle_broken_uploads_total", "Uploads that broke off inside a segment."
        ).labels()
        self.transferred = metrics.counter(
            "trickle_transfer_bytes_total", "Segment bytes written and read.", ("direction",)
        )
        metrics.on_scrape(self._refresh)

    def add(self, channel: Channel) -> Channel:
        self.channels[channel.name] = channel
        channel.on_free = self._free
        return channel

    def close(self, name: str) -> None:
        channel = self.channels.get(name)
        if channel is not None and not channel.closed:
            channel.close()
            self._closing[channel] = monotonic() + self.settings.drain
            self.sweep()

    def sweep(self) -> None:
        while self._closing and next(iter(self._closing.values())) <= monotonic():
            channel, _ = self._closing.popitem(last=False)
            if self.channels.get(channel.name) is channel:
                del self.channels[channel.name]
            channel.clear()

    def write(self, channel: Channel, segment: Segment, chunk: bytes) -> None:
        if segment.size + len(chunk) > self.settings.max_segment:
            raise SegmentTooLarge(f"a segment holds at most {self.settings.max_segment} bytes")
        cost = len(chunk) + CHUNK_OVERHEAD
        if segment.size + cost > self.settings.max_memory:
            raise TrickleMemoryFull("the segment is larger than trickle.max_memory")
        while self._used.value + cost > self.settings.max_memory:
            self._drop_oldest()
        self._used.value += cost
        self._segments[segment] = channel
        segment.append(chunk)

    def _drop_oldest(self) -> None:
        oldest = next((segment for segment in self._segments if segment.ended), None)
        if oldest is None:
            raise TrickleMemoryFull("segments being written fill trickle.max_memory")
        self._segments[oldest].forget(oldest)
        self._free(oldest)
        oldest.lost = True
        oldest.end()

    def _free(self, segment: Segment) -> None:
        if self._segments.pop(segment, None) is not None:
            self._used.value -= segment.size + CHUNK_OVERHEAD * len(segment.chunks)
            segment.chunks = []

    def _refresh(self) -> None:
        kinds = [channel.is_o2r for channel in self.channels.values() if not channel.closed]
        self._count.labels("o2r").value = sum(kinds)
        self._count.labels("session").value = len(kinds) - sum(kinds)
