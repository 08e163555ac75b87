"""A request's body, between its frames and whoever reads it."""

import asyncio
from typing import Any, cast

from aiohttp import StreamReader

from ce_gateway.proxy.http2.stream import Window

#: The window of a long body once it is being read. One that nobody reads keeps a small one.
UPLOAD_WINDOW = 1 << 20
_LOW_WATER = 32 << 10
#: Further frames are joined, since tiny ones would take many times their size in memory.
_MAX_PIECES = 64
_PREFIX = 5


class Inbox:
    """To `reader` it is the connection: the stream's window reopens as the reader empties."""

    __slots__ = (
        "_backlog",
        "_is_wide",
        "_pieces",
        "_size",
        "_start",
        "_wanted",
        "_window",
        "complete",
        "reader",
    )
    connected = True

    def __init__(self, window: Window) -> None:
        self._window = window
        self._backlog = bytearray()
        self._pieces = self._size = 0
        self._start = b""
        self._is_wide = False
        self._wanted = True
        self.complete = False
        self.reader = StreamReader(cast(Any, self), _LOW_WATER, loop=asyncio.get_running_loop())

    @property
    def exceeds_one_message(self) -> bool:
        """As gRPC frames them: a flag, a length, and that many bytes."""
        return self._size > _PREFIX + int.from_bytes(self._start[1:])

    def add(self, data: bytes) -> None:
        if self._size < _PREFIX:
            self._start += data[: _PREFIX - self._size]
        self._size += len(data)
        self._window.use(len(data))
        if not self._wanted:
            self._window.close()
        elif self._pieces >= _MAX_PIECES:
            self._backlog += data
        elif data:
            self._pieces += 1
            self.reader.feed_data(data)

    def end(self) -> None:
        self.complete = True
        if self._wanted:
            self._feed_backlog()
            self.reader.feed_eof()

    def abandon(self) -> None:
        """Drop whatever is still to come. A reader must not take the part so far for the whole."""
        if self._wanted and not self.complete:
            self._wanted = False
            self._backlog.clear()
            self.reader.set_exception(ConnectionResetError("the stream has ended"))
            self._window.close()

    def pause_reading(self) -> None:
        """The window stops the client by itself."""

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._feed_backlog():
            return
        if self.complete:
            if self.reader.at_eof():
                self._window.reopen()
            return
        self._pieces = 0
        self._window.reopen()
        if not self._is_wide and self.reader.total_bytes >= _LOW_WATER:
            self._is_wide = True
            self._window.widen(UPLOAD_WINDOW)

    def _feed_backlog(self) -> bool:
        if not self._backlog:
            return False
        self.reader.feed_data(bytes(self._backlog))
        self._backlog.clear()
        return True
