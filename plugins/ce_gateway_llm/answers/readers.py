"""Show an answer to a `Tally` as it passes. `feed` maps each chunk, and gets b"" at the end."""

import re
from collections.abc import Callable
from contextlib import suppress

import msgspec

from ce_gateway_llm.answers.tallies import OUTPUT_KEYS, EventKind, Tally
from ce_gateway_llm.guesses import guess_tokens
from ce_gateway_pricing.reading.answers import (
    BLANK_LINE,
    NEW_LINE,
    Chunks,
    Keep,
    Splitter,
    event_data,
)
from ce_gateway_pricing.reading.fields import UNREADABLE

#: Gives what the client gets in place of the server's error.
Censor = Callable[[bytes], bytes]
MAX_UNREAD = 16 << 10
#: The most of an error that is kept, and of an answer that is searched for its text.
MAX_ERROR, MAX_SEARCHED = 4096, 2 << 20
_LINE_END = ord("\n")
_TEXT = re.compile(rb'"(?:%b)"\s*+:\s*+"((?:[^"\\]++|\\.)*+)' % "|".join(OUTPUT_KEYS).encode())
_NUMBERS = re.compile(rb'(?:embeddings?|score)"\s*+:[\s\[]*+["\d-]')
_starts_as_error = re.compile(rb'\s*+\{\s*+"(?:error":\s*+[{"]|\w++":\s*+"error")').match
_usual_event = re.compile(rb"(?:event: (?!error)[\w.]++\n)?+data:([^\n]*+)\n\n").fullmatch
_ERROR_FIELD = re.compile(rb'"error":\s*+[{"]')
_ERROR_EVENT = re.compile(rb"^(?:event: ?error\s*$|error:)", re.MULTILINE)
#: The rest of a JSON object that has at most one level of others in it.
_REST = rb"(?:[^{}]++|\{[^{}]*+\})*+\}"


class Reader:
    """The base of the readers. By itself, it passes on an answer that cannot be read."""

    __slots__ = ("_censor", "_tally", "ended", "size")

    def __init__(self, tally: Tally, keep: Keep, censor: Censor) -> None:
        self._tally = tally
        self._censor = censor
        self.ended = False
        #: Of an answer that is not read as events.
        self.size = 0

    def feed(self, chunk: bytes) -> bytes:
        self.ended = not chunk
        self.size += len(chunk)
        return chunk

    def catch_up(self) -> None:
        """Bring the tally up to date."""

    def seen_tokens(self) -> int:
        """A guess at the output so far."""
        return self._tally.seen.tokens()

    def has_result(self) -> bool:
        """Whether it may have something of worth that is not text."""
        return self.size > 0


class ErrorReader:
    """The reader of an error, which it keeps back until that can be judged."""

    __slots__ = ("_censor", "_start")

    def __init__(self, censor: Censor) -> None:
        self._censor = censor
        self._start = b""

    def feed(self, chunk: bytes) -> bytes:
        self._start += chunk[: MAX_ERROR - len(self._start)]
        return b"" if chunk else self._censor(self._start)


class BodyReader(Reader):
    """The reader of an answer that is not streamed."""

    __slots__ = ("_chunks", "_failure")

    def __init__(self, tally: Tally, keep: Keep, censor: Censor) -> None:
        super().__init__(tally, keep, censor)
        self._chunks = Chunks(keep)
        self._failure: ErrorReader | None = None

    def feed(self, chunk: bytes) -> bytes:
        if not self.size and _starts_as_error(chunk):
            self._tally.failed, self.size, self._failure = True, 1, ErrorReader(self._censor)
        if self._failure is not None:
            self.ended = not chunk
            return self._failure.feed(chunk)
        if not chunk:
            self.ended = True
            try:
                self._tally.whole(self._chunks.joined())
            except UNREADABLE:
                return chunk
            self._tally.is_final |= self._tally.has_counts
        else:
            self.size += len(chunk)
            self._chunks.add(chunk)
        return chunk

    def seen_tokens(self) -> int:
        escaped = b" ".join(filter(None, _TEXT.findall(self._chunks.joined(), 0, MAX_SEARCHED)))
        with suppress(*UNREADABLE):
            return guess_tokens(msgspec.json.decode(b'"%b"' % escaped))
        return guess_tokens(escaped.decode(errors="ignore"))

    def has_result(self) -> bool:
        return _NUMBERS.search(self._chunks.joined(), 0, MAX_SEARCHED) is not None


