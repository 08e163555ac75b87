"""Loads the configuration: a TOML file, then the environment, then flags."""

import json
import os
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError, create_model
from pydantic_core import ErrorDetails
from yarl import URL

from ce_gateway.errors import ConfigError
from ce_gateway.plugins.loader import Plugins
from ce_gateway.runners.static import static_runners
from ce_gateway.settings import Listener, Section, read_text, suggestion
from ce_gateway.settings.sections import CoreSettings, PluginSettings

ENV_PREFIX = "CE_GATEWAY_"
S = TypeVar("S", bound=Section)


@dataclass(frozen=True)
class Config:
    core: CoreSettings
    plugins: Plugins

    def section(self, model: type[S]) -> S | None:
        """The section declared with `model`, or None if the operator wrote none."""
        return next((value for _, value in self.core if isinstance(value, model)), None)

    def is_public(self, listener: Listener) -> bool:
        """Whether other machines can reach it, directly or through this process's edge."""
        edge = self.core.edge
        if not listener.listen.is_loopback:
            return True
        if edge is None or edge.listen.is_loopback:
            return False
        return any(URL(route.upstream).port == listener.listen.port for route in edge.routes)


def load_config(
    file: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[object] = (),
) -> Config:
    """Read and check everything; nothing is created or dialled. Raises `ConfigError`.

    `overrides` has the file's shape and wins over it. `plugins` are paths, modules or objects.
    """
    base = file.absolute().parent if file else Path.cwd()
    written = _read(file) if file else {}
    overrides = overrides or {}

    early = _merged(written, _environment(CoreSettings, strict=False), overrides)
    wanted = _validated(PluginSettings, early.get("plugins", {}), base, "plugins")
    extra = list(plugins)
    loaded = Plugins(
        [*(Path(each) for each in extra if isinstance(each, str | Path)), *wanted.paths],
        wanted.disable,
        [each for each in extra if not isinstance(each, str | Path)],
    )

    model = _with_sections(loaded)
    _refuse_stray_keys(model, written)
    _refuse_inline_secrets(model, written)
    values = _merged(written, _environment(model, strict=True), overrides)
    if "sidecar" in values:
        values.setdefault("orchestrator", {})
    config = Config(_validated(model, values, base), loaded)
    static_runners(config.core)
    loaded.call("check_settings", config=config)
    return config


def _read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file), parse_float=Decimal)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{file} is not valid TOML: {error}") from None
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _with_sections(plugins: Plugins) -> type[CoreSettings]:
    fields: dict[str, Any] = {}
    for declared in plugins.call("declare_settings"):
        for name, section in declared.items():
            if name in fields or name in CoreSettings.model_fields:
                raise ConfigError(f"two plugins declare the section [{name}]; disable one")
            fields[name] = (section | None, None)
    model: type[CoreSettings] = create_model("Settings", __base__=CoreSettings, **fields)
    return model


def _environment(model: type[Section], strict: bool) -> dict[str, Any]:
    """Values stay text, so that amounts stay exact. A list or a table is written as JSON."""
    values: dict[str, Any] = {}
    for variable, text in sorted(os.environ.items()):
        if not variable.upper().startswith(ENV_PREFIX):
            continue
        name, *keys = variable[len(ENV_PREFIX) :].lower().split("__")
        if name not in model.model_fields:
            # Names without "__" are left alone: Kubernetes sets CE_GATEWAY_PORT for a service.
            if keys and strict:
                hint = suggestion(name, model.model_fields)
                raise ConfigError(f'{variable}: there is no section "{name}"{hint}')
            if strict and not text.startswith("tcp://"):
                _refuse_one_underscore(model, variable, name)
            continue
        value: Any = text
        if text.lstrip().startswith(("[", "{")) and not set(keys) & _secrets(model, name):
            with suppress(ValueError, RecursionError):  # "[::1]:8935" is no list.
                value = json.loads(text, parse_float=Decimal)
        for key in reversed(keys):
            value = {key: value}
        values = _merged(values, {name: value})
    return values


def _sections(model: type[Section]) -> dict[str, type[Section]]:
    return {
        name: kind
        for name, field in model.model_fields.items()
        for kind in get_args(field.annotation) or [field.annotation]
        if isinstance(kind, type) and issubclass(kind, Section)
    }


def _secrets(model: type[Section], name: str) -> set[str]:
    section = _sections(model).get(name)
    return set(section.secret_names()) if section else set()


def _refuse_one_underscore(model: type[Section], variable: str, name: str) -> None:
    for title, section in _sections(model).items():
        key = name.removeprefix(f"{title}_")
        if key != name and key in section.key_names():
            meant = f"{ENV_PREFIX}{title}__{key}".upper()
            raise ConfigError(f"{variable}: put two underscores after the section: {meant}")


def _refuse_stray_keys(model: type[Section], written: Mapping[str, Any]) -> None:
    for key in written.keys() - model.key_names():
        homes = [
            f"[{name}]"
            for name, each in _sections(model).items()
            if key.lower() in each.key_names()
        ]
        if homes and not isinstance(written[key], dict):
            raise ConfigError(f'"{key}" belongs under a section\'s heading: {", ".join(homes)}')


def _refuse_inline_secrets(model: type[Section], written: Mapping[str, Any]) -> None:
    for name, table in written.items():
        if name in model.model_fields and isinstance(table, dict):
            for secret in table.keys() & _secrets(model, name):
                raise ConfigError(
                    f"{name}.{secret}: keep secrets out of this file; "
                    f"use {secret}_file or {ENV_PREFIX}{name.upper()}__{secret.upper()}"
                )


def _merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            below = result.get(key)
            both_tables = isinstance(value, Mapping) and isinstance(below, Mapping)
            result[key] = _merged(result[key], value) if both_tables else value
    return result


def _validated(model: type[S], values: object, base: Path, *place: str) -> S:
    try:
        return model.model_validate(values, context={"base": base})
    except ValidationError as error:
        faults = error.errors()
        # A list whose only item is bad is also reported as too short.
        shown = [fault for fault in faults if fault["type"] != "too_short"] or faults
        raise ConfigError("\n".join(_line(fault, place) for fault in shown)) from None


def _line(fault: ErrorDetails, place: tuple[str, ...]) -> str:
    where = ".".join(map(str, (*place, *fault["loc"]))) or "configuration"
    message = {
        "missing": "is required",
        "tuple_type": 'must be a list, such as ["a", "b"]',
        "model_type": "must be a table",
    }.get(fault["type"], fault["msg"].removeprefix("Value error, "))
    return f"{where}: {message}"
