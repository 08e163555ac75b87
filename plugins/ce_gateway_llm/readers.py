"""Show an answer to a `Tally` as it passes. `feed` maps each chunk, and gets b"" at the end."""

import re

import msgspec

from ce_gateway_llm.tallies import Tally

#: The most of one event, or of an answer that is not streamed, that is kept to be read.
MAX_KEPT = 64 << 20
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")
_NEW_LINE = re.compile(rb"\n")
_TEXT = re.compile(
    rb'"(?:content|text|response|thinking|reasoning|reasoning_content|arguments)"'
    rb'\s*+:\s*+"((?:[^"\\]++|\\.)*+)'
)


class Reader:
    """By itself, for an answer that cannot be read."""

    __slots__ = ("_kept", "_tally", "ended")

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._kept = bytearray()
        self.ended = False

    def feed(self, chunk: bytes) -> bytes:
        self.ended = not chunk
        return chunk

    def text_bytes(self) -> int:
        """Of output that no event has counted."""
        return 0


class Whole(Reader):
    __slots__ = ()

    def feed(self, chunk: bytes) -> bytes:
        if not chunk:
            self.ended = True
            try:
                self._tally.whole(bytes(self._kept))
            except _UNREADABLE:
                return chunk
        elif len(self._kept) < MAX_KEPT:
            self._kept += chunk
        return chunk

    def text_bytes(self) -> int:
        return sum(found.end(1) - found.start(1) for found in _TEXT.finditer(self._kept))


class Lines(Reader):
    """One JSON value a line. The start of one waits for its end, so that it can be dropped."""

    __slots__ = ("_drops_usage",)
    _end = _NEW_LINE

    def __init__(self, tally: Tally, drops_usage: bool = False) -> None:
        super().__init__(tally)
        self._drops_usage = drops_usage

    def feed(self, chunk: bytes) -> bytes:
        kept, start, passed = self._kept, 0, []
        searched = max(len(kept) - 2, 0)
        kept += chunk
        for found in self._end.finditer(kept, searched):
            passed.append(self._taken(bytes(kept[start : found.end()])))
            start = found.end()
        del kept[:start]
        if not chunk or len(kept) > MAX_KEPT:
            self.ended = not chunk
            passed.append(self._taken(bytes(kept)))
            kept.clear()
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

    def feed(self, chunk: bytes) -> bytes:
        # Nearly every chunk is one whole event of one line.
        if chunk[-2:] == b"\n\n" and chunk[:5] == b"data:" and not self._kept:
            try:
                return b"" if self._tally.event(chunk[5:]) and self._drops_usage else chunk
            except _UNREADABLE:
                pass
        return super().feed(chunk)

    def _data(self, piece: bytes) -> bytes:
        lines = piece.removeprefix(b"\xef\xbb\xbf").splitlines()
        if piece.startswith(b"error:"):
            return b'{"error": true}'  # Older builds of llama.cpp.
        return b"\n".join([line[5:] for line in lines if line[:5] == b"data:"])
