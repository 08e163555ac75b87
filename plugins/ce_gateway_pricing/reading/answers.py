"""Takes an answer apart as it passes: into one JSON text, or into lines or events."""

import re
from collections.abc import Callable

from ce_gateway import Response

#: `Flow.keep`.
Keep = Callable[[int, Callable[[], object]], object]
#: Maps each chunk of an answer, and gets b"" at its end.
Tap = Callable[[bytes], bytes]
#: The most of one event, or of an answer that is not streamed, that is kept to be read.
MAX_KEPT = 64 << 20
BLANK_LINE, NEW_LINE = re.compile(rb"\n\r?\n|\r\r"), re.compile(rb"\n")
_EVENTS, _LINES = "text/event-stream", "application/x-ndjson"


class Chunks:
    """A whole body. Its chunks stay apart, since many growing buffers would fragment the heap."""

    __slots__ = ("_chunks", "_keep", "size")

    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self._chunks: list[bytes] = []
        self.size = 0

    def add(self, chunk: bytes) -> None:
        if self.size < MAX_KEPT:
            self.size += len(chunk)
            self._chunks.append(chunk)
            self._keep(len(chunk), self._chunks.clear)

    def joined(self) -> bytes:
        self._chunks[:] = [b"".join(self._chunks)]
        return self._chunks[0]


class Splitter:
    """Cuts a stream after each match of `end`. `kept` is the start of a piece that has none yet."""

    __slots__ = ("_end", "_keep", "kept")

    def __init__(self, end: re.Pattern[bytes], keep: Keep) -> None:
        self._end = end
        self._keep = keep
        self.kept = bytearray()

    def split(self, chunk: bytes) -> list[bytes]:
        """Given no bytes, it returns what is left."""
        kept, start, pieces = self.kept, 0, []
        searched = max(len(kept) - 2, 0)
        before = len(kept)
        kept += chunk
        for found in self._end.finditer(kept, searched):
            pieces.append(bytes(kept[start : found.end()]))
            start = found.end()
        del kept[:start]
        if not chunk or len(kept) > MAX_KEPT:
            pieces.append(bytes(kept))
            kept.clear()
        self._keep(len(kept) - before, kept.clear)
        return pieces


def event_data(event: bytes) -> bytes:
    lines = event.removeprefix(b"\xef\xbb\xbf").splitlines()
    return b"\n".join([line[5:] for line in lines if line[:5] == b"data:"])


def is_in_pieces(response: Response) -> bool:
    return response.headers.get("Content-Type", "").lower().startswith((_EVENTS, _LINES))


def json_texts(response: Response, keep: Keep, take: Callable[[bytes], None]) -> Tap | None:
    """A meter's function, which gives `take` the whole answer, or each of its events or lines.

    None if the answer is media, or is compressed.
    """
    kind = response.headers.get("Content-Type", "").lower()
    is_plain = response.headers.get("Content-Encoding", "identity").lower() == "identity"
    if not is_plain or kind.startswith(("audio/", "image/", "video/")):
        return None
    if kind.startswith((_EVENTS, _LINES)):
        has_events = kind.startswith(_EVENTS)
        splitter = Splitter(BLANK_LINE if has_events else NEW_LINE, keep)

        def read_pieces(chunk: bytes) -> bytes:
            for piece in splitter.split(chunk):
                if text := (event_data(piece) if has_events else piece).strip():
                    take(text)
            return chunk

        return read_pieces
    chunks = Chunks(keep)

    def read_whole(chunk: bytes) -> bytes:
        if chunk:
            chunks.add(chunk)
        else:
            take(chunks.joined())
        return chunk

    return read_whole