class LineReader(Reader):
    """The reader of one JSON value a line. A line's start waits for its end, to be changed."""

    __slots__ = ("_drops_usage", "_kept", "_room", "_splitter", "_unread")
    _end = NEW_LINE
    _usual_end = b"\n"

    def __init__(self, tally: Tally, keep: Keep, censor: Censor, drops_usage: bool = False) -> None:
        super().__init__(tally, keep, censor)
        self._drops_usage = drops_usage
        self._splitter = Splitter(self._end, keep)
        self._kept = self._splitter.kept
        #: Chunks that have gone to the client. Reading many at once takes far less CPU.
        self._unread: list[bytes] = []
        self._room = MAX_UNREAD

    def feed(self, chunk: bytes) -> bytes:
        if (
            not chunk.endswith(self._usual_end)
            or self._kept
            or chunk.find(b'_tokens"') >= 0
            or chunk.find(b"error") >= 0
        ):
            return self._read_now(chunk)
        self._unread.append(chunk)
        self._room -= len(chunk)
        if self._room < 0:
            self.catch_up()
        return chunk

    def catch_up(self) -> None:
        unread = self._unread
        self._unread = []
        self._room = MAX_UNREAD
        with suppress(*UNREADABLE):
            # The last is always parsed, for any running counts.
            events = b"".join(unread[:-1])
            if events and self._tally.skim(events, events.count(self._usual_end)):
                del unread[:-1]
        for chunk in unread:
            # Nearly every chunk is one event.
            if chunk.find(self._usual_end) == len(chunk) - len(self._usual_end):
                self._taken(chunk)
            else:
                self._read(chunk)
                self._kept.clear()  # Only a spare blank line can be left.

    def _read_now(self, chunk: bytes) -> bytes:
        if self._unread:
            self.catch_up()
        return self._read(chunk)

    def _read(self, chunk: bytes) -> bytes:
        self.ended |= not chunk
        return b"".join(map(self._taken, self._splitter.split(chunk)))

    def _taken(self, piece: bytes) -> bytes:
        try:
            kind = self._tally.event(self._data(piece))
        except UNREADABLE:
            if not _ERROR_FIELD.search(piece):
                return piece
            kind = EventKind.ERROR  # What it quotes may be what makes it unreadable.
        if kind is EventKind.ERROR:
            self._tally.failed = True
            return self._censor(piece[:MAX_ERROR])
        if kind is EventKind.ONLY_USAGE:
            return b"" if self._drops_usage else piece
        return self._as_asked(piece, kind)

    def _data(self, piece: bytes) -> bytes:
        return piece

    def _as_asked(self, piece: bytes, kind: EventKind) -> bytes:
        return piece


class EventReader(LineReader):
    """The reader of server-sent events."""

    __slots__ = ()
    _end = BLANK_LINE
    _usual_end = b"\n\n"

    def _data(self, piece: bytes) -> bytes:
        if found := _usual_event(piece):
            return found[1]
        if b"error" in piece and _ERROR_EVENT.search(piece):
            return b'{"error": true}'
        return event_data(piece)


class RunningCounts:
    """Where a server puts its counts so far. `ends_with_them` if it does so unasked at the end."""

    def __init__(self, key: bytes, ends_with_them: bool) -> None:
        self.start = b',"%b":{' % key
        self.ends_with_them = ends_with_them
        self.end_event = re.compile(_REST + rb"\}\n\n").fullmatch
        self.pattern = re.compile(rb',\s*+"%b":\s*+\{%b' % (key, _REST))


class CountedEventReader(EventReader):
    """The reader of events with running counts, which the client did not ask for and won't get."""

    __slots__ = ("_counts", "_is_counting")

    def __init__(
        self, tally: Tally, keep: Keep, censor: Censor, drops_usage: bool, counts: RunningCounts
    ) -> None:
        super().__init__(tally, keep, censor, drops_usage)
        self._counts = counts
        #: Whether output and its counts have begun, and the next chunk starts an event.
        self._is_counting = False

    def feed(self, chunk: bytes) -> bytes:
        start, _, counts = chunk.rpartition(self._counts.start)
        if (
            self._is_counting
            and (counts[counts.find(b"}") :] == b"}}\n\n" or self._counts.end_event(counts))
            and start.find(self._tally.ongoing) >= 0
            and _LINE_END not in start
        ):
            self._unread = [chunk]  # Its counts include those of all before it.
            return start + b"}\n\n"
        passed = self._read_now(chunk)
        self._is_counting = bool(self._tally.output and self._tally.seen.events and not self._kept)
        return passed

    def _as_asked(self, piece: bytes, kind: EventKind) -> bytes:
        if kind is EventKind.LAST and self._counts.ends_with_them:
            return piece
        return self._counts.pattern.sub(b"", piece, 1)
