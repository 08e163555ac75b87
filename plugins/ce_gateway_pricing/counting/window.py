"""A span of a body as a file, with a limit on the work that its parser may do."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

#: Gives up to `size` bytes from an offset.
ReadAt = Callable[[int, int], bytes]

MAX_READ = 1 << 20


class _Part(io.RawIOBase):
    """A span of a body, as a raw file."""

    def __init__(self, read_at: ReadAt, span: range) -> None:
        self._read_at, self._span, self._at = read_at, span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, len(self._span))[whence], 0)
        return self._at

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        wanted = self._span[self._at : self._at + len(view)]
        found = self._read_at(wanted.start, len(wanted))
        view[: len(found)] = found
        self._at += len(found)
        return len(found)


class Window(io.BufferedReader):
    """A span of a body, as a file. Its parser gets `reads` reads, and none that is large."""

    def __init__(self, read_at: ReadAt, span: range, reads: int) -> None:
        super().__init__(_Part(read_at, span), 32 << 10)
        self.size = len(span)
        self._reads = reads

    def read(self, size: int | None = -1, /) -> bytes:
        self.spend(1)
        if size is None or not 0 <= size <= MAX_READ:
            raise ValueError("it has a piece that is too large")
        return super().read(size)

    def spend(self, reads: int) -> None:
        """Also for steps through what has been read."""
        self._reads -= reads
        if self._reads < 0:
            raise ValueError("it has too many pieces")
