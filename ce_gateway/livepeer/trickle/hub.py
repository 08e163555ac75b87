"""All channels of this process, under one memory cap."""

from collections import Counter, OrderedDict
from functools import partial
from time import monotonic

from ce_gateway.errors import Refusal
from ce_gateway.livepeer.trickle.channel import Channel, Segment
from ce_gateway.metrics import Metrics
from ce_gateway.settings.core import TrickleSettings

#: What Python spends on a chunk besides its bytes, so that tiny chunks cannot dodge the cap.
CHUNK_OVERHEAD = 48


class Hub:
    def __init__(self, settings: TrickleSettings, metrics: Metrics) -> None:
        self.settings = settings
        self.channels: dict[str, Channel] = {}
        self._closing: OrderedDict[Channel, float] = OrderedDict()
        # By session, oldest first. An evicted segment stays for as long as a slow reader holds it.
        self._segments: dict[str, dict[Segment, Channel]] = {}
        self._shares = Counter[str]()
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
        channel.on_free = partial(self._free, channel.owner)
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

    def write(self, channel: Channel, segment: Segment, chunk: bytes) -> Refusal | None:
        """Returns why it cannot be kept, if so."""
        if segment.size + len(chunk) > self.settings.max_segment:
            return Refusal(413, f"a segment holds at most {self.settings.max_segment} bytes")
        cost = len(chunk) + CHUNK_OVERHEAD
        if segment.size + cost > self.settings.max_memory:
            return Refusal(503, "the segment is larger than trickle.max_memory")
        while self._used.value + cost > self.settings.max_memory:
            self._evict()
            if segment.lost:
                return Refusal(503, "this session has the largest share of trickle.max_memory")
        self._used.value += cost
        self._shares[channel.owner] += cost
        self._segments.setdefault(channel.owner, {})[segment] = channel
        segment.append(chunk)
        return None

    def _evict(self) -> None:
        """From the session that holds the most: a finished segment, or else an unfinished one."""
        owner = max(self._shares, key=self._shares.__getitem__)
        held = self._segments[owner]
        oldest = next((segment for segment in held if segment.ended), None) or next(iter(held))
        held[oldest].forget(oldest)
        self._free(owner, oldest)
        oldest.lost = True
        oldest.end()

    def _free(self, owner: str, segment: Segment) -> None:
        if self._segments.get(owner, {}).pop(segment, None) is not None:
            cost = segment.size + CHUNK_OVERHEAD * len(segment.chunks)
            self._used.value -= cost
            self._shares[owner] -= cost
            segment.chunks = []
            if not self._segments[owner]:
                del self._segments[owner], self._shares[owner]

    def _refresh(self) -> None:
        kinds = [channel.is_o2r for channel in self.channels.values() if not channel.closed]
        self._count.labels("o2r").value = sum(kinds)
        self._count.labels("session").value = len(kinds) - sum(kinds)
