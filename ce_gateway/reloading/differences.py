"""What differs between two configurations."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from ce_gateway.settings import Section

S = TypeVar("S", bound=Section)


def differences(old: Section, new: Section) -> Iterator[str]:
    """`section.key` for each changed setting, or the name of a section that came or went."""
    for name in dict.fromkeys([*vars(old), *vars(new)]):
        was, now = getattr(old, name, None), getattr(new, name, None)
        if isinstance(was, Section) and isinstance(now, Section):
            keys = dict.fromkeys([*vars(was), *vars(now)])
            yield from (f"{name}.{key}" for key in keys if _value(was, key) != _value(now, key))
        elif was != now:
            yield name


def _value(section: Section, key: str) -> object:
    """Comparable even if a plugin's file was loaded again, which gives its sections new classes."""
    value = getattr(section, key, None)
    return section.model_dump(include={key}) if _has_sections(value) else value


def _has_sections(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_sections, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Section)


def with_old(new: S, old: S, settings: Iterable[str]) -> S:
    """`new`, but with the `old` values of these settings."""
    for name, _, key in (each.partition(".") for each in settings):
        value = getattr(old, name, None)
        if key:
            value = getattr(new, name).model_copy(update={key: getattr(value, key, None)})
        new = new.model_copy(update={name: value})
    return new
