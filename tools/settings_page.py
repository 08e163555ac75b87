"""Writes docs/settings.md from the settings' models: `python -m tools.settings_page`.

A setting's description is the docstring below its field. Those are read from the source here, so
that the gateway need not parse it at start-up.
"""

import ast
import inspect
import json
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
from pydantic.fields import FieldInfo

from ce_gateway.apps.configured.static import FILE_KEYS, FileKeys
from ce_gateway.apps.spec import RunnerSpec
from ce_gateway.gateway import load_config
from ce_gateway.settings import Section

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
INTRODUCTION = """\
# Settings

This page lists every setting. [Configuration](configuration.md) says where to put them, and how
durations, sizes and secrets are written. A key that is marked *secret* names a file that holds the
value. The environment can hold the value itself, under the key's name without `_file`.

<!-- Written by `python -m tools.settings_page`. Edit the docstrings of the settings' models. -->
"""
RUNNERS_FILE = """\
## The runners file

Each of the `[[runners]]` in `orchestrator.runners_file` has these keys. A heartbeat has those down
to `preserve_host`. In the file, a key may be in any case, with or without underscores: `RunnerURL`
is `runner_url`. An unknown key is an error in TOML. JSON ignores it, unless it is inside
`price_info` or nearly spells a known key.

| Key | Default | Meaning |
|---|---|---|"""
HEADER = "| Key | Default | Allowed | Meaning |\n|---|---|---|---|"


class Undescribed(Exception):
    """A setting or a section has no docstring."""


@cache
def _field_docstrings(model: type) -> dict[str, str]:
    if not hasattr(inspect.getmodule(model), model.__name__):
        # The model that gathers the plugins' sections is made at run time, and has no source.
        return {}
    (definition,) = ast.parse(inspect.getsource(model)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for statements in pairwise(definition.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = text
    return found


def _docstring(model: type, name: str) -> str:
    """That of a field, which may be inherited."""
    bases = (base for base in model.__mro__ if name in inspect.get_annotations(base))
    return next(filter(None, (_field_docstrings(base).get(name) for base in bases)), "")


def _described(text: str | None, what: str) -> str:
    if not text:
        raise Undescribed(f"{what} has no description: give it a docstring")
    return " ".join(text.split())


def _parts(annotation: object) -> Iterator[Any]:
    """The annotation, and all that is nested in it."""
    yield annotation
    for inner in get_args(annotation):
        yield from _parts(inner)


def _inner_section(field: FieldInfo) -> type[Section] | None:
    parts = (each for each in _parts(field.annotation) if inspect.isclass(each))
    return next((each for each in parts if issubclass(each, Section)), None)


def _allowed(field: FieldInfo) -> str:
    """Its choices or its bounds, as far as the model states them."""
    parts = list(_parts(field.annotation))
    if choices := next((get_args(each) for each in parts if get_origin(each) is Literal), None):
        return ", ".join(f"`{choice}`" for choice in choices)
    nested = (each for each in parts if isinstance(each, FieldInfo))
    rules = [*field.metadata, *(rule for each in nested for rule in each.metadata)]
    least, most, longest = (
        next((getattr(rule, bound) for rule in rules if hasattr(rule, bound)), None)
        for bound in ("ge", "le", "max_length")
    )
    if longest is not None:
        is_collection = get_origin(field.annotation) in (tuple, dict)
        return f"up to {longest:,} {'items' if is_collection else 'characters'}"
    if least is None:
        return ""
    return f"{least:,} or more" if most is None else f"{least:,} to {most:,}"


def _default(value: object) -> str:
    is_empty = value in (None, "", ()) or isinstance(value, msgspec.Struct)
    return "" if is_empty else f"`{json.dumps(value)}`"


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _rows(model: type[Section]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        if _inner_section(field) is None:
            is_secret = name in model.secret_names()
            yield _row(
                f"`{name}_file`" if is_secret else f"`{name}`",
                "required" if field.is_required() else _default(field.default),
                "secret" if is_secret else _allowed(field),
                _described(_docstring(model, name), f"{model.__name__}.{name}"),
            )


def _sections(model: type[Section], path: str = "") -> Iterator[tuple[str, str]]:
    """The name and the text of each section inside `model`, however deep."""
    for name, field in model.model_fields.items():
        if (inner := _inner_section(field)) is None:
            continue
        origin = get_origin(field.annotation)
        place = path + name + ".NAME" * (origin is dict)
        title = f"[[{place}]]" if origin is tuple else f"[{place}]"
        purpose = _described(_docstring(model, name) or inner.__doc__, title)
        if path and (allowed := _allowed(field)):
            purpose += f" There may be {allowed.removesuffix(' items')}."
        level = "###" if path else "##"
        yield place, "\n".join([f"{level} `{title}`", "", purpose, "", HEADER, *_rows(inner)])
        yield from _sections(inner, f"{place}.")


def _runners_file() -> str:
    fields = msgspec.structs.fields(RunnerSpec)
    defaults = {each.name: each.default for each in fields if not each.required}
    defaults |= FileKeys._field_defaults
    rows = (
        _row(
            f"`{name}`",
            _default(defaults[name]) if name in defaults else "required",
            _described(_docstring(RunnerSpec, name) or _docstring(FileKeys, name), name),
        )
        for name in FILE_KEYS
    )
    return "\n".join([RUNNERS_FILE, *rows])


def render(settings: type[Section]) -> str:
    """The page for this model of a whole configuration. Raises `Undescribed`."""
    top = "\n".join(["## Top level", "", HEADER, *_rows(settings)])
    sections = [text for _, text in sorted(_sections(settings))]
    return "\n\n".join([INTRODUCTION.rstrip(), top, *sections, _runners_file()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(type(load_config().core)))
