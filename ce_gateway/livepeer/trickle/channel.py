"""One channel's numbering and retention. No I/O.

A segment takes one of the `retained` slots, by index, at its first byte. Until then it only waits,
so a long-poll or a preconnect costs no history.
"""

from collections.abc import Callable

import msgspec


class Segment(msgspec.Struct, eq=False):
    index: int
    chunks: list[bytes] = []
    size: int = 0
    ended: bool = False
    #: Its bytes were freed under memory pressure, so a read of it cannot finish.
    lost: bool = False
    #: Requests that read or write it.
    users: int = 0
    writer: object = None
    listeners: tuple[Callable[[], None], ...] = ()

    def append(self, chunk: bytes) -> None:
        self.chunks.append(chunk)
        self.size += len(chunk)
        self._notify()

    def end(self) -> None:
        self.ended = True
        self._notify()

    def listen(self, listener: Callable[[], None]) -> None:
        self.listeners += (listener,)

    def ignore(self, listener: Callable[[], None]) -> None:
        self.listeners = tuple(each for each in self.listeners if each != listener)

    def _notify(self) -> None:
        for listener in self.listeners:
            listener()


class Channel:
    def __init__(self, name: str, mime_type: str, retained: int, head: int = 0) -> None:
        self.name = name
        self.mime_type = mime_type
        self.head = head
        self.closed = False
        #: It was closed here because another replica took it over.
        self.moved = False
        self.is_o2r = False
        #: The session whose share of memory it uses.
        self.owner = ""
        #: Told of each segment that neither a slot nor a request holds any more.
        self.on_free: Callable[[Segment], None] = lambda segment: None
        self._retained = retained
        self._base = head
        self._slots: dict[int, Segment] = {}
        self._waiting: dict[int, Segment] = {}

    def resolve(self, index: int, writing: bool = False) -> int:
        if index == -1:
            return self.head
        if index == -2 and not writing:
            return max(self.head - 1, self._base)
        # After a restart, a runner's next event is the first of this start, whatever it asks for.
        return max(index, self._base) if self.is_o2r and index >= 0 else index

    def held(self, index: int) -> Segment | None:
        segment = self._slots.get(index % self._retained)
        return segment if segment is not None and segment.index == index else None

    def to_read(self, index: int) -> Segment | None:
        """The segment to read or wait for, or None if it is evicted or too far ahead."""
        segment = self.held(index) or self._waiting.get(index)
        is_next = index == self.head or (index == self.head + 1 and not self._slots)
        if segment is None and (self.closed or not is_next):
            return None
        return self._use(segment, index)

    def to_write(self, index: int, reset: bool) -> Segment:
        if reset:
            self._end_where(lambda segment: segment.index < index)
        return self._use(self.held(index) or self._waiting.get(index), index)

    def begin(self, segment: Segment, reset: bool = False) -> None:
        """The segment has its first byte, or has ended empty: it takes its slot and moves head."""
        index = segment.index
        self._waiting.pop(index, None)
        evicted = self._slots.get(index % self._retained)
        self._slots[index % self._retained] = segment
        if evicted is not None:
            evicted.end()
            self._free_if_unused(evicted)
        # A late neighbour leaves head alone, but a publisher that starts over takes it back.
        if index >= self.head or reset or index < self.head - self._retained:
            self.head = index + 1
        for overtaken in [each for each in self._waiting if each <= index - self._retained]:
            self._waiting.pop(overtaken).end()

    def publish(self, index: int, message: bytes) -> None:
        segment = self._waiting.get(index) or Segment(index)
        self.begin(segment)
        segment.ended = True
        segment.append(message)

    def leave(self, segment: Segment) -> None:
        """Pairs with `to_read` and `to_write`."""
        segment.users -= 1
        if not segment.users and self._waiting.get(segment.index) is segment:
            del self._waiting[segment.index]
        self._free_if_unused(segment)

    def end_segment(self, index: int) -> bool:
        segment = self.held(index) or self._waiting.get(index)
        if segment is None:
            return False
        if segment is not self.held(index):
            self.begin(segment)
        segment.end()
        return True

    def forget(self, segment: Segment) -> None:
        if self.held(segment.index) is segment:
            del self._slots[segment.index % self._retained]

    def close(self) -> None:
        """End every segment. Those with data stay readable until `clear`."""
        self.closed = True
        self._end_where(lambda segment: True)

    def clear(self) -> None:
        held = self._slots
        self._slots = {}
        for segment in held.values():
            self._free_if_unused(segment)

    def _use(self, segment: Segment | None, index: int) -> Segment:
        if segment is None:
            segment = self._waiting[index] = Segment(index)
        segment.users += 1
        return segment

    def _end_where(self, chosen: Callable[[Segment], bool]) -> None:
        for segment in list(filter(chosen, (*self._slots.values(), *self._waiting.values()))):
            self._waiting.pop(segment.index, None)
            segment.end()

    def _free_if_unused(self, segment: Segment) -> None:
        if not segment.users and self.held(segment.index) is not segment:
            self.on_free(segment)
