"""Show an answer to a `Tally` as it passes. `feed` maps each chunk, and gets b"" at the end."""

import re
from collections.abc import Callable

import msgspec

from ce_gateway_llm.tallies import Tally

#: `Flow.keep`.
Keep = Callable[[int, Callable[[], object]], object]
#: The most of one event, or of an answer that is not streamed, that is kept to be read.
MAX_KEPT = 64 << 20
MAX_UNREAD, MAX_UNREAD_CHUNK = 64, 4096
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")
_NEW_LINE = re.compile(rb"\n")
_TEXT = re.compile(
    rb'"(?:content|text|response|thinking|reasoning|reasoning_content|arguments)"'
    rb'\s*+:\s*+"((?:[^"\\]++|\\.)*+)'
)


class Reader:
    """By itself, for an answer that cannot be read."""

    __slots__ = ("_keep", "_tally", "ended", "size")

    def __init__(self, tally: Tally, keep: Keep) -> None:
        self._tally = tally
        self._keep = keep
        self.ended = False
        #: Of an answer that is not read as events.
        self.size = 0

    def feed(self, chunk: bytes) -> bytes:
        self.ended = not chunk
        self.size += len(chunk)
        return chunk

    def catch_up(self) -> None:
        """Bring the tally up to date."""

    def text_bytes(self) -> int:
        """Of output that no event has counted."""
        return 0


class Whole(Reader):
    """It keeps chunks apart, since many buffers that grow at once would fragment the heap."""

    __slots__ = ("_chunks",)

    def __init__(self, tally: Tally, keep: Keep) -> None:
        super().__init__(tally, keep)
        self._chunks: list[bytes] = []

    def feed(self, chunk: bytes) -> bytes:
        if not chunk:
            self.ended = True
            try:
                self._tally.whole(self._joined())
            except _UNREADABLE:
                return chunk
        elif self.size < MAX_KEPT:
            self.size += len(chunk)
            self._chunks.append(chunk)
            self._keep(len(chunk), self._chunks.clear)
        return chunk

    def text_bytes(self) -> int:
        return sum(found.end(1) - found.start(1) for found in _TEXT.finditer(self._joined()))

    def _joined(self) -> bytes:
        self._chunks[:] = [b"".join(self._chunks)]
        return self._chunks[0]


class Lines(Reader):
    """One JSON value a line. The start of one waits for its end, so that it can be dropped."""

    __slots__ = ("_drops_usage", "_kept", "_unread")
    _end = _NEW_LINE
    _start, _usual_end = b"", b"\n"

    def __init__(self, tally: Tally, keep: Keep, drops_usage: bool = False) -> None:
        super().__init__(tally, keep)
        self._drops_usage = drops_usage
        self._kept = bytearray()
        #: Chunks that have gone to the client. Reading many at once takes far less CPU.
        self._unread: list[bytes] = []

    def feed(self, chunk: bytes) -> bytes:
        if not chunk.endswith(self._usual_end) or self._kept or chunk.find(b'_tokens"') >= 0:
            self.catch_up()
            return self._read(chunk)
        self._unread.append(chunk)
        if len(self._unread) >= MAX_UNREAD or len(chunk) > MAX_UNREAD_CHUNK:
            self.catch_up()
        return chunk

    def catch_up(self) -> None:
        event, start = self._tally.event, self._start
        # The last is always parsed, for any running totals.
        is_skimmed = self._tally.skim(b"".join(self._unread[:-1]))
        for chunk in self._unread[-1:] if is_skimmed else self._unread:
            try:
                # Nearly every chunk is one event of one line.
                event(chunk.removeprefix(start))
            except _UNREADABLE:
                self._read(chunk)
                self._kept.clear()  # Only a spare blank line can be left.
        self._unread.clear()

    def _read(self, chunk: bytes) -> bytes:
        kept, start, passed = self._kept, 0, []
        searched, before = max(len(kept) - 2, 0), len(kept)
        kept += chunk
        for found in self._end.finditer(kept, searched):
            passed.append(self._taken(bytes(kept[start : found.end()])))
            start = found.end()
        del kept[:start]
        if not chunk or len(kept) > MAX_KEPT:
            self.ended = not chunk
            passed.append(self._taken(bytes(kept)))
            kept.clear()
        self._keep(len(kept) - before, kept.clear)
        return b"".join(passed)

    def _taken(self, piece: bytes) -> bytes:
        try:
            return b"" if self._tally.event(self._data(piece)) and self._drops_usage else piece
        except _UNREADABLE:
            return piece

    def _data(self, piece: bytes) -> bytes:
        return piece


class Events(Lines):
    """Server-sent events."""

    __slots__ = ()
    _end = _BLANK_LINE
    _start, _usual_end = b"data:", b"\n\n"

    def _data(self, piece: bytes) -> bytes:
        lines = piece.removeprefix(b"\xef\xbb\xbf").splitlines()
        if piece.startswith(b"error:"):
            return b'{"error": true}'  # Older builds of llama.cpp.
        return b"\n".join([line[5:] for line in lines if line[:5] == b"data:"])
