"""What differs between two configurations, and where a setting is written."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from ce_gateway.settings import Section, read_text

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


def located(fault: str, file: Path | None) -> str:
    """Put the file and line before each line of a message that starts with a setting's name."""
    try:
        lines = read_text(file).splitlines() if file else []
    except ValueError:
        return fault

    def locate(message: str) -> str:
        place, _, cause = message.partition(": ")
        keys = [] if place == "configuration" else place.split(".")
        number = _line_of([*keys, *re.findall(r'^unknown key "(.*?)"', cause)], lines)
        return f"{file}, line {number}: {message}" if number else message

    return "\n".join(map(locate, fault.splitlines()))


def _line_of(wanted: list[str], lines: list[str]) -> int:
    """The line that spells out the most of `wanted`, or 0. tomllib keeps no positions."""
    table, counts, best = list[str](), dict[str, int](), (0, 0)
    for number, line in enumerate(lines, 1):
        if header := re.match(r"\s*(\[\[?)([^][]+)\]", line):
            table = keys = _keys(header[2])
            if header[1] == "[[":
                counts[header[2]] = counts.get(header[2], -1) + 1
                table.append(str(counts[header[2]]))
        else:
            keys = [*table, *_keys(line.partition("=")[0])] if "=" in line else []
        if keys == wanted[: len(keys)] and len(keys) > best[0]:
            best = len(keys), number
    return best[1]


def _keys(text: str) -> list[str]:
    return [key.strip().strip("\"'") for key in text.split(".")]
