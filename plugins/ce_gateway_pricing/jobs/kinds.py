"""A kind of job, as `[[apps.NAME.jobs]]` describes it: the call that starts one, and its paths."""

import re
from collections.abc import Callable
from typing import Protocol, TypeVar
from urllib.parse import parse_qsl, unquote

from ce_gateway import ConfigError, Request
from ce_gateway.gateway import Config, configured_apps
from ce_gateway_pricing.expressions import Expression
from ce_gateway_pricing.reading.strict import GuardedKeys
from ce_gateway_pricing.spellings import Meanings, folded

T = TypeVar("T")

ID = "{id}"
_TEMPLATE = re.compile(r"(?:/[^/?#%;*\\\x00-\x20]+)+/?(?:\?[^#%;\x00-\x20]+)?").fullmatch
#: What makes servers differ over where a segment ends.
_UNSURE = re.compile(r"[/\\;%?#\x00-\x1f]").search


class Settings(Protocol):
    """One table of `[[apps.NAME.jobs]]`."""

    started_by: str
    id: str
    paths: tuple[str, ...]
    failed: str | None
    keep: float


class Template:
    """A path such as `/history/{id}` or `/view?filename={id}`. Raises ValueError."""

    def __init__(self, text: str) -> None:
        path, _, query = text.partition("?")
        self._parameters = dict(parse_qsl(query, keep_blank_values=True))
        self._key = next((key for key, value in self._parameters.items() if value == ID), None)
        has_id = (ID in path) != (self._key is not None) and text.count(ID) == 1
        if not (_TEMPLATE(text) and has_id and text.count("{") == 1):
            raise ValueError(f'"{text}" must be like "/history/{ID}" or "/view?filename={ID}"')
        #: All below this is private, since it may list or name other payers' jobs.
        self.prefix = path.partition(ID)[0].rpartition("/")[0] if ID in path else path
        if not self.prefix:
            raise ValueError(f'"{text}" needs a segment before {ID}, or every path would be a job')
        pattern = re.escape(path.rstrip("/")).replace(re.escape(ID), "([^/]+)")
        self._match = re.compile(f"{pattern}/?").fullmatch
        self._guarded = GuardedKeys(self._parameters)

    def id_in(self, request: Request) -> str | None:
        """None unless the request is this path, in a spelling that has one reading."""
        path, _, query = request.path.partition("?")
        segments = [unquote(each) for each in path.split("/")]
        if any(map(_UNSURE, segments)) or not (found := self._match("/".join(segments))):
            return None
        if self._parameters and not self._has_plain_query(request, query):
            return None
        return found[1] if self._key is None else request.query.get(self._key)

    def _has_plain_query(self, request: Request, query: str) -> bool:
        """A parameter with a fixed value may be left out. A body might give another."""
        headers = request.headers
        has_body = headers.get("Content-Length", "0") != "0" or "Content-Type" in headers
        if ";" in query or (has_body and request.method not in ("GET", "HEAD")):
            return False
        given = [pair for pair in request.query.items() if pair[0] in self._guarded]
        is_each_once = len(dict(given)) == len(given)
        return is_each_once and all(self._parameters.get(k) in (ID, value) for k, value in given)


class JobKind:
    """One kind of job of one app. Raises `ConfigError`."""

    def __init__(self, app: str, place: str, settings: Settings) -> None:
        def checked(key: str, make: Callable[[], T]) -> T:
            try:
                return make()
            except ValueError as error:
                raise ConfigError(f"{place}.{key}: {error}") from None

        self.name, self.app, self.settings = place, app, settings
        self.method, self._path = checked("started_by", lambda: _start(settings.started_by))
        self.templates = checked("paths", lambda: [Template(each) for each in settings.paths])
        self.id = checked("id", lambda: _of_the_answer(settings.id))
        failed = settings.failed
        self.failed = checked("failed", lambda: None if failed is None else _of_the_answer(failed))
        #: Not its place, so that its ids outlast a change in the order of the file.
        self.scope = f"job\t{app}\t{self.method} {self._path}\t{self.templates[0].prefix}"
        self._loose = folded(self._path)

    def may_start(self, meanings: Meanings, is_on_a_job: bool) -> bool:
        """On a job's own path, all below `started_by` may give ids."""
        ours = self._loose
        return self.method in meanings.methods and any(
            (len(path) == len(ours) or (is_on_a_job and len(path) > len(ours)))
            and all(ID in mine or mine == given for mine, given in zip(ours, path, strict=False))
            for path in meanings.loose
        )

    def surely_starts(self, meanings: Meanings) -> bool:
        """Such as `POST /jobs`, which must pass although `GET /jobs` is private."""
        if self.method in ("GET", "HEAD") or meanings.methods != {self.method} or ID in self._path:
            return False
        return meanings.literal == {tuple(self._path.split("/")[1:])}


def kinds_in(config: Config) -> list[JobKind]:
    names = {id(app): name for name, app in configured_apps(config).items()}
    return [
        JobKind(names[id(app)], f"{place}.jobs.{number}", job)
        for place, app in config.core.root_apps().items()
        for number, job in enumerate(app.jobs)
    ]


def _start(text: str) -> tuple[str, str]:
    found = re.fullmatch(r"([A-Za-z-]{1,32}) +(/[^?#%;*\\\x00-\x20]*)(?:\?\S*)?", text.strip())
    if found is None:
        raise ValueError('must be a method and a path, such as "POST /prompt"')
    return found[1].upper(), found[2]


def _of_the_answer(text: str) -> Expression:
    if not (expression := Expression(text, ["response"])).keys:
        raise ValueError("must use response")
    return expression
