"""Static runners: those of the runners file, and those of `[sidecar]` and `[apps]`."""

import hashlib
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from ce_gateway.addresses.target import TOKEN
from ce_gateway.addresses.urls import as_http, socket_path
from ce_gateway.apps.configured.static_file import (
    line_of_fault,
    read_entries,
    with_our_keys,
)
from ce_gateway.apps.rules import check_fit, generated_id
from ce_gateway.apps.spec import (
    SINGLE_SHOT,
    Gpu,
    InvalidRunner,
    PriceInfo,
    RunnerSpec,
    parse_spec,
)
from ce_gateway.errors import ConfigError
from ce_gateway.money import MAX_DIGITS, decimal_text
from ce_gateway.runtime.ids import base32
from ce_gateway.settings import http_url, parse_header_lines, read_text
from ce_gateway.settings.core import (
    RUNNER_ID,
    AppKeys,
    AppRunner,
    CoreSettings,
    OrchestratorSettings,
    SidecarSettings,
)

SIDECAR_ID = "app"


class FileKeys(NamedTuple):
    """The keys that the runners file has beyond a heartbeat's. `_runner` checks their values."""

    id: str = ""
    """The runner's name in URLs: up to 128 letters, digits and `_-.`. It needs this or a
    `label`."""
    label: str = ""
    """A name from which the id is derived, the same at each start."""
    routing: str = "runner-id"
    """With `label`, the label itself is the id."""
    health_url: str = ""
    """A URL to check, or a path to add to `runner_url`. The runner gets no work until a check
    passes. Three failures in a row hide it and end its sessions, and one pass brings it back."""
    health_code: int = 200
    """The status of a check that passes."""
    healthy_status_code: int = 200
    """Another name for `health_code`."""
    headers_file: str = ""
    """A file of `Name: value` lines, which replace the client's headers of those names. Plugins and
    clients never see them."""
    methods: tuple[str, ...] | None = None
    """The methods allowed. Others get 405."""
    paths: tuple[str, ...] | None = None
    """The path prefixes allowed, matched by whole segments of the path as it was sent. Others get
    403."""


FILE_KEYS = (
    *(name for name in RunnerSpec.__struct_fields__ if name != "states_price"),
    *FileKeys._fields,
)


@dataclass(frozen=True)
class StaticRunner:
    id: str
    spec: RunnerSpec
    health_url: str = ""
    health_code: int = 200
    headers: tuple[tuple[str, str], ...] = ()
    methods: tuple[str, ...] | None = None
    paths: tuple[str, ...] | None = None
    #: The Unix socket on which `health_url` is asked, if any.
    health_socket: str = ""
    #: One that the configuration itself lists is the operator's own, and needs no grant.
    granted: bool = False


def static_runners(settings: CoreSettings) -> list[StaticRunner]:
    """Read them all, or raise `ConfigError`."""
    orchestrator = settings.orchestrator
    if orchestrator is None:
        return []
    runners = _at_the_root(settings)
    if (file := orchestrator.runners_file) is not None:
        _add_file(file, runners, orchestrator)
    return list(runners.values())


def app_spec(name: str, app: AppKeys, url: str = "", capacity: int = 0) -> RunnerSpec:
    """That of one of an app's listed runners or, with no `url`, of the app itself."""
    return RunnerSpec(
        url,
        name,
        SINGLE_SHOT,
        capacity,
        price_info=PriceInfo(Decimal(decimal_text(app.price, MAX_DIGITS)), unit=app.unit),
        preserve_host=app.preserve_host,
        states_price="price" in app.model_fields_set,
    )


def app_name(place: str, app: AppKeys) -> str:
    return app.name if isinstance(app, SidecarSettings) else place.removeprefix("apps.")


def _add_file(file: Path, runners: dict[str, StaticRunner], settings: OrchestratorSettings) -> None:
    try:
        entries, strict = read_entries(file)
    except (InvalidRunner, ValueError) as error:
        raise ConfigError(f"orchestrator.runners_file: {error}") from None
    for number, entry in enumerate(entries):
        try:
            runner = _runner(entry, strict, file.parent, settings)
            if runners.setdefault(runner.id, runner) is not runner:
                raise InvalidRunner("another runner has the same id or label")
        except (InvalidRunner, ValueError) as error:
            line = line_of_fault(file, number, str(error))
            raise ConfigError(f"{file}, line {line}: runner {number + 1}: {error}") from None


def _at_the_root(settings: CoreSettings) -> dict[str, StaticRunner]:
    runners: dict[str, StaticRunner] = {}
    for place, app in settings.root_apps().items():
        listed: dict[str, SidecarSettings | AppRunner] = (
            {place: app}
            if isinstance(app, SidecarSettings)
            else {f"{place}.runners.{number}": each for number, each in enumerate(app.runners)}
        )
        for where, keys in listed.items():
            try:
                runner = _of_app(app_name(place, app), app, keys)
            except (InvalidRunner, ValueError) as error:
                raise ConfigError(f"{where}: {error}") from None
            if runners.setdefault(runner.id, runner) is not runner:
                twin = f'the id "{runner.id}"' if keys.id else "this URL"
                raise ConfigError(f"{where}: another runner has {twin}; give each its own id")
    return runners


