"""The byte forms that CE signs: bincode 1, with fixed-width little-endian integers."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def uint(value: int, bits: int) -> bytes:
    """Raises OverflowError if it does not fit."""
    return value.to_bytes(bits // 8, "little")


def blob(content: bytes) -> bytes:
    """A counted run of bytes. A signature is written this way too; an id is written raw."""
    return uint(len(content), 64) + content


def text(value: str) -> bytes:
    return blob(value.encode())


def sequence(items: Sequence[T], write: Callable[[T], bytes]) -> bytes:
    return uint(len(items), 64) + b"".join(map(write, items))


def option(value: T | None, write: Callable[[T], bytes]) -> bytes:
    return b"\0" if value is None else b"\1" + write(value)


class Reader:
    """Reads the same forms in order. Anything malformed raises ValueError."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.offset = 0

    def raw(self, size: int) -> bytes:
        start = self.offset
        self.offset = self.offset + size
        if self.offset > len(self._data):
            raise ValueError("the bytes end too early")
        return self._data[start : self.offset]

    def uint(self, bits: int) -> int:
        return int.from_bytes(self.raw(bits // 8), "little")

    def blob(self) -> bytes:
        return self.raw(self.uint(64))

    def text(self) -> str:
        return self.blob().decode()

    def signature(self) -> bytes:
        if len(signature := self.blob()) != 64:
            raise ValueError("a signature is 64 bytes")
        return signature

    def sequence(self, read: Callable[[], T]) -> list[T]:
        count = self.uint(64)
        if count > len(self._data) - self.offset:
            raise ValueError("the bytes end too early")
        return [read() for _ in range(count)]

    def option(self, read: Callable[[], T]) -> T | None:
        if (present := self.uint(8)) > 1:
            raise ValueError("an optional value starts with 00 or 01")
        return read() if present else None

    def finish(self) -> None:
        if self.offset != len(self._data):
            raise ValueError("there are bytes after the end")
