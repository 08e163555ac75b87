"""Where settings are written: a TOML file, the environment and flags."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ce_gateway.errors import ConfigError
from ce_gateway.settings import Section, read_text, suggestion

ENV_PREFIX = "CE_GATEWAY_"
_KUBERNETES = re.compile(r"(^|_)(service_(host|port)|port_\d+_)")
S = TypeVar("S", bound=Section)


def read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file), parse_float=Decimal)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{file} is not valid TOML: {error}") from None
    except ValueError as error:
        raise ConfigError(str(error)) from None


def environment(model: type[Section], strict: bool) -> dict[str, Any]:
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
            if strict and not text.startswith("tcp://") and not _KUBERNETES.search(name):
                _refuse_near_miss(model, variable, name)
            continue
        refuse_quotes(variable, text)
        value = text if set(keys) & _secrets(model, name) else typed(text)
        values = merged(values, nested([name, *keys], value))
    return values


def forget_environment(*kept_sections: str) -> None:
    """For a command that is not the operator's gateway, and must not take its ports or store."""
    kept = tuple(f"{ENV_PREFIX}{name}__".upper() for name in kept_sections)
    for variable in list(os.environ):
        if variable.upper().startswith(ENV_PREFIX) and not variable.upper().startswith(kept):
            del os.environ[variable]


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


def _refuse_near_miss(model: type[Section], variable: str, name: str) -> None:
    """Other names may be those of the operator's own scripts."""
    spellings = {key: key for key in model.model_fields.keys() - _sections(model).keys()}
    for title, section in _sections(model).items():
        for key in section.key_names():
            spellings[f"{title}_{key}"] = f"{title}__{key}"
            spellings.setdefault(key, f"{title}__{key}")
    for nearest in difflib.get_close_matches(name, spellings, n=1, cutoff=0.85):
        right = f"{ENV_PREFIX}{spellings[nearest]}".upper()
        advice = "put two underscores after the section" if "__" in right else "did you mean"
        raise ConfigError(f"{variable}: {advice}: {right}")


def refuse_quotes(where: str, text: str) -> None:
    """A file of variables that no shell reads, such as Docker's, keeps them in the value."""
    if re.fullmatch(r"""(["']).*\1""", text.strip(), re.DOTALL):
        raise ConfigError(f"{where}: remove the quotes around its value")


def refuse_stray_keys(model: type[Section], written: Mapping[str, Any]) -> None:
    for key in written.keys() - model.key_names():
        homes = [
            f"[{name}]"
            for name, each in _sections(model).items()
            if key.lower() in each.key_names()
        ]
        if homes and not isinstance(written[key], dict):
            raise ConfigError(f'"{key}" belongs under a section\'s heading: {", ".join(homes)}')


def refuse_inline_secrets(model: type[Section], written: Mapping[str, Any]) -> None:
    for name, table in written.items():
        if name in model.model_fields and isinstance(table, dict):
            for secret in table.keys() & _secrets(model, name):
                raise ConfigError(
                    f"{name}.{secret}: keep secrets out of this file; "
                    f"use {secret}_file or {ENV_PREFIX}{name.upper()}__{secret.upper()}"
                )


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            below = result.get(key)
            both_tables = isinstance(value, Mapping) and isinstance(below, Mapping)
            result[key] = merged(result[key], value) if both_tables else value
    return result


def validated(model: type[S], values: object, base: Path, *place: str) -> S:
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


def nested(keys: Sequence[str], value: object) -> dict[str, Any]:
    return {keys[0]: nested(keys[1:], value) if keys[1:] else value}


def typed(text: str) -> Any:
    """Values stay text, so that amounts stay exact. A list or a table is written as JSON."""
    if text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):  # "[::1]:8935" is no list.
            return json.loads(text, parse_float=Decimal)
    return text
