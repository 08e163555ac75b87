"""Reads a form, and writes it anew, so that no app can find a field or a file that we did not."""

import io
import re
import secrets
import warnings
from collections.abc import Coroutine
from typing import Any, NamedTuple, cast
from urllib.parse import parse_qsl, unquote, urlencode

from aiohttp import (
    BadContentDispositionHeader,
    BadContentDispositionParam,
    BodyPartReader,
    MultipartReader,
    StreamReader,
)
from aiohttp.http_exceptions import HttpProcessingError

from ce_gateway_pricing.counting.spool import Piece
from ce_gateway_pricing.counting.window import ReadAt, Window
from ce_gateway_pricing.reading.fields import bad_field

MAX_FIELDS = 256
#: Of all the fields that are not files.
MAX_TEXT = 1 << 20
MAX_LINE = 8192
#: The most lines that a form may have outside its fields and files.
MAX_LINES = 16 * MAX_FIELDS
_UNSAFE = re.compile(r'["\\\x00-\x1f\x7f\ud800-\udfff]')
#: Of a Content-Disposition. aiohttp's own reading fails on a file name with two semicolons.
_PARAMETER = re.compile(r';\s*+([\w*-]++)\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"|([^;\s]*+))')
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+", re.ASCII)

# aiohttp's warnings quote the client's header, and Python would remember each one for good.
warnings.simplefilter("ignore", BadContentDispositionHeader)
warnings.simplefilter("ignore", BadContentDispositionParam)


class Form(NamedTuple):
    """A form that has been read, and the pieces of the one that the app gets."""

    fields: list[tuple[str, str]]
    #: Each file's field, and where it lies in the body.
    files: list[tuple[str, range]]
    content_type: str
    pieces: list[Piece]


class _Stream:
    """What aiohttp's reader asks of a stream. It never waits, so it can be read in a thread."""

    def __init__(self, file: Window) -> None:
        self._file, self._lines = file, MAX_LINES

    async def read(self, size: int) -> bytes:
        return self._file.read(size)

    async def readline(self, max_line_length: int = MAX_LINE) -> bytes:
        self._lines -= 1
        if self._lines < 0 or len(line := self._file.readline(MAX_LINE)) == MAX_LINE:
            raise ValueError("it has too many lines, or one that is too long")
        return line

    def at_eof(self) -> bool:
        return self._file.tell() >= self._file.size

    def unread_data(self, data: bytes) -> None:
        self._file.seek(-len(data), io.SEEK_CUR)


def read_urlencoded(body: bytes) -> Form:
    try:
        fields = parse_qsl(body.decode(), True, errors="strict", max_num_fields=MAX_FIELDS)
    except ValueError:
        raise bad_field("body", f"must be a form in UTF-8, of up to {MAX_FIELDS} fields") from None
    return Form(fields, [], "application/x-www-form-urlencoded", [urlencode(fields).encode()])


def read_multipart(content_type: str, read_at: ReadAt, size: int) -> Form:
    try:
        return _finished(_read_parts(content_type, Window(read_at, range(size), size)))
    except (ValueError, RuntimeError, AssertionError, LookupError, HttpProcessingError):
        raise bad_field("body", "is not a valid multipart form in UTF-8") from None


def _finished(reading: Coroutine[Any, Any, Form]) -> Form:
    try:
        reading.send(None)
    except StopIteration as end:
        return cast(Form, end.value)
    raise RuntimeError("the form's reader has waited")


async def _read_parts(content_type: str, file: Window) -> Form:
    reader = MultipartReader({"Content-Type": content_type}, cast(StreamReader, _Stream(file)))
    boundary = secrets.token_hex(20)
    room = MAX_TEXT
    form = Form([], [], f"multipart/form-data; boundary={boundary}", [])
    while (part := await reader.next()) is not None:
        name, filename = _names_in(part.headers.get("Content-Disposition", ""))
        if not isinstance(part, BodyPartReader) or not name or _UNSAFE.search(name):
            raise bad_field("body", "each part must be one field or file, with a plain name")
        coding = part.headers.get("Content-Transfer-Encoding", "binary").lower()
        if coding not in ("binary", "8bit", "7bit") or "Content-Encoding" in part.headers:
            raise bad_field(name[:100], "must not be encoded")
        if len(form.fields) + len(form.files) >= MAX_FIELDS:
            raise bad_field("body", f"a form may have {MAX_FIELDS} fields at most")
        start = file.tell()
        size = 0
        while not part.at_eof():
            size += len(await part.read_chunk(256 << 10))
        if filename:
            form.files.append((name, range(start, start + size)))
        elif (room := room - size) < 0:
            raise bad_field(name[:100], f"the fields of a form may have {MAX_TEXT} bytes in all")
        else:
            form.fields.append((name, _text_at(file, start, size)))
        head = _head(boundary, name, filename, part.headers.get("Content-Type", ""))
        form.pieces.extend((head, range(start, start + size), b"\r\n"))
    form.pieces.append(f"--{boundary}--\r\n".encode())
    return form


def _names_in(disposition: str) -> tuple[str, str]:
    """A part's field, and its file's name if it has one."""
    given = {key.lower(): quoted or bare for key, quoted, bare in _PARAMETER.findall(disposition)}
    filename = given.get("filename") or unquote(given.get("filename*", "").rpartition("'")[2])
    return given.get("name", ""), filename


def _text_at(file: Window, start: int, size: int) -> str:
    after = file.tell()
    file.seek(start)
    text = file.read(size).decode()
    file.seek(after)
    return text


def _head(boundary: str, name: str, filename: str, content_type: str) -> bytes:
    head = f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"'
    if filename:
        head += f'; filename="{_UNSAFE.sub("_", filename)}"'
        if kind := _MEDIA_TYPE.match(content_type):
            head += f"\r\nContent-Type: {kind[0]}"
    return f"{head}\r\n\r\n".encode()
