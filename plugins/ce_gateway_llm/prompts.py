"""What a request gives the model to read: text, attachments, and tools."""

import re
from collections.abc import Container, Mapping
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw

from ce_gateway_llm.guesses import Sample
from ce_gateway_pricing.reading.fields import UNREADABLE, bad_field, decoded

#: Few models take less for an image, and a guess should be low.
TOKENS_PER_ATTACHMENT = 256
#: The most messages, parts and texts of one request.
MAX_PARTS = 50_000
#: The fields that may have attachments, and the others that the model reads.
_CONVERSATION = frozenset(
    {"messages", "input", "prompt", "content", "system", "instructions", "query", "documents"}
    | {"texts", "images"}
)
_OTHER_TEXT = frozenset(
    {"tools", "functions", "suffix", "input_prefix", "input_suffix", "input_extra", "context"}
)
_READ = _CONVERSATION | _OTHER_TEXT
_MEDIA = re.compile(
    r"(?:input_)?(?:image|audio|video|file)(?:s|_url|_data|_embeds|_id|_pil)?"
    r"|multimodal_data|prompt_embeds|item_reference|compaction|computer_screenshot"
)
#: A tool call's arguments are the client's own data, whatever their names.
_DATA = frozenset({"input", "arguments", "parameters", "input_schema", "annotations", "citations"})
_LABELS = frozenset(
    {"type", "role", "id", "call_id", "tool_call_id", "tool_use_id", "cache_control", "signature"}
    | {"status", "detail", "format", "media_type", "mime_type", "filename", "file_id", "uuid"}
    | {"encrypted_content"}
)
_MAX_PATH = 4096
_is_base64 = re.compile(r"[\w+/=\s-]*+", re.ASCII).fullmatch
_is_token_ids = re.compile(rb"[\[\]\d\s,]*+").fullmatch
#: The tools that the client runs. A server runs any other itself, at the seller's cost.
_is_clients_tool = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|(?:bash|text_editor|computer|memory).*"
).fullmatch


class _PlainMessage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    role: str
    content: str


_plain = msgspec.json.Decoder(list[_PlainMessage] | str).decode


def is_plain(values: Mapping[str, Raw]) -> bool:
    """Whether a `Prompt` of these is sure to be valid, and only text. This is far quicker."""
    try:
        for name in _READ.intersection(values):
            if name == "images":
                return False
            _plain(values[name])
    except UNREADABLE:
        return False
    return True


def hosted_type(tool: object) -> str:
    """The type of a tool that the server would run itself, or else "". Go ignores a key's case."""
    if not isinstance(tool, dict):
        return ""
    for key, kind in tool.items():
        is_hosted = key.casefold() == "type" and kind and not _is_clients_tool(str(kind))
        if is_hosted and not (kind == "tool_search" and tool.get("execution") == "client"):
            return str(kind)
    return ""


@lru_cache(256)
def _names_media(word: str) -> bool:
    return _MEDIA.fullmatch(word) is not None


class Prompt:
    """All that a request has to be read. Raises a `Refusal` if it names what is not `allowed`."""

    def __init__(self, values: Mapping[str, Raw], allowed: Container[str]) -> None:
        self.attachments = 0
        self._allowed = allowed
        self._texts: list[str] = []
        self._token_ids = self._parts = 0
        self._field = ""
        for name in sorted(_READ.intersection(values)):
            self._add(name, values[name])
        self._sample = Sample(" ".join(self._texts))
        self._texts.clear()

    def tokens(self) -> int:
        """A guess."""
        attached = self.attachments * TOKENS_PER_ATTACHMENT
        return max(self._sample.tokens() + self._token_ids + attached, 1)

    def _add(self, field: str, raw: Raw) -> None:
        if _is_token_ids(raw):
            self._token_ids += bytes(raw).count(b",") + 1
            return
        self._field, value = field, decoded(raw, field)
        try:
            if field in _OTHER_TEXT:
                self._add_data(value)
            elif field == "images":
                self._add_media(field, value)
            else:
                self._visit(value)
        except RecursionError:
            raise bad_field(field, "is nested too deeply") from None

    def _visit(self, value: Any) -> None:
        if type(value) is str:
            self._texts.append(value)
        elif type(value) is dict:
            self._add_part(value)
        elif type(value) is list:
            self._count_parts(len(value))
            for each in value:
                self._visit(each)
        elif type(value) is int:
            self._token_ids += 1

    def _add_part(self, part: dict[str, Any]) -> None:
        self._count_parts(len(part))
        kind = part.get("type")
        before = self.attachments
        is_media = type(kind) is str and _names_media(kind[:30])
        for written, value in part.items():
            if not value or (key := written.casefold()[:30]) in _LABELS:
                continue
            if _names_media(key) or (is_media and key in ("url", "path", "data")):
                self._add_media(key, value)
            elif key == "source" and type(value) is dict:
                is_text = kind == "document" and value.get("type") in ("text", "content")
                self._visit(value) if is_text else self._add_media(key, value)
            elif key == "tools":
                self._add_tools(value)
            elif key in _DATA:
                self._add_data(value)
            else:
                self._visit(value)
        if is_media and self.attachments == before:
            self.attachments += 1  # It names one that the server has stored.

    def _add_media(self, key: str, value: object) -> None:
        self.attachments += len(value) if isinstance(value, list) else bool(value)
        if "urls" not in self._allowed:
            self._require_inline(key, value)

    def _require_inline(self, key: str, value: object) -> None:
        if isinstance(value, dict | list):
            self._count_parts(len(value))
            pairs = value.items() if isinstance(value, dict) else ((key, each) for each in value)
            for inner, each in pairs:
                if inner not in _LABELS:
                    self._require_inline(inner, each)
        elif isinstance(value, str) and value and not value.startswith("data:"):
            is_address = key.casefold().endswith(("url", "path")) or (
                # SGLang opens these as files, and a path can pass for Base64.
                key in ("image", "video", "audio") and value[0] == "/" and len(value) <= _MAX_PATH
            )
            if is_address or not _is_base64(value[:256] + value[-16:]):
                text = "an attachment must be in the request, as a data: URL; no address is fetched"
                raise bad_field(self._field, text)

    def _add_tools(self, tools: object) -> None:
        self._count_parts(len(tools) if isinstance(tools, list) else 0)
        for kind in map(hosted_type, tools if isinstance(tools, list) else ()):
            if kind and kind not in self._allowed:
                raise bad_field(self._field, f'the tool "{kind[:100]}" is not offered')
        self._add_data(tools)

    def _add_data(self, value: object) -> None:
        self._texts.append(value if type(value) is str else msgspec.json.encode(value).decode())

    def _count_parts(self, count: int) -> None:
        self._parts += count
        if self._parts > MAX_PARTS:
            raise bad_field(self._field, f"may have {MAX_PARTS} items and keys at most")
