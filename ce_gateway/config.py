"""Loads the configuration: a TOML file, then the environment, then flags."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError, create_model
from pydantic_core import ErrorDetails
from yarl import URL

from ce_gateway.errors import ConfigError
from ce_gateway.loader import Plugins
from ce_gateway.runners.static import static_runners
from ce_gateway.sections import CoreSettings, PluginSettings
from ce_gateway.settings import Listener, Section, read_text, suggestion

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

    early = _merged(written, _environment(CoreSettings), overrides).get("plugins", {})
    wanted = _validated(PluginSettings, early, base, "plugins")
    extra = list(plugins)
    loaded = Plugins(
        [*(Path(each) for each in extra if isinstance(each, str | Path)), *wanted.paths],
        wanted.disable,
        [each for each in extra if not isinstance(each, str | Path)],
    )

    model = _with_sections(loaded)
    _refuse_inline_secrets(model, written)
    _refuse_unknown_variables(model)
    values = _merged(written, _environment(model), overrides)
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


def _environment(model: type[Section]) -> dict[str, Any]:
    if not any(name.upper().startswith(ENV_PREFIX) for name in os.environ):
        return {}
    from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

    fields: dict[str, Any] = {name: (f.annotation, None) for name, f in model.model_fields.items()}
    twin = create_model("Environment", __base__=BaseSettings, **fields)
    try:
        return EnvSettingsSource(twin, env_prefix=ENV_PREFIX, env_nested_delimiter="__")()
    except SettingsError as error:
        raise ConfigError(f'{error}: write a list in a variable as JSON, like ["a"]') from None


def _refuse_unknown_variables(model: type[Section]) -> None:
    for variable in os.environ:
        # Names without "__" are left alone: Kubernetes sets CE_GATEWAY_PORT for a service.
        section, nested, _ = variable.upper().removeprefix(ENV_PREFIX).lower().partition("__")
        if variable.upper().startswith(ENV_PREFIX) and nested and section not in model.model_fields:
            hint = suggestion(section, model.model_fields)
            raise ConfigError(f'{variable}: there is no section "{section}"{hint}')


def _refuse_inline_secrets(model: type[Section], written: Mapping[str, Any]) -> None:
    for name, field in model.model_fields.items():
        section = next(iter(get_args(field.annotation)), field.annotation)
        table = written.get(name)
        if isinstance(table, dict) and isinstance(section, type) and issubclass(section, Section):
            for secret in table.keys() & section.secret_names():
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
