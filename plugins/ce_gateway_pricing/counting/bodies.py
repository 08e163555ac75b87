"""What expressions may know of a request: `request` and `upload`."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any

from ce_gateway import Flow, Refusal, Request
from ce_gateway.forwarding import apply_whole
from ce_gateway_pricing.counting import forms
from ce_gateway_pricing.counting.audio import FORMATS, audio_seconds
from ce_gateway_pricing.counting.forms import Form
from ce_gateway_pricing.counting.spool import Disk, Spool, too_large
from ce_gateway_pricing.counting.window import ReadAt
from ce_gateway_pricing.expressions import Expression
from ce_gateway_pricing.reading.fields import MAX_SMALL_BODY, bad_field, require_few_values
from ce_gateway_pricing.reading.strict import JSON, GuardedKeys, media_type, wrong_type

Values = dict[str, Any]

MULTIPART, URLENCODED = "multipart/form-data", "application/x-www-form-urlencoded"


class BodyNeeds:
    """What some expressions read of a call, taken together."""

    def __init__(self, expressions: Iterable[Expression]) -> None:
        every = list(expressions)
        reading = [each for each in every if each.uses("request")]
        self.keys = {key for each in reading for key in each.keys["request"]}
        self.guarded = GuardedKeys(name for each in reading for name in each.fields)
        self.size = any(each.uses("upload", "bytes") for each in every)
        self.audio = any(each.uses("upload", "audio_seconds") for each in every)
        self.answer = self.audio or any(each.uses("response") for each in every)


class Bodies:
    """The reader of requests' bodies, which it has kept in memory or on disk."""

    def __init__(self, max_upload: int) -> None:
        self._max_upload = max_upload
        #: By whether the payer is known, so that strangers cannot take the customers' room.
        self._disks = {True: Disk(), False: Disk()}
        self._large_json = asyncio.Lock()
        self._threads = asyncio.Semaphore(2)

    def ask_for(
        self, flow: Flow, wanted: BodyNeeds, is_needed_unpaid: bool, seconds: float
    ) -> None:
        request = flow.request
        if wanted.answer:
            request.headers["Accept-Encoding"] = "identity"
        length = _stated_length(request)
        if not (wanted.keys or wanted.audio or (wanted.size and length is None)):
            return
        is_file = media_type(request.headers) == MULTIPART or not wanted.keys
        is_ours = request.stream is True
        if is_ours:
            request.retained = False
            if is_file and (length is None or length > MAX_SMALL_BODY):
                if (length or 0) > self._max_upload:
                    raise too_large(self._max_upload)
                disk = self._disks[flow.payer is not None or not is_needed_unpaid]
                request.spool = Spool(disk, self._max_upload, seconds)
        elif callable(request.stream):
            flow.notes[Bodies] = request.stream  # Another plugin's edit, which the price must see.
        request.stream = False
        # A stranger is given neither disk nor the time that audio takes to measure.
        may_wait = is_ours and not is_needed_unpaid and (request.spool or wanted.audio)
        request.unpaid_limit = 1 if may_wait else None

    def read(self, flow: Flow, wanted: BodyNeeds) -> Values | Awaitable[Values]:
        request = flow.request
        if (edit := flow.notes.pop(Bodies, None)) and (sent := request.content) is not None:
            request.content = apply_whole(edit, sent)
        if "?" in request.path and wanted.keys:
            _refuse_rivals_in_query(request, wanted.guarded)
        body = request.content
        if body is None and request.spool is None:
            length = _stated_length(request)
            if wanted.keys or wanted.audio or (wanted.size and length is None):
                raise Refusal(500, "a plugin has kept the body from its price", reason="no_body")
            return {"upload": {"bytes": length}}
        if body is None or wanted.audio or len(body) > MAX_SMALL_BODY:
            return self._read_large(request, wanted)
        return _values(request, wanted)

    async def _read_large(self, request: Request, wanted: BodyNeeds) -> Values:
        if request.content and wanted.keys and media_type(request.headers) == JSON:
            async with self._large_json:  # One at a time, so that other requests get turns between.
                await require_few_values(request.content)
                if not wanted.audio:
                    return _values(request, wanted)
        async with self._threads:
            return await asyncio.to_thread(_values, request, wanted)


def _stated_length(request: Request) -> int | None:
    length = request.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else None


def _refuse_rivals_in_query(request: Request, guarded: GuardedKeys) -> None:
    """Some servers take a field from the query before the body."""
    for name in Request("", request.path.replace(";", "&"), request.headers).query:
        if name in guarded:
            raise bad_field(name[:100], "must be in the body, and not in the query")


def _values(request: Request, wanted: BodyNeeds) -> Values:
    body = request.content or b""
    spool = request.spool
    kind = media_type(request.headers)
    read_at: ReadAt = lambda offset, size: body[offset : offset + size]  # noqa: E731
    size = len(body)
    if isinstance(spool, Spool):
        read_at, size = spool.read_at, spool.size
    fields: Values = {}
    files = [("body", range(size))]
    upload = dict[str, float](bytes=size)
    if kind == MULTIPART:
        form = forms.read_multipart(request.headers["Content-Type"], read_at, size)
        fields = _fields_of(form, wanted.guarded)
        files = form.files
        _replace_body(request, form, read_at)
    elif wanted.keys and size:
        fields = _fields(request, kind, body, wanted, read_at)
    if wanted.audio:
        if not files:
            raise bad_field("file", "is missing")
        upload["audio_seconds"] = sum(_seconds(name, read_at, span) for name, span in files)
    return {"request": fields, "upload": upload}


def _fields(request: Request, kind: str, body: bytes, wanted: BodyNeeds, read_at: ReadAt) -> Values:
    guarded = wanted.guarded
    if kind == JSON:
        found = guarded.fields(body).values
        names = found if None in wanted.keys else wanted.keys & found.keys()
        return {name: guarded.value(found[name], name) for name in names if name is not None}
    if kind != URLENCODED or len(body) > forms.MAX_TEXT or body.lstrip()[:1] in b"[{":
        raise wrong_type(f"must be {JSON} for JSON, and else that of a form")
    _replace_body(request, form := forms.read_urlencoded(body), read_at)
    return _fields_of(form, guarded)


def _fields_of(form: Form, guarded: GuardedKeys) -> Values:
    """A field such as `input[]` is a list. A file is an object with its `bytes`."""
    fields: Values = {}
    every = [*form.fields, *((name, {"bytes": len(span)}) for name, span in form.files)]
    names = []
    for name, value in every:
        if not name.endswith("[]"):
            fields[name] = value
        elif isinstance(known := fields.get(name := name[:-2]), list):
            known.append(value)
            continue
        else:
            fields[name] = [value]
        names.append(name)
    guarded.check(names)
    return fields


def _replace_body(request: Request, form: Form, read_at: ReadAt) -> None:
    request.headers["Content-Type"] = form.content_type
    if isinstance(request.spool, Spool):
        request.spool.pieces = form.pieces
    else:
        request.content = b"".join(
            each if isinstance(each, bytes) else read_at(each.start, len(each))
            for each in form.pieces
        )


def _seconds(name: str, read_at: ReadAt, span: range) -> float:
    try:
        return audio_seconds(read_at, span)
    except ValueError:
        text = f"{name[:100]}: its length cannot be read; send a whole file of {FORMATS}"
        raise Refusal(400, text, reason="unreadable_audio") from None
