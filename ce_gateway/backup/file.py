"""The backup file: a line with its version, then gzip, whose length and CRC check the rest.

Inside are frames, each a size of four bytes and MessagePack: the Unix time at which it was made,
pages of entries, and an empty page.
"""

import gzip
import os
import time
import zlib
from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from ce_gateway.errors import ConfigError
from ce_gateway.settings.files import secret_file
from ce_gateway.store import Row

VERSION = 1
MAGIC = b"ce-gateway backup "
#: A page is a thousand entries, of which the largest have some tens of kilobytes.
MAX_FRAME = 256 << 20


async def write(path: Path, pages: AsyncIterable[list[Row]]) -> None:
    """The file is whole or absent, and only its owner can read it."""
    if os.path.lexists(path):
        raise ConfigError(f"{path} exists; give a new name, so that no good backup is replaced")
    with secret_file(path) as file:  # It renames, since a backup disk may have no hard links.
        file.write(b"%s%d\n" % (MAGIC, VERSION))
        with gzip.GzipFile("", "wb", 1, file) as packed:
            packed.write(_frame(time.time()))
            async for rows in pages:
                if rows:
                    packed.write(_frame(rows))
            packed.write(_frame([]))


@contextmanager
def reading(path: Path) -> Iterator[tuple[float, Iterator[list[Row]]]]:
    """When it was made, and its pages. Only reading them all shows that the file is sound."""
    with _checked(path):
        file = path.open("rb")
    with file:
        version = file.readline(64).removeprefix(MAGIC).rstrip(b"\n")
        if not version.isdigit():
            raise ConfigError(f"{path} is not a backup of ce-gateway, or was changed as if text")
        if int(version) != VERSION:
            raise ConfigError(
                f"{path} has format {int(version)}, and this release reads {VERSION}; "
                "upgrade ce-gateway"
            )
        packed = gzip.GzipFile(fileobj=file)
        with _checked(path):
            made = _next_frame(packed, float)
        yield made, _pages(path, packed)


def _pages(path: Path, packed: gzip.GzipFile) -> Iterator[list[Row]]:
    with _checked(path):
        while rows := _next_frame(packed, list[Row]):
            yield rows
        if packed.read(1):  # Reaching its end has gzip check the CRC.
            raise ValueError("it goes on after its end")


def _frame(value: object) -> bytes:
    encoded = msgspec.msgpack.encode(value)
    return len(encoded).to_bytes(4) + encoded


def _next_frame(packed: gzip.GzipFile, shape: Any) -> Any:
    if (size := int.from_bytes(packed.read(4))) > MAX_FRAME:
        raise ValueError("a page is too large")
    return msgspec.msgpack.decode(packed.read(size), type=shape)


@contextmanager
def _checked(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error, ValueError, msgspec.DecodeError) as error:
        raise ConfigError(f"{path} is cut short or damaged: {error}") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
