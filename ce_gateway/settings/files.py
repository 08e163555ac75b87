"""Operators' files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ce_gateway.errors import ConfigError

MAX_FILE_BYTES = 4 << 20


def read_text(path: Path) -> str:
    """Read an operator's file. Raises ValueError with a message that names it."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than 4 MiB")
    return text


def write_secret(path: Path, content: bytes, replace: bool = True) -> None:
    with secret_file(path, replace) as file:
        file.write(content)


@contextmanager
def secret_file(path: Path, replace: bool = True) -> Iterator[IO[bytes]]:
    """Write an owner-only file that is whole or absent after a crash. Raises `ConfigError`."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as draft:
                yield draft
                draft.flush()
                os.fsync(draft.fileno())
            (os.replace if replace else os.link)(draft.name, path)
        sync_folder(path.parent)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def sync_folder(folder: Path) -> None:
    """A new file's name is not on disk until its folder is."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
