"""Keeps a server's own names for a model from its buyers, who know the model by a public one."""

import re
from functools import lru_cache

from ce_gateway import Flow, Refusal, hookimpl
from ce_gateway.forwarding import apply_whole, chained
from ce_gateway.routing import encode_json
from ce_gateway_llm.catalog import Catalog, Model, spellings
from ce_gateway_llm.placement import published
from ce_gateway_llm.routes import METERED
from ce_gateway_pricing.reading.fields import Fields

#: The end of a chunk waits for the next, in case a name is cut in two. No more than this does.
MAX_WAITING = 64 << 10
_ERROR_LINE = re.compile(rb'^(?:error:|.*?(?<!\\)"error"\s*:\s*[{"]).*', re.MULTILINE)


class PublicNames:
    """The hooks that swap a model's public name for the server's, and back."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @hookimpl
    def runner_chosen(self, flow: Flow) -> None:
        """A call that a price rule has taken from the meter has not been renamed yet."""
        request, runner = flow.request, flow.runner
        if Model in flow.notes or not (request.content and runner):
            return
        if request.path.partition("?")[0] not in METERED or not self._catalog.covers(runner.app):
            return
        fields = Fields(request.content)
        if (name := fields.get("model", str)) is None:
            raise Refusal(400, "model: is required", reason="bad_field")
        flow.notes[Model] = model = self._catalog.find(runner.app, name)
        fields.values["model"] = model.upstream_name
        flow.model, request.content = model.name, fields.encoded()
        request.headers["Accept-Encoding"] = "identity"

    # Last, so that no other plugin's stream function replaces this one.
    @hookimpl(trylast=True)
    def responseheaders(self, flow: Flow) -> None:
        model = flow.notes.get(Model)
        response = flow.response
        if model is None or response is None or model.upstream_name == model.name:
            return
        own = (*spellings(model.upstream_name), *published(flow.runner))
        names = _names(model.name, own)
        for header, value in list(response.headers.items()):
            if value in own or model.upstream_name in value.split():
                response.headers[header] = model.name
        renamed = Renamer(names, response.status_code >= 400).feed
        earlier = response.stream
        if earlier is False:
            flow.notes[Renamer] = renamed
        else:
            response.stream = chained(earlier, renamed) if callable(earlier) else renamed

    @hookimpl(tryfirst=True)
    def response(self, flow: Flow) -> None:
        """Another plugin has had the answer buffered."""
        renamed = flow.notes.pop(Renamer, None)
        response = flow.response
        if renamed is not None and response is not None and response.content:
            response.content = apply_whole(renamed, response.content)


class _Names:
    """The patterns that find a server's names for one model."""

    def __init__(self, public: str, own: tuple[str, ...]) -> None:
        quoted = {encode_json(name)[1:-1] for name in own if name and name != public}
        # Some encoders write a slash as "\/".
        either = b"|".join(
            re.escape(name).replace(b"/", rb"\\?/")
            for name in sorted(quoted, key=len, reverse=True)
        )
        self._public = encode_json(public)[1:-1]
        # A server may add a version to the name that it was asked for.
        self._as_model = re.compile(rb'"model(?<!\\"model)"\s*:\s*"(?:%s)[\w.:@-]*"' % either).sub
        self._anywhere = re.compile(rb"(?<![\w-])(?:%s)(?![\w-])" % either).sub
        self._field = b'"model":"%s"' % self._public.replace(b"\\", b"\\\\")

    def in_answer(self, text: bytes) -> bytes:
        """What the model itself has written stays as it is."""
        text = self._as_model(self._field, text)
        if b"error" in text:
            return _ERROR_LINE.sub(lambda line: self.in_error(line[0]), text)
        return text

    def in_error(self, text: bytes) -> bytes:
        return self._anywhere(lambda _: self._public, text)


_names = lru_cache(1024)(_Names)


class Renamer:
    """One answer's stream function."""

    def __init__(self, names: _Names, is_error: bool) -> None:
        self._rename = names.in_error if is_error else names.in_answer
        self._waiting = b""

    def feed(self, chunk: bytes) -> bytes:
        text = self._waiting + chunk
        self._waiting = b""
        if chunk and not chunk.endswith(b"\n"):
            end = text.rfind(b"\n") + 1
            if len(text) - end > MAX_WAITING:
                end = text.rfind(b",", len(text) - MAX_WAITING) + 1 or len(text)
            text, self._waiting = text[:end], text[end:]
        return self._rename(text)