def _of_app(name: str, app: AppKeys, runner: SidecarSettings | AppRunner) -> StaticRunner:
    if isinstance(runner, SidecarSettings):
        url, default_id = runner.app, SIDECAR_ID
    else:
        # Not from its place in the list: its accounts and its slots must outlast an edit.
        url = runner.url
        default_id = f"{name[:100]}-{_digest(runner.url)[:6]}"
    health_url, health_socket = _health(app.health_url or "", url)
    return StaticRunner(
        runner.id or default_id,
        app_spec(name, app, url, runner.capacity),
        health_url,
        headers=_headers(runner.headers_file) if runner.headers_file else (),
        health_socket=health_socket,
        granted=True,
    )


def _digest(text: str) -> str:
    return base32(hashlib.sha256(text.encode()).digest()[:8])


def _health(url: str, runner_url: str) -> tuple[str, str]:
    """The URL to check, and the Unix socket to ask it on, if any."""
    socket = ""
    if url.startswith("/"):
        socket = socket_path(runner_url)
        base = "http://localhost" if socket else as_http(runner_url)
        url = base.partition("?")[0].rstrip("/") + url
    try:
        return url and str(http_url(url)), socket
    except ValueError as error:
        raise InvalidRunner(f"health_url {error}") from None


def _runner(
    entry: object, strict: bool, folder: Path, settings: OrchestratorSettings
) -> StaticRunner:
    fields = with_our_keys(entry, FILE_KEYS, strict, "the entry")
    if isinstance(fields.get("gpu"), dict):
        fields["gpu"] = with_our_keys(fields["gpu"], Gpu.__struct_fields__, strict, "gpu")
    if fields.get("price_info") is not None:
        if isinstance(fields["price_info"], dict) and "price_per_unit" in fields["price_info"]:
            raise InvalidRunner('price_info needs a "price", in USD: there are no pixel prices')
        price = with_our_keys(fields["price_info"], PriceInfo.__struct_fields__, True, "price_info")
        if price.get("price") is None and fields["price_info"]:
            raise InvalidRunner('price_info needs a "price", in USD; for free work, remove it')
        # The JSON form is Livepeer's, in which a price is by the hour unless it says otherwise.
        if strict and "unit" not in price and str(price.get("price", "")).strip("0."):
            raise InvalidRunner('price_info needs a unit: "fixed" for each call, or "hour"')
        fields["price_info"] = price
    spec = parse_spec(fields, by_operator=True)
    runner_id = _runner_id(fields, spec, settings)
    check_fit(runner_id, spec, settings)

    health_url, health_socket = _health(str(fields.get("health_url") or ""), spec.runner_url)
    code = fields.get("health_code") or fields.get("healthy_status_code") or 200
    if type(code) is not int or not 200 <= code <= 599:
        raise InvalidRunner("the healthy status code must be a number from 200 to 599")

    methods, paths = _texts(fields, "methods", TOKEN.pattern), _texts(fields, "paths", r"/[^?*\s]*")
    return StaticRunner(
        runner_id,
        spec,
        health_url,
        code,
        _headers(folder / str(fields["headers_file"])) if fields.get("headers_file") else (),
        None if methods is None else tuple(method.upper() for method in methods),
        None if paths is None else tuple(path.rstrip("/") for path in paths),
        health_socket,
    )


def _runner_id(fields: dict[str, Any], spec: RunnerSpec, settings: OrchestratorSettings) -> str:
    name = fields.get("id", fields.get("label"))
    if not isinstance(name, str) or not name.strip():
        raise InvalidRunner("needs an ID (TOML) or a label (JSON)")
    routing = str(fields.get("routing") or "runner-id").strip().lower()
    if routing not in ("label", "runner-id"):
        raise InvalidRunner('routing must be "label" or "runner-id"')
    if "id" not in fields and routing == "runner-id":
        # From the label, so that URLs outlast reloads and restarts, and agree among replicas.
        return generated_id(_digest(name.strip()), spec, settings)
    if not RUNNER_ID.fullmatch(name.strip()):
        raise InvalidRunner(f'"{name}" goes into URLs: use up to 128 letters, digits and "_-."')
    return name.strip()


def _texts(fields: dict[str, Any], name: str, pattern: str) -> list[str] | None:
    given = fields.get(name)
    if given is None:
        return None
    if (
        not isinstance(given, list)
        or not given
        or not all(isinstance(text, str) and re.fullmatch(pattern, text.strip()) for text in given)
    ):
        example = '["GET", "POST"]' if name == "methods" else '["/v1/chat"], with no wildcard'
        raise InvalidRunner(f"{name} must be a list such as {example}")
    return [text.strip() for text in given]


def _headers(file: Path) -> tuple[tuple[str, str], ...]:
    text = read_text(file)
    try:
        return parse_header_lines(text)
    except ValueError as error:
        raise InvalidRunner(f"{file}: {error}") from None
