"""Finds the line on which a faulty setting is written."""

import re
from collections.abc import Container
from pathlib import Path

from ce_gateway.settings.files import read_text


def located(fault: str, file: Path | None, by_flag: Container[str] = ()) -> str:
    """Put the file and line before each line of a message that starts with a setting's name.

    The file is not at fault for the settings in `by_flag`.
    """
    try:
        lines = read_text(file).splitlines() if file else []
    except ValueError:
        return fault

    def locate(message: str) -> str:
        place, _, cause = message.partition(": ")
        if place in by_flag:
            return f"on the command line: {message}"
        keys = [] if place == "configuration" else place.split(".")
        # A section's own check names the key at the start of its message.
        named = re.findall(r'^unknown key "(.*?)"', cause) or re.findall(r"^\w+", cause)
        number = line_of([*keys, *named], lines)
        return f"{file}, line {number}: {message}" if number else message

    return "\n".join(map(locate, fault.splitlines()))


def line_of(wanted: list[str], lines: list[str]) -> int:
    """The line that spells out the most of `wanted`, or 0. tomllib keeps no positions."""
    table = list[str]()
    counts = dict[str, int]()
    best = (0, 0)
    keys, listed = list[str](), list[str]()
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith("{") and listed:
            keys = listed = [*listed[:-1], str(int(listed[-1]) + 1)]
        elif header := re.match(r"\s*(\[\[?)([^][]+)\]", line):
            table = keys = _keys(header[2])
            if header[1] == "[[":
                counts[header[2]] = counts.get(header[2], -1) + 1
                table.append(str(counts[header[2]]))
        else:
            keys = [*table, *_keys(line.partition("=")[0])] if "=" in line else []
            listed = [*keys, "-1"] if keys and "{" not in line else listed * (not keys)
        if keys == wanted[: len(keys)] and len(keys) > best[0]:
            best = len(keys), number
    return best[1]


def _keys(text: str) -> list[str]:
    return [key.strip().strip("\"'") for key in text.split(".")]
