"""The runners file's syntax: its two formats, and the spellings of its keys."""

import difflib
import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from ce_gateway.apps.spec import InvalidRunner
from ce_gateway.settings import read_text, suggestion

#: Keys that restrict or price a runner, so that ignoring one would give something away.
GUARDING_KEYS = ("headers_file", "methods", "paths", "price_info", "pool")


def read_entries(file: Path) -> tuple[list[Any], bool]:
    """The file's runners, and whether it is TOML, which allows no unknown key."""
    text = read_text(file)
    is_toml = file.suffix.lower() == ".toml"
    try:
        load = tomllib.loads if is_toml else partial(json.loads, object_pairs_hook=_once_each)
        document = load(text, parse_float=Decimal)
    except (ValueError, RecursionError) as error:
        kind = "TOML" if is_toml else "JSON (a TOML file's name must end in .toml)"
        raise ValueError(f"{file} is not valid {kind}: {error}") from None
    top = with_our_keys(document, ["runners"], is_toml, str(file))
    entries = top.get("runners", [] if is_toml else None)
    if not isinstance(entries, list):
        raise ValueError(f'{file} must have a list named "runners"')
    return entries, is_toml


def line_of_fault(file: Path, number: int, fault: str) -> int:
    """In the runner of this place, from 0: the line of a key that `fault` names, or its first."""
    text = read_text(file)
    starts = [each.start() for each in re.finditer(r"(?im)^[ \t]*\[\[\s*runners\s*\]\]", text)]
    if not starts:
        depth = 0
        outer = int(file.suffix.lower() != ".toml")
        for each in re.finditer(r'"(?:[^"\\]|\\.)*"|#.*|[{}]', text):
            starts += [each.start()] * (each[0] == "{" and depth == outer)
            depth += (each[0] == "{") - (each[0] == "}")
    start, end = [*starts[number : number + 2], len(text), len(text)][:2]
    keys = re.finditer(r'(\w+)"?\s*[=:.\]]', text[start:end])
    named = (key.start() for key in keys if re.search(rf"\b{key[1]}\b", fault, re.IGNORECASE))
    return text.count("\n", 0, start + next(named, 0)) + 1


def with_our_keys(table: object, known: Iterable[str], strict: bool, what: str) -> dict[str, Any]:
    """The table under our names: `RunnerURL`, `runnerUrl` and `runner_url` are one key."""
    if not isinstance(table, dict):
        raise InvalidRunner(f"{what} must be an object")
    names = {name.replace("_", ""): name for name in known}
    found: dict[str, Any] = {}
    for key, value in table.items():
        name = names.get(re.sub(r"[_-]", "", key.strip().lower()))
        if name in found:
            raise InvalidRunner(f'"{key}" is there twice')
        if name is not None:
            found[name] = value
        elif strict or _is_misspelt(key, names):
            raise InvalidRunner(f'unknown key "{key}"{suggestion(key, names.values())}')
    return found


def _is_misspelt(key: str, names: Iterable[str]) -> bool:
    """JSON may have unknown fields, but a misspelt limit or price must not go unnoticed."""
    word = re.sub(r"[_-]", "", key.lower())
    is_start = len(stem := word.removesuffix("s")) > 3 and any(
        guard.replace("_", "").startswith(stem) for guard in GUARDING_KEYS
    )
    is_money = re.search("price|usd", word) is not None
    return is_start or is_money or bool(difflib.get_close_matches(word, list(names), cutoff=0.76))


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'"{key}" is there twice')
    return dict(pairs)
