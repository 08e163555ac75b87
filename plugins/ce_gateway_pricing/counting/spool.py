"""A large upload, kept in an unlinked file until it has been priced."""

import asyncio
import logging
import os
import tempfile
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import IO

from ce_gateway import Refusal

log = logging.getLogger(__name__)

#: The file's own bytes, by their offsets, or bytes of ours.
Piece = range | bytes

#: How many bytes and files are kept at once for known payers, and again for unknown ones.
MAX_BYTES, MAX_FILES = 4 << 30, 500
#: An upload has `proxy.buffered_body_timeout`, and a second more for each so many bytes of it.
LEAST_RATE = 32 << 10
_CHUNK = 256 << 10


@dataclass
class Disk:
    """What a group of spools has taken."""

    size: int = 0
    files: int = 0


class _File:
    """An unlinked file, which counts against a `Disk`."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._file: IO[bytes] | None = None
        self.size = 0

    async def append(self, chunk: bytes) -> None:
        disk = self._disk
        if disk.size + len(chunk) > MAX_BYTES or (not self._file and disk.files >= MAX_FILES):
            raise _no_room()
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                disk.files += 1
            self.size += len(chunk)
            disk.size += len(chunk)
            await asyncio.to_thread(self._write, self._file, chunk)
        except OSError as error:
            log.error("an upload cannot be kept on disk: %s; see to TMPDIR", error.strerror)
            raise _no_room() from None

    def read_at(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset) if self._file else b""

    def close(self) -> None:
        if self._file is not None:
            self._disk.files -= 1
            self._disk.size -= self.size
            self._file.close()

    @staticmethod
    def _write(file: IO[bytes], chunk: bytes) -> None:
        file.write(chunk)
        file.flush()


class Spool:
    """A request's `spool`. Its file goes when its flow does."""

    def __init__(self, disk: Disk, limit: int, seconds: float) -> None:
        self._file = _File(disk)
        self._limit, self._seconds = limit, seconds
        self.read_at = self._file.read_at
        #: What the app gets, if that is not the file as it came.
        self.pieces: list[Piece] | None = None
        weakref.finalize(self, self._file.close)

    @property
    def size(self) -> int:
        return self._file.size

    async def fill(self, read: Callable[[], Awaitable[bytes]]) -> None:
        due = asyncio.get_running_loop().time() + self._seconds
        try:
            async with asyncio.timeout_at(due) as deadline:
                while chunk := await read():
                    if self.size + len(chunk) > self._limit:
                        raise too_large(self._limit)
                    deadline.reschedule(due + (self.size + len(chunk)) / LEAST_RATE)
                    await self._file.append(chunk)
        except TimeoutError:
            raise Refusal(408, "the body came too slowly", reason="body_timeout") from None

    def body(self) -> tuple[AsyncIterator[bytes], int]:
        pieces = self.pieces or [range(self.size)]
        return self._chunks(pieces), sum(map(len, pieces))

    async def _chunks(self, pieces: list[Piece]) -> AsyncIterator[bytes]:
        for piece in pieces:
            if isinstance(piece, bytes):
                yield piece
                continue
            for start in piece[::_CHUNK]:
                yield await asyncio.to_thread(self.read_at, start, min(_CHUNK, piece.stop - start))


def too_large(limit: int) -> Refusal:
    return Refusal(413, f"the body is larger than {limit} bytes", reason="body_too_large")


def _no_room() -> Refusal:
    text = "too many uploads are being kept at once; try again"
    return Refusal(503, text, reason="buffers_full", headers={"Retry-After": "1"})
